"""vLLM's Triton kernels, from the installed package. Run against vLLM 0.10.2, in Triton's interpreter."""

from __future__ import annotations

import torch
from vllm.attention.ops import triton_decode_attention, triton_merge_attn_states, triton_unified_attention

import attncheck
from attncheck.adapters._shared import TRITON_ATTENTION, TRITON_DEVICE, Params, Tensors, caches_of

__all__ = ["decode_attention", "merge_attn_states", "unified_attention"]

_UNIFIED = attncheck.contract(
    TRITON_ATTENTION,
    supports={
        "form": "block_table",
        "page_size": [16, 32, 64, 128],  # a page is a tile
        "causal": True,
        "unequal_head_dims": False,
        "alibi": ["none", "head"],
        "finite_unused": ["v_cache"],  # it loads whole pages, and a weight of 0 still multiplies V
        **dict.fromkeys(["window_left", "softcap", "sinks"], "any"),
    },
)


@attncheck.kernel("attention", contract=_UNIFIED, framework="torch", device=TRITON_DEVICE)
def unified_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    triton_unified_attention.unified_attention(
        inputs["q"],
        *caches_of(inputs, params),
        outputs["out"],
        cu_seqlens_q=inputs["cu_seqlens_q"],
        max_seqlen_q=int(inputs["cu_seqlens_q"].diff().max()),
        seqused_k=inputs["seq_lens"],
        max_seqlen_k=int(inputs["seq_lens"].max()),
        softmax_scale=params["scale"],
        causal=True,
        window_size=(params["window_left"], 0),
        block_table=inputs["block_table"],
        softcap=params["softcap"],
        q_descale=None,
        k_descale=None,
        v_descale=None,
        alibi_slopes=inputs.get("alibi_slopes"),
        sinks=inputs.get("sinks"),
    )


_DECODE = attncheck.contract(
    TRITON_ATTENTION,
    supports={
        "form": "block_table",
        "layout": "NHD",
        "strided": False,  # it takes no stride between pages
        "lq": 1,
        **dict.fromkeys(["softcap", "num_splits"], "any"),
    },
)


@attncheck.kernel("attention", contract=_DECODE, framework="torch", device=TRITON_DEVICE)
def decode_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, k, v, out = inputs["q"], inputs["k_cache"], inputs["v_cache"], outputs["out"]
    splits = params["num_splits"] or 4
    partials = q.new_full((*out.shape[:2], splits, out.shape[2] + 1), torch.nan, dtype=torch.float32)
    paging = inputs["block_table"], inputs["seq_lens"]
    triton_decode_attention.decode_attention_fwd(
        q, k, v, out, *paging, partials, splits, params["scale"], k.shape[1], params["softcap"]
    )


_MERGE = {
    "supports": {"states": 2, "tokens": {"min": 1}, "strided": False, "finite_unused": ["outs"]},
    "conventions": {"lse_layout": "HT"},
}


@attncheck.kernel("merge_states", contract=_MERGE, framework="torch", device=TRITON_DEVICE)
def merge_attn_states(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    outs, lses = inputs["outs"], inputs["lses"]
    triton_merge_attn_states.merge_attn_states(
        outputs["out"], outs[0], lses[0], outs[1], lses[1], outputs["lse"]
    )
