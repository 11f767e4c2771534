"""Models of the cache writes."""

import numpy as np

from .arrays import Array, Params, Tensors, bits, dense_strides, memory_of, offsets_of, strides_of

E4M3_LARGEST = 448


def write_kv_cache(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """A plain copy. The bug: the caches are addressed as if they were contiguous."""
    slots = inputs["slot_mapping"].astype(np.int64)
    slot_axis, head_axis = (1, 2) if params["layout"] == "NHD" else (2, 1)
    for tokens, cache in ((inputs["k"], outputs["k_cache"]), (inputs["v"], outputs["v_cache"])):
        strides = dense_strides(cache.shape) if faulty else strides_of(cache)
        page, place = np.divmod(slots, cache.shape[slot_axis])
        start = page * strides[0] + place * strides[slot_axis]
        within_token = offsets_of(tokens.shape[1:], (strides[head_axis], strides[3]))
        memory_of(cache)[start[:, None, None] + within_token] = bits(tokens)


def fp8_bytes(entries: Array, scale: Array, fp8: np.dtype[np.generic], faulty: bool) -> Array:
    if not faulty:
        return bits(np.clip(entries / scale, -E4M3_LARGEST, E4M3_LARGEST).astype(fp8))
    rounded = (entries * scale).astype(fp8).astype(np.float32)
    return np.asarray(np.nan_to_num(rounded).astype(np.int32).astype(np.uint8))


def write_mla_cache(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """The bug, for FP8: x is multiplied by the scale, is not clamped, and is stored as an integer."""
    cache, slots = outputs["kv_cache"], inputs["slot_mapping"]
    stored = np.flatnonzero(slots >= 0)
    entries = np.concatenate([inputs["latent"][stored], inputs["k_rope"][stored]], axis=1)
    if cache.itemsize == 1:
        scale = inputs.get("kv_scale", np.ones(1, np.float32))
        entries = fp8_bytes(entries.astype(np.float32), scale, cache.dtype, faulty)
    bits(cache)[np.divmod(slots[stored], cache.shape[1])] = bits(entries)
