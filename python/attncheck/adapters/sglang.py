"""SGLang's Triton kernels, from the installed package. Run against SGLang 0.5.5, in Triton's interpreter."""

from __future__ import annotations

import torch
from sglang.srt.layers.attention.nsa import triton_kernel
from sglang.srt.layers.attention.triton_ops.decode_attention import decode_attention_fwd
from sglang.srt.layers.attention.triton_ops.extend_attention import extend_attention_fwd

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters._shared import (
    TRITON_ATTENTION,
    TRITON_DEVICE,
    Params,
    Tensors,
    caches_of,
    expect_32_bit_offsets,
)

__all__ = ["act_quant", "decode_attention", "extend_attention"]

_SLOTS = attncheck.contract(
    TRITON_ATTENTION, supports={"form": "csr", "page_size": 1, "softcap": "any", "sinks": "any"}
)
_DECODE = attncheck.contract(_SLOTS, supports={"lq": 1, "num_splits": "any"})


@attncheck.kernel("attention", contract=_DECODE, framework="torch", device=TRITON_DEVICE)
def decode_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, out, splits = inputs["q"], outputs["out"], params["num_splits"] or 4
    expect_32_bit_offsets(q, out)
    decode_attention_fwd(
        q,
        *(cache[:, 0] for cache in caches_of(inputs, params)),
        out,
        kv_indptr=inputs["kv_indptr"],
        kv_indices=inputs["kv_indices"].long(),  # as SGLang's own are
        attn_logits=q.new_full((*out.shape[:2], splits, out.shape[2]), torch.nan, dtype=torch.float32),
        attn_lse=q.new_full((*out.shape[:2], splits), torch.nan, dtype=torch.float32),
        num_kv_splits=q.new_full(q.shape[:1], splits, dtype=torch.int32),
        max_kv_splits=splits,
        sm_scale=params["scale"],
        logit_cap=params["softcap"],
        sinks=inputs.get("sinks"),
    )


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


_EXTEND = attncheck.contract(
    _SLOTS,
    supports={
        "window_left": "any",
        "custom_mask": "any",
        "mask_dtype": "bool",
        "poisoned_keys": "none",  # a weight of 0 still multiplies V behind the window
    },
)


@attncheck.kernel("attention", contract=_EXTEND, framework="torch", device=TRITON_DEVICE)
def extend_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """It takes a request's prefix from the cache, and its last Lq keys and values apart."""
    if params["window_left"] == 0:
        raise attncheck.Unsupported("the kernel reads a window of 0 as none")
    expect_32_bit_offsets(inputs["q"], outputs["out"])
    k, v = (cache[:, 0] for cache in caches_of(inputs, params))
    lq, lk, ends = inputs["cu_seqlens_q"].diff(), inputs["kv_indptr"].diff(), inputs["kv_indptr"][1:]
    slots = inputs["kv_indices"][: int(ends[-1])].long()
    is_new = torch.arange(len(slots), device=k.device) >= (ends - lq).repeat_interleave(lk)
    extend_attention_fwd(
        inputs["q"],
        k[slots[is_new]],
        v[slots[is_new]],
        outputs["out"],
        k,
        v,
        qo_indptr=inputs["cu_seqlens_q"],
        kv_indptr=_offsets(lk - lq).int(),
        kv_indices=slots[~is_new],
        custom_mask=inputs.get("custom_mask"),
        is_causal=params["causal"] and "custom_mask" not in inputs,
        mask_indptr=_offsets(lq.long() * lk),
        max_len_extend=int(lq.max()),
        sm_scale=params["scale"],
        logit_cap=params["softcap"],
        skip_prefix_custom_mask=False,
        sliding_window_size=params["window_left"],
        sinks=inputs.get("sinks"),
        window_kv_offsets=torch.zeros_like(lq),
    )


_QUANTIZE = {"supports": {"format": "e4m3fn", "block": [32, 64, 128], "tokens": {"min": 1}, "strided": False}}


@attncheck.kernel("quantize", contract=_QUANTIZE, framework="torch", device=TRITON_DEVICE)
def act_quant(inputs: Tensors, params: Params) -> Tensors:
    scale_format = "ue8m0" if params["pow2_scale"] else None
    codes, scales = triton_kernel.act_quant(inputs["x"], params["block"], scale_format)
    return {"codes": codes, "scales": scales}
