"""vLLM's Triton kernels, from the installed package. Written for vLLM 0.33."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from vllm.v1.attention.ops import (
    triton_decode_attention,
    triton_merge_attn_states,
    triton_reshape_and_cache_flash,
)
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.ops import topk_topp_triton

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors, caches_of
from attncheck.adapters._vllm_unified import PAGED, UNIFIED, attend, scale_of, scratch

__all__ = [
    "decode_attention",
    "merge_attn_states",
    "merge_into_prefix",
    "rejection_sample",
    "reshape_and_cache",
    "top_k_top_p",
    "unified_attention",
]


@attncheck.kernel("attention", contract=UNIFIED, framework="torch", device="cuda")
def unified_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    attend(inputs, params, outputs)


_DECODE = attncheck.contract(PAGED, supports={"lq": 1, "unequal_head_dims": "any", "omits": []})


@attncheck.kernel("attention", contract=_DECODE, framework="torch", device="cuda")
def decode_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, (k, v), out = inputs["q"], caches_of(inputs, params), outputs["out"]
    _engines.expect_type_on_card(k.dtype)
    _engines.expect_32_bit_offsets(q, out)
    splits = params["num_splits"] or 4
    lse = scratch(*out.shape[:2])  # the kernel takes no stride between its heads
    triton_decode_attention.decode_attention_fwd(
        q,
        k,
        v,
        out,
        lse,
        req_to_token=inputs["block_table"],
        b_seq_len=inputs["seq_lens"],
        attn_logits=scratch(*out.shape[:2], splits, out.shape[2] + 1),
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
        k_scale=scale_of(inputs, "k_scale"),
        v_scale=scale_of(inputs, "v_scale"),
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
