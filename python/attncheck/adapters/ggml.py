"""llama.cpp's CPU kernels for a q8_0 cache. Run against its build 9222.

The loader must find libggml-cpu.so, for example through LD_LIBRARY_PATH.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters._shared import Params, Tensors

__all__ = ["flash_attn_ext", "quantize_row"]

_BLOCK = np.dtype([("scale", np.float16), ("codes", np.int8, 32)])  # block_q8_0
_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, _BLOCK: 8}  # enum ggml_type
_SPARE_BYTES = 16 << 20  # for ggml's own objects, and its work buffer


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_P, _F, _I, _L = ctypes.c_void_p, ctypes.c_float, ctypes.c_int, ctypes.c_int64
_SIGNATURES: dict[str, list[Any]] = {  # the result, and then the arguments
    "ggml_init": [_P, _InitParams],
    "ggml_free": [None, _P],
    "ggml_new_tensor_3d": [_P, _P, _I, _L, _L, _L],
    "ggml_get_data": [_P, _P],
    "ggml_flash_attn_ext": [_P, _P, _P, _P, _P, _P, _F, _F, _F],
    "ggml_flash_attn_ext_add_sinks": [None, _P, _P],
    "ggml_new_graph": [_P, _P],
    "ggml_build_forward_expand": [None, _P, _P],
    "ggml_graph_compute_with_ctx": [_I, _P, _P, _I],
    "quantize_row_q8_0": [None, _P, _P, _L],
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libggml-cpu.so")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@contextmanager
def _context(size: int) -> Iterator[int]:
    context = _library().ggml_init(_InitParams(size + _SPARE_BYTES))
    try:
        yield context
    finally:
        _library().ggml_free(context)


def _tensor(context: int, array: Tensor) -> int:
    """A copy of an array with three axes. ggml lists them from the last, and counts numbers, not blocks."""
    array = np.ascontiguousarray(array)
    width = array.shape[2] * (32 if array.dtype == _BLOCK else 1)
    tensor = _library().ggml_new_tensor_3d(
        context, _TYPES[array.dtype], width, array.shape[1], array.shape[0]
    )
    ctypes.memmove(_library().ggml_get_data(tensor), array.ctypes.data, array.nbytes)
    return int(tensor)


def _blocks(inputs: Tensors, name: str, pages: Tensor, offsets: Tensor) -> Tensor:
    """[Hk, Lk, blocks] of one request's K or V, as ggml keeps them."""
    scales = inputs[f"{name}_scale_cache"][pages, offsets]
    blocks = np.empty(scales.shape, _BLOCK)
    blocks["scale"] = scales
    blocks["codes"] = inputs[f"{name}_cache"][pages, offsets].reshape(*scales.shape, 32)
    return blocks.swapaxes(0, 1)


def _mask(queries: int, keys: int, params: Params) -> Tensor:
    """[1, Lq, Lk]. llama.cpp, too, builds it outside the kernel."""
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    visible = (distance >= 0) | (not params["causal"])
    visible &= (distance <= params["window_left"]) | (params["window_left"] < 0)
    return np.where(visible, 0, -np.inf).astype(np.float16)[None]


_CACHE = {"kv_format": "q8_0", "layout": "NHD"}
_ATTENTION = attncheck.contract(
    "plain-attention",
    supports=_CACHE
    | {"form": "block_table", "dtype": "f32", "descale": False}
    | dict.fromkeys(
        ["window_left", "softcap", "sinks", "unequal_head_dims", "empty_rows", "lq_above_lk"], "any"
    ),
    arithmetic={"query": "q8_0"},
)


@attncheck.kernel("attention", contract=_ATTENTION, framework="numpy")
def flash_attn_ext(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """ggml_flash_attn_ext, one request at a time. On two threads, a long decode splits its keys."""
    ggml = _library()
    for request, (first, end) in enumerate(itertools.pairwise(inputs["cu_seqlens_q"].tolist())):
        keys = int(inputs["seq_lens"][request])
        places, offsets = np.divmod(np.arange(keys), inputs["k_cache"].shape[1])
        pages = inputs["block_table"][request, places]
        arrays = [
            inputs["q"][first:end].swapaxes(0, 1),
            *(_blocks(inputs, name, pages, offsets) for name in "kv"),
            _mask(end - first, keys, params),
        ]
        out = np.empty(outputs["out"][first:end].shape, np.float32)
        with _context(out.nbytes + sum(array.nbytes for array in arrays)) as context:
            tensors = [_tensor(context, array) for array in arrays]
            result = ggml.ggml_flash_attn_ext(context, *tensors, params["scale"], 0, params["softcap"])
            if "sinks" in inputs:
                sinks = inputs["sinks"].astype(np.float32)[None, None]
                ggml.ggml_flash_attn_ext_add_sinks(result, _tensor(context, sinks))
            graph = ggml.ggml_new_graph(context)
            ggml.ggml_build_forward_expand(graph, result)
            if status := ggml.ggml_graph_compute_with_ctx(context, graph, 2):
                raise RuntimeError(f"ggml_graph_compute_with_ctx gave the status {status}")
            ctypes.memmove(out.ctypes.data, ggml.ggml_get_data(result), out.nbytes)
        outputs["out"][first:end] = out


@attncheck.kernel("write_kv_cache", contract=attncheck.contract(supports=_CACHE), framework="numpy")
def quantize_row(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """quantize_row_q8_0, with which the CPU backend fills the cache."""
    (tokens,) = np.nonzero(inputs["slot_mapping"] >= 0)
    slots = np.divmod(inputs["slot_mapping"][tokens], outputs["k_cache"].shape[1])
    for name in "kv":
        rows = np.ascontiguousarray(inputs[name][tokens], np.float32)
        blocks = np.empty((*rows.shape[:2], rows.shape[2] // 32), _BLOCK)
        _library().quantize_row_q8_0(rows.ctypes.data, blocks.ctypes.data, rows.size)
        outputs[f"{name}_cache"][slots] = blocks["codes"].reshape(rows.shape)
        outputs[f"{name}_scale_cache"][slots] = blocks["scale"]
