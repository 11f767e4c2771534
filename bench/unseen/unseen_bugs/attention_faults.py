"""The bugs in attention. Each function is wrong only for the requests that took the real faulty path."""

from dataclasses import replace

import numpy as np

from .arrays import Array, dense_strides, read_with_strides, strides_of
from .attention import Request, attend, capped, masked, scaled_products, weighted_values

METAL_VECTOR_HEAD_DIMS = (64, 96, 128)


def fits_vector_kernel(request: Request, head_dims: tuple[int, ...], most_queries: int) -> bool:
    """Whether MLX, or PyTorch's port of it, gives this request to its kernel for few queries."""
    return (
        request.head_dim in head_dims
        and request.v.shape[2] == request.head_dim
        and request.lq <= min(most_queries, request.lk)
    )


def first_query_zeroed(request: Request) -> Array:
    if not 3 <= request.lq <= 8:
        return attend(request)
    q = request.q.copy()
    q[0] = 0
    return attend(replace(request, q=q))


def values_by_key_stride(request: Request) -> Array:
    if request.has_mask or not fits_vector_kernel(request, METAL_VECTOR_HEAD_DIMS, most_queries=1):
        return attend(request)
    strides = strides_of(request.v)
    strides[1] = strides_of(request.k)[1]
    return attend(replace(request, v=read_with_strides(request.v, strides)))


def key_count_in_int16(request: Request) -> Array:
    tile = 64 if max(request.head_dim, request.v.shape[2]) <= 64 else 128
    key = np.arange(request.lk)
    keys_left = (request.lk - key // tile * tile).astype(np.int16)
    in_range = key % tile < keys_left
    out = attend(replace(request, visible=request.visible & in_range))
    # With no key in the first tile, the running maximum stays at -inf, and is subtracted from itself.
    return out if in_range[0] else np.full_like(out, np.nan)


def tail_splits_dropped(request: Request) -> Array:
    two_passes = (
        fits_vector_kernel(request, (*METAL_VECTOR_HEAD_DIMS, 256), most_queries=8)
        and request.lq * request.group <= 32
        and request.lk >= 1024
    )
    if not (two_passes and request.num_splits):
        return attend(request)
    split = np.arange(request.lk) % request.num_splits
    return attend(replace(request, visible=request.visible & (split < request.num_splits // 32 * 32)))


def softcap_after_mask(request: Request) -> Array:
    return weighted_values(request, capped(request, masked(request, scaled_products(request))))


def key_loop_without_prefix(request: Request) -> Array:
    if not request.causal:
        return attend(request)
    key_tile = 512
    query_tile = 256 if request.lq >= 768 else 64 if request.lq >= 192 else 32
    loop_end = np.minimum((np.arange(request.lq) // query_tile + 1) * query_tile, request.lq)
    tile_start = np.arange(request.lk) // key_tile * key_tile
    return attend(replace(request, visible=request.visible & (tile_start < loop_end[:, None])))


def query_read_as_head_major(request: Request) -> Array:
    vector = fits_vector_kernel(request, METAL_VECTOR_HEAD_DIMS, most_queries=8)
    if not vector or request.causal or request.bias is not None:
        return attend(request)
    q = request.q.transpose(1, 0, 2)
    return attend(replace(request, q=read_with_strides(q, dense_strides(q.shape)).transpose(1, 0, 2)))
