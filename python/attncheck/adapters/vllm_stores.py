"""vLLM's Triton writes to quantized and shuffled caches. Written for vLLM 0.33."""

from __future__ import annotations

from importlib import import_module

import torch
from vllm.models.deepseek_v41.common.ops import fused_compress_quant_cache
from vllm.v1.attention.ops import triton_reshape_and_cache_flash
from vllm.v1.kv_cache_interface import KVQuantMode

import attncheck
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors, caches_of

__all__ = ["insert_entries", "reshape_and_cache_per_token", "reshape_and_cache_shuffled"]

_PER_TOKEN = {"supports": {"kv_format": "token", "token_dtype": ["i8", "e4m3fn"]}}


@attncheck.kernel("write_kv_cache", contract=_PER_TOKEN, framework="torch", device="cuda")
def reshape_and_cache_per_token(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    k_cache, v_cache = caches_of(inputs, params)
    _engines.expect_type_on_card(k_cache.dtype)
    scales = [inputs["k_scale_cache"], inputs["v_scale_cache"]]
    k_scales, v_scales = [each.transpose(1, 2) for each in scales] if params["layout"] == "HND" else scales
    slots = inputs["slot_mapping"]
    is_i8 = k_cache.dtype == torch.int8
    triton_reshape_and_cache_flash.triton_reshape_and_cache_flash_per_token_head_quant(
        inputs["k"][: len(slots)],  # it takes the number of tokens from k
        inputs["v"][: len(slots)],
        k_cache,
        v_cache,
        k_scales,
        v_scales,
        slots,
        KVQuantMode.INT8_PER_TOKEN_HEAD if is_i8 else KVQuantMode.FP8_PER_TOKEN_HEAD,
    )


_ENTRIES = {"supports": {"cache_format": ["v4", "v41", "v41_fp4"], "dtype": "bf16", "strided": False}}
_ROTATED = 64


@attncheck.kernel("write_mla_cache", contract=_ENTRIES, framework="torch", device="cuda")
def insert_entries(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """The kernels also turn the last 64 numbers. Here every angle is 0. They tell the format by its width."""
    _engines.expect_type_on_card(torch.float8_e4m3fn)
    slots = inputs["slot_mapping"]
    cos_sin = torch.zeros(1, _ROTATED, device="cuda")
    cos_sin[:, : _ROTATED // 2] = 1
    fused_compress_quant_cache.rope_quant_insert(
        inputs["latent"],
        positions=torch.zeros(len(slots), dtype=torch.int64, device="cuda"),
        cos_sin_cache=cos_sin,
        kv_cache=inputs["kv_cache"],
        slot_mapping=slots,
        compress_ratio=1,
    )


_SHUFFLED = {
    "supports": {
        "cache_layout": "shuffled",
        "kv_dtype": ["f32", "f16", "bf16", "e4m3fn"],
        "kv_scale": ["none", "tensor"],
        "head_dim": [16, 32, 64, 128, 256],  # a Triton range is a power of two
        "unequal_head_dims": False,
        "index_dtype": "i64",  # a page's offset has the type of the slots
        "strided": False,  # it takes strides only between tokens and between pages
    },
    "arithmetic": {"scaling": "reciprocal"},  # as Triton's division does
}


@attncheck.kernel("write_kv_cache", contract=_SHUFFLED, framework="torch", device="cuda")
def reshape_and_cache_shuffled(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """vLLM defines this kernel only on ROCm. It is given the caches with the shape of NHD."""
    k = inputs["k"]
    pages, heads, _, page_size, _ = inputs["k_cache"].shape
    k_cache, v_cache = (inputs[name].view(pages, page_size, heads, -1) for name in ("k_cache", "v_cache"))
    _engines.expect_type_on_card(k_cache.dtype)
    one = torch.ones(1, device="cuda")
    import_module("vllm.v1.attention.backends.rocm_aiter_fa").reshape_and_cache_shuffle_triton(
        k,
        inputs["v"],
        k_cache,
        v_cache,
        inputs["slot_mapping"],
        kv_cache_dtype="fp8" if k_cache.element_size() == 1 else "auto",
        k_scales=inputs.get("k_scale", one),
        v_scales=inputs.get("v_scale", one),
    )
