"""vLLM's Triton kernels, from the installed package. Written for vLLM 0.33."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.attention.ops import (
    triton_decode_attention,
    triton_merge_attn_states,
    triton_reshape_and_cache_flash,
    triton_unified_attention,
)
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.ops import topk_topp_triton

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors, caches_of

__all__ = [
    "decode_attention",
    "merge_attn_states",
    "merge_into_prefix",
    "rejection_sample",
    "reshape_and_cache",
    "top_k_top_p",
    "unified_attention",
]


def _scale(inputs: Tensors, name: str) -> Tensor:
    return inputs.get(name, torch.ones(1, device="cuda"))


def _scratch(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float32, device="cuda")


_PAGED = attncheck.contract(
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
_UNIFIED = attncheck.contract(
    _PAGED,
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
        "softmax_segm_output": _scratch(*q.shape[:2], segments, padded_head_dim),
        "softmax_segm_max": _scratch(*q.shape[:2], segments),
        "softmax_segm_expsum": _scratch(*q.shape[:2], segments),
    }


@attncheck.kernel("attention", contract=_UNIFIED, framework="torch", device="cuda")
def unified_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, (k, v) = inputs["q"], caches_of(inputs, params)
    _engines.expect_type_on_card(k.dtype)
    if not params["causal"]:
        _engines.expect_no_right_window(inputs, params)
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
        window_size=(max(params["window_left"], -1), 0),
        block_table=inputs["block_table"],
        softcap=params["softcap"],
        alibi_slopes=inputs.get("alibi_slopes"),
        sinks=inputs.get("sinks"),
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if k.element_size() == 1 else KVQuantMode.NONE,
        **{name: _scale(inputs, name) for name in ("q_descale", "k_descale", "v_descale")},
        **_segments(q, k.shape[2], params["num_splits"]),
    )


_DECODE = attncheck.contract(_PAGED, supports={"lq": 1, "unequal_head_dims": "any", "omits": []})


@attncheck.kernel("attention", contract=_DECODE, framework="torch", device="cuda")
def decode_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, (k, v), out = inputs["q"], caches_of(inputs, params), outputs["out"]
    _engines.expect_type_on_card(k.dtype)
    _engines.expect_32_bit_offsets(q, out)
    splits = params["num_splits"] or 4
    lse = _scratch(*out.shape[:2])  # the kernel takes no stride between its heads
    triton_decode_attention.decode_attention_fwd(
        q,
        k,
        v,
        out,
        lse,
        req_to_token=inputs["block_table"],
        b_seq_len=inputs["seq_lens"],
        attn_logits=_scratch(*out.shape[:2], splits, out.shape[2] + 1),
        num_kv_splits=splits,
        sm_scale=params["scale"],
        page_size=k.shape[1],
        logit_cap=params["softcap"],
        k_scale=inputs.get("k_descale"),
        v_scale=inputs.get("v_descale"),
    )
    outputs["lse"].copy_(lse)


_MERGE = attncheck.contract(_engines.MERGE_OF_TWO, conventions={"lse_layout": "HT"})


@attncheck.kernel("merge_states", contract=_MERGE, framework="torch", device="cuda")
def merge_attn_states(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    outs, lses = inputs["outs"], inputs["lses"]
    triton_merge_attn_states.merge_attn_states(
        outputs["out"], outs[0], lses[0], outs[1], lses[1], outputs["lse"]
    )


_IN_PLACE = attncheck.contract(_MERGE, supports={"out_state": 0})


@attncheck.kernel("merge_states", contract=_IN_PLACE, framework="torch", device="cuda")
def merge_into_prefix(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """The same call, whose outputs are now the prefix's own tensors."""
    merge_attn_states(inputs, params, outputs)


_CACHE = {
    "supports": {
        "kv_dtype": ["f32", "f16", "bf16", "e4m3fn"],
        "kv_scale": ["none", "tensor"],
        "unequal_head_dims": False,
        "strided": False,  # it takes K's strides for V's cache too, and none between the new tokens' heads
    },
    "arithmetic": {"scaling": "reciprocal"},  # as Triton's division does
}


@attncheck.kernel("write_kv_cache", contract=_CACHE, framework="torch", device="cuda")
def reshape_and_cache(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    k_cache, v_cache = caches_of(inputs, params)
    _engines.expect_type_on_card(k_cache.dtype)
    triton_reshape_and_cache_flash.triton_reshape_and_cache_flash(
        inputs["k"],
        inputs["v"],
        k_cache,
        v_cache,
        inputs["slot_mapping"],
        kv_cache_dtype="fp8" if k_cache.element_size() == 1 else "auto",
        k_scale=_scale(inputs, "k_scale"),
        v_scale=_scale(inputs, "v_scale"),
    )


@attncheck.kernel("target_probs", contract={"supports": {"greedy": False}}, framework="torch", device="cuda")
def top_k_top_p(inputs: Tensors, params: Params) -> Tensor:
    """The kernels mask logits. As in vLLM, torch divides by the temperature and takes the softmax."""
    scores = _engines.scores_of(inputs) / inputs["temperature"][:, None, None]
    _, nodes, vocab = scores.shape
    k, p = (inputs[name].repeat_interleave(nodes) if name in inputs else None for name in ("top_k", "top_p"))
    if k is not None:
        k = torch.where(k > 0, k.clamp(max=vocab), vocab)
    masked = topk_topp_triton.apply_top_k_top_p_triton(scores.view(-1, vocab), k, p)
    return masked.softmax(-1).view_as(scores)


@attncheck.kernel(
    "verify_chain", contract={"conventions": {"coins": "own"}}, framework="torch", device="cuda"
)
def rejection_sample(inputs: Tensors, params: Params) -> Tensors:
    """It draws from torch's generator. The token after a fully accepted chain is the caller's to draw."""
    drafts, target, draft_probs = inputs["draft_tokens"], inputs["target_probs"], inputs.get("draft_probs")
    batch, steps = drafts.shape
    temperature = torch.ones(batch, device="cuda")
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(params["seed"])
        tokens = rejection_sampler.rejection_sample(
            drafts.int().flatten().contiguous(),
            num_draft_tokens=[steps] * batch,
            max_spec_len=steps,
            cu_num_draft_tokens=steps * torch.arange(1, batch + 1, dtype=torch.int32, device="cuda"),
            draft_probs=None if draft_probs is None else draft_probs.flatten(0, 1).contiguous(),
            target_logits=target[:, :steps].flatten(0, 1).log().contiguous(),
            bonus_token_ids=torch.multinomial(target[:, steps], 1),
            sampling_metadata=SimpleNamespace(
                all_greedy=False, all_random=True, temperature=temperature, generators={}
            ),
        )
    return {"tokens": tokens, "accept_length": (tokens >= 0).sum(1) - 1}
