"""FlashInfer's CUDA kernels, from the installed package. Run against its release 0.7.8, in emulation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import flashinfer
import torch

import attncheck
from attncheck._kernel import Function, Kernel
from attncheck._tensors import Tensor
from attncheck.adapters._flashinfer_jit import emulated_jit
from attncheck.adapters._shared import Params, Tensors

__all__ = [
    "chain_sampling",
    "merge_state",
    "merge_states",
    "mla",
    "paged_decode",
    "paged_prefill",
    "paged_prefill_nvfp4",
    "topk",
]

_WORKSPACE_BYTES = 1 << 30  # for the outputs of the splits


def _adapter(op: str, **supports: Any) -> Callable[[Function], Kernel]:
    contract = attncheck.contract("flashinfer", operations={op: {"supports": supports}})
    mark = attncheck.kernel(op, contract=contract, framework="torch", device="cuda")
    return lambda function: mark(emulated_jit()(function))


def _workspace(like: Tensor) -> Tensor:
    return like.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)


def _expect_32_bit_offsets(*queries: Tensor) -> None:
    for q in queries:
        if sum((size - 1) * stride for size, stride in zip(q.shape, q.stride(), strict=True)) >= 2**32:
            raise attncheck.Unsupported("the kernel finds the rows of q with unsigned 32-bit offsets")


@contextlib.contextmanager
def _contiguous(outputs: Tensors) -> Iterator[Tensors]:
    """The kernels take no strides for their outputs. One that is contiguous is written in place."""
    dense = {name: tensor.contiguous() for name, tensor in outputs.items()}
    yield dense
    for name, tensor in outputs.items():
        if dense[name] is not tensor:
            tensor.copy_(dense[name])


@contextlib.contextmanager
def _alibi_slopes(slopes: Tensor | None) -> Iterator[None]:
    """FlashInfer has no argument for the slopes, so the case's take the place of those that it caches."""
    if slopes is None:
        yield
        return
    cached = flashinfer.utils._get_cache_alibi_slopes_buf(len(slopes), slopes.device)
    usual = cached.clone()
    cached.copy_(slopes)
    try:
        yield
    finally:
        cached.copy_(usual)


def _plan_of(inputs: Tensors, params: Params) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that decode's `plan` and prefill's have in common."""
    q, k = inputs["q"], inputs["k_cache"]
    page_size, kv_heads = (k.shape[2], k.shape[1]) if params["layout"] == "HND" else k.shape[1:3]
    tables = [inputs[name].contiguous() for name in ("kv_indptr", "kv_indices", "kv_last_page_len")]
    return [*tables, q.shape[1], kv_heads, q.shape[2], page_size], {
        "pos_encoding_mode": "ALIBI" if "alibi_slopes" in inputs else "NONE",
        "sm_scale": params["scale"],
        "window_left": max(params["window_left"], -1),
        "logits_soft_cap": params["softcap"],
        "q_data_type": q.dtype,
        "kv_data_type": k.dtype,
    }


def _attend(wrapper: Any, inputs: Tensors, outputs: Tensors) -> None:
    _expect_32_bit_offsets(inputs["q"])
    scales: dict[str, Any] = {
        f"{x}_scale": float(inputs[f"{x}_descale"]) for x in "qkv" if f"{x}_descale" in inputs
    }
    if "k_scale_cache" in inputs:
        scales["kv_cache_sf"] = inputs["k_scale_cache"], inputs["v_scale_cache"]
    with _alibi_slopes(inputs.get("alibi_slopes")), _contiguous(outputs) as dense:
        wrapper.run(inputs["q"], (inputs["k_cache"], inputs["v_cache"]), return_lse=True, **scales, **dense)


# FP8 queries and sinks belong to FlashInfer's other backends.
_PAGED = {"form": "csr", "dtype": ["f16", "bf16"], "sinks": False, "padding": False}


@_adapter("attention", **_PAGED, lq=1, group=[1, 2, 3, 4, 6, 8, 16], custom_mask=False, num_splits=False)
def paged_decode(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    k, v = inputs["k_cache"], inputs["v_cache"]
    if k.stride() != v.stride():  # which FlashInfer refuses
        if v.numel() >= 2**31:
            raise attncheck.Unsupported("V needs K's strides, and is too large to copy")
        inputs = {**inputs, "v_cache": v.new_empty_strided(k.shape, k.stride()).copy_(v)}
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(inputs["q"]), params["layout"], backend="fa2"
    )
    arguments, options = _plan_of(inputs, params)
    wrapper.plan(*arguments, **options)
    _attend(wrapper, inputs, outputs)


@_adapter("attention", **_PAGED)
def paged_prefill(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        _workspace(inputs["q"]), params["layout"], backend="fa2"
    )
    arguments, options = _plan_of(inputs, params)
    if "custom_mask" in inputs:
        options["custom_mask"] = inputs["custom_mask"] != 0
    if params["num_splits"] == 1:
        options["disable_split_kv"] = True
    elif params["num_splits"] > 1:
        pages = max(int(inputs["kv_indptr"].diff().max()), 1)
        options["fixed_split_size"] = -(-pages // params["num_splits"])
    wrapper.plan(inputs["cu_seqlens_q"].contiguous(), *arguments, causal=params["causal"], **options)
    _attend(wrapper, inputs, outputs)


@_adapter("attention", **_PAGED, kv_format="nvfp4")
def paged_prefill_nvfp4(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    if any(max(tensor.stride()) >= 2**32 for name, tensor in inputs.items() if name.endswith("_cache")):
        raise attncheck.Unsupported("the kernel keeps a cache's strides in 32 bits")
    paged_prefill(inputs, params, outputs)


def _mla_tables(inputs: Tensors) -> Any:
    def tables(*names: str) -> list[Tensor]:
        return [inputs[name].contiguous() for name in ("cu_seqlens_q", *names)]

    if "block_table" in inputs:
        return flashinfer.mla.MLAPlanMetadata.dense(*tables("block_table", "seq_lens"))
    pages, page_size = inputs["kv_indptr"].diff(), inputs["kv_cache"].shape[1]
    lengths = torch.where(pages > 0, (pages - 1) * page_size + inputs["kv_last_page_len"], 0)
    return flashinfer.mla.MLAPlanMetadata.csr(*tables("kv_indptr", "kv_indices"), lengths)


# An FP8 cache needs Hopper.
@_adapter("mla_decode", kv_dtype=["f16", "bf16"], descale=False, padding=False, num_splits=False)
def mla(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    cache, out = inputs["kv_cache"], outputs["out"]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(cache), backend="fa2")
    try:
        wrapper.plan(
            metadata=_mla_tables(inputs),
            num_heads=out.shape[1],
            head_dim_ckv=out.shape[2],
            head_dim_kpe=cache.shape[2] - out.shape[2],
            page_size=cache.shape[1],
            causal=params["causal"],
            sm_scale=params["scale"],
            q_data_type=out.dtype,
            kv_data_type=cache.dtype,
            query_layout="packed" if "q" in inputs else "split",
            lse_mode="base2",
        )
    except Exception as error:
        if "causal tile boundary is unsupported" in str(error):
            raise attncheck.Unsupported("the planner refuses a causal tile that would lose a key") from None
        raise
    _expect_32_bit_offsets(*(inputs[name] for name in ("q", "q_nope", "q_rope") if name in inputs))
    query = inputs["q"] if "q" in inputs else (inputs["q_nope"], inputs["q_rope"])
    with _contiguous(outputs) as dense:
        wrapper.run(query=query, kv_cache=cache, return_lse=True, **dense)


def _expect_a_token_to_fit_a_block(outs: Tensor) -> None:
    if outs.shape[2] * outs.shape[3] > 8 * 1024:
        raise attncheck.Unsupported("a token gets one block, of 1,024 threads with 8 elements each")


@_adapter("merge_states", states=2)
def merge_state(inputs: Tensors, params: Params) -> Tensors:
    outs, lses = inputs["outs"], inputs["lses"]
    _expect_a_token_to_fit_a_block(outs)
    out, lse = flashinfer.merge_state(outs[0], lses[0], outs[1], lses[1])
    return {"out": out, "lse": lse}


@_adapter("merge_states")
def merge_states(inputs: Tensors, params: Params) -> Tensors:
    states, tokens = inputs["lses"].shape[:2]
    if states < tokens:
        _expect_a_token_to_fit_a_block(inputs["outs"])
        if states == 1 and inputs["lses"].isinf().any():
            raise attncheck.Unsupported("the kernel copies a lone state, even if it is empty")
    by_token = (inputs[name].transpose(0, 1).contiguous() for name in ("outs", "lses"))
    out, lse = flashinfer.merge_states(*by_token)
    return {"out": out, "lse": lse}


@_adapter("topk", index_dtype="i32", alignment=4, tokens={"min": 1})
def topk(inputs: Tensors, params: Params) -> Tensor:
    indices = {name: tensor.contiguous() for name, tensor in inputs.items() if name != "logits"}
    logits, lengths, starts = inputs["logits"], indices["lengths"], indices.get("starts")
    if logits.shape[1] == 0:
        raise attncheck.Unsupported("FlashInfer refuses logits with no columns")
    zeros = torch.zeros_like(lengths)
    if "page_table" not in inputs:
        offsets = indices.get("offsets", zeros)
        return flashinfer.top_k_ragged_transform(
            logits.contiguous(), offsets, lengths, params["k"], row_starts=starts
        )
    return flashinfer.top_k_page_table_transform(
        logits,
        indices["page_table"],
        lengths,
        params["k"],
        row_to_batch=torch.repeat_interleave(indices["cu_seqlens_q"].diff()).int(),
        row_starts=starts,
        page_table_row_starts=zeros,
    )


@_adapter("verify_chain", strided=False, far_offsets=False)
def chain_sampling(inputs: Tensors, params: Params) -> Tensors:
    drafts, target = inputs["draft_tokens"], inputs["target_probs"]
    draft_probs = inputs.get("draft_probs")
    if draft_probs is None:
        draft_probs = target.new_zeros((*drafts.shape, target.shape[2])).scatter(
            2, drafts[..., None].long(), 1
        )
    tokens, _, emitted = flashinfer.sampling.chain_speculative_sampling(
        draft_probs, drafts, target, seed=params["seed"], offset=0
    )
    return {"tokens": tokens, "accept_length": emitted}
