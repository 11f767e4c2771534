"""The call of vLLM's unified attention, and its contract, which several adapters build on."""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.attention.ops import triton_unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors, caches_of


def scale_of(inputs: Tensors, name: str) -> Tensor:
    return inputs.get(name, torch.ones(1, device="cuda"))


def scratch(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float32, device="cuda")


PAGED = attncheck.contract(
    _engines.TRITON_ATTENTION,
    supports={
        "form": "block_table",
        "kv_dtype": ["f16", "bf16", "e4m3fn"],
        "descale": ["none", "tensor"],
        **dict.fromkeys(["softcap", "num_splits"], "any"),
    },
    arithmetic={"by_kv_dtype": {"fp8": {"kv": "input"}}},
)

_TF32_OPERANDS = ["query", "kv", "weights"]
UNIFIED = attncheck.contract(
    PAGED,
    supports={
        **{name: ["f32", "f16", "bf16", "e4m3fn"] for name in ("dtype", "kv_dtype")},
        **{name: {"min": 32, "multiple_of": 8} for name in ("head_dim", "head_dim_v")},
        **{name: {"min": 0} for name in ("lq", "lk")},  # a CUDA graph's batch has idle requests
        "page_size": {"min": 16, "multiple_of": 16},
        "alibi": ["none", "head"],
        **dict.fromkeys(["window_left", "sinks", "padding"], "any"),
    },
    arithmetic={
        "by_dtype": {
            "f32": {**dict.fromkeys(_TF32_OPERANDS, "tf32"), "truncated": _TF32_OPERANDS},
            "fp8": {"kv": "none", "weight_scale": 256, "accumulator_bits": 14, "accumulator_block": 16},
        }
    },
    conventions={"alibi_lse": "index_difference"},
)


def _segments(q: Tensor, kv_heads: int, num_splits: int) -> dict[str, Any]:
    """Lets the launcher split the keys of short queries. vLLM's backend asks for 16 segments."""
    if num_splits == 1:
        return {}
    segments = 1 << (num_splits - 1).bit_length() if num_splits else 16
    padded_head_dim = 1 << (q.shape[2] - 1).bit_length()
    return {
        "seq_threshold_3D": 128 // kv_heads,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": scratch(*q.shape[:2], segments, padded_head_dim),
        "softmax_segm_max": scratch(*q.shape[:2], segments),
        "softmax_segm_expsum": scratch(*q.shape[:2], segments),
    }


def attend(inputs: Tensors, params: Params, outputs: Tensors, **options: Any) -> None:
    """`options` are further arguments of vLLM's function."""
    q, (k, v) = inputs["q"], caches_of(inputs, params)
    _engines.expect_type_on_card(k.dtype)
    if not params["causal"]:
        _engines.expect_no_right_window(inputs, params)
    usual = {
        "window_size": (max(params["window_left"], -1), 0),
        "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR if k.element_size() == 1 else KVQuantMode.NONE,
    }
    triton_unified_attention.unified_attention(
        q,
        k,
        v,
        outputs["out"],
        cu_seqlens_q=inputs["cu_seqlens_q"],
        max_seqlen_q=int(inputs["cu_seqlens_q"].diff().max()),
        seqused_k=inputs["seq_lens"],
        max_seqlen_k=int(inputs["seq_lens"].max()),
        softmax_scale=params["scale"],
        causal=params["causal"],
        block_table=inputs["block_table"],
        softcap=params["softcap"],
        alibi_slopes=inputs.get("alibi_slopes"),
        sinks=inputs.get("sinks"),
        **{name: scale_of(inputs, name) for name in ("q_descale", "k_descale", "v_descale")},
        **_segments(q, k.shape[2], params["num_splits"]),
        **(usual | options),
    )
