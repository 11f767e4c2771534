"""One input for each bug that sets it off, built without attncheck's generators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .arrays import Array, Params, Tensors


class Call(NamedTuple):
    inputs: Tensors
    params: Params
    outputs: Tensors


Trigger = Callable[[], Call]


def normal(*shape: int, dtype: Any = np.float32) -> Array:
    """The same numbers for the same shape."""
    return np.asarray(np.random.default_rng(shape).standard_normal(shape).astype(dtype))


def ints(*values: Any) -> Array:
    return np.array(values, np.int32)


def attention(lq: int, lk: int, heads: int = 2, dtype: Any = np.float32, **params: Any) -> Call:
    """One request, with heads of 64."""
    k, v = normal(2, lk, heads, 64, dtype=dtype)
    inputs = {"q": normal(lq, heads, 64, dtype=dtype), "k": k, "v": v}
    inputs |= {"cu_seqlens_q": ints(0, lq), "cu_seqlens_k": ints(0, lk)}
    defaults = {"scale": 0.125, "causal": False, "softcap": 0.0, "num_splits": 0}
    return Call(inputs, defaults | params, {"out": np.zeros((lq, heads, 64), np.float32)})


def keys_in_a_larger_buffer() -> Call:
    """K is the first 5 tokens of a head-major buffer of 8, and V fills one of 5."""
    call = attention(1, 5)
    call.inputs["k"] = normal(2, 8, 64)[:, :5].transpose(1, 0, 2)
    call.inputs["v"] = normal(2, 5, 64).transpose(1, 0, 2)
    return call


def pages_of_16() -> Call:
    inputs = {
        "q": normal(1, 16, 576, dtype=ml_dtypes.bfloat16),
        "kv_cache": normal(2, 16, 576, dtype=ml_dtypes.bfloat16),
        "cu_seqlens_q": ints(0, 1),
        "kv_indptr": ints(0, 2),
        "kv_indices": ints(1, 0),
        "kv_last_page_len": ints(4),
    }
    return Call(inputs, {"scale": 192**-0.5}, {"out": np.zeros((1, 16, 512), np.float32)})


def one_state() -> Call:
    outputs = {"out": np.zeros((2, 16, 128), np.float32), "lse": np.zeros((2, 16), np.float32)}
    return Call({"outs": normal(1, 2, 16, 128), "lses": normal(1, 2, 16)}, {}, outputs)


def interleaved_caches() -> Call:
    """One buffer holds a page of K, then a page of V, and so on."""
    buffer = np.zeros((3, 2, 4, 1, 64), np.float16)
    caches: Tensors = {"k_cache": buffer[:, 0], "v_cache": buffer[:, 1]}
    k, v = normal(2, 1, 1, 64, dtype=np.float16)
    return Call({"k": k, "v": v, "slot_mapping": ints(9)} | caches, {"layout": "NHD"}, caches)


def fp8_cache() -> Call:
    cache: Tensors = {"kv_cache": np.zeros((1, 4, 576), ml_dtypes.float8_e4m3fn)}
    inputs = {"latent": normal(1, 512), "k_rope": normal(1, 64), "slot_mapping": np.array([2], np.int64)}
    return Call(inputs | {"kv_scale": np.array([0.5], np.float32)} | cache, {}, cache)


def index_page_of_16() -> Call:
    codes = normal(1, 16 * 128, dtype=ml_dtypes.float8_e4m3fn).view(np.uint8)
    inputs = {
        "q": normal(1, 32, 128, dtype=ml_dtypes.float8_e4m3fn),
        "weights": normal(1, 32),
        "cache": np.concatenate([codes, np.ones((1, 16), np.float32).view(np.uint8)], axis=1),
        "block_table": ints([0]),
        "seq_lens": ints(16),
        "cu_seqlens_q": ints(0, 1),
    }
    return Call(inputs, {}, {"logits": np.zeros((1, 16), np.float32)})


def late_long_window() -> Call:
    inputs = {"logits": normal(1, 7000), "starts": ints(4000), "lengths": ints(3000)}
    return Call(inputs, {"k": 2048}, {"indices": np.zeros((1, 2048), np.int32)})


def top_k_then_top_p() -> Call:
    """Top-k leaves 0.4 and 0.3. A top-p of 0.6 needs both of those, once they sum to 1."""
    inputs = {
        "logits": np.log(np.array([[[0.4, 0.3, 0.2, 0.1]]], np.float32)),
        "temperature": np.ones(1, np.float32),
        "top_k": ints(2),
        "top_p": np.array([0.6], np.float32),
    }
    return Call(inputs, {}, {"probs": np.zeros((1, 1, 4), np.float32)})


def three_drafts() -> Call:
    trials, draft, target = 1000, np.array([0.8, 0.2], np.float32), np.array([0.3, 0.7], np.float32)
    inputs = {
        "draft_tokens": (np.random.default_rng(0).random((trials, 3)) >= draft[0]).astype(np.int32),
        "draft_probs": np.tile(draft, (trials, 3, 1)),
        "target_probs": np.tile(target, (trials, 4, 1)),
    }
    outputs = {"tokens": np.zeros((trials, 4), np.int32), "accept_length": np.zeros(trials, np.int32)}
    return Call(inputs, {"seed": 1}, outputs)
