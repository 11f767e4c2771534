"""vLLM's Triton attention over chosen keys, for MiniMax M3 and Qwen4. Written for vLLM 0.33."""

from __future__ import annotations

import torch
from vllm.models.minimax_m3.common.ops import sparse_attn
from vllm.models.qwen4_exp.nvidia.ops import qsa

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors, caches_of

__all__ = ["m3_decode", "m3_prefill", "qwen4_attention"]

_M3_BLOCK = 128
_LEAST_COLUMNS = 256  # Qwen4's kernel is compiled for each width of its tables, so they are padded

_CHOSEN = attncheck.contract(
    _engines.TRITON_ATTENTION,
    supports={
        "form": "block_table",
        "kv_dtype": ["f16", "bf16", "e4m3fn"],
        "descale": ["none", "tensor"],
        "chosen": True,
        "chosen_padding": "any",
    },
)


def _requests_of_tokens(inputs: Tensors) -> Tensor:
    tokens = torch.arange(len(inputs["q"]), dtype=torch.int32, device=inputs["q"].device)
    return torch.searchsorted(inputs["cu_seqlens_q"].contiguous(), tokens, right=True, out_int32=True) - 1


def _padded(table: Tensor, width: int, value: int) -> Tensor:
    return torch.nn.functional.pad(table, (0, width - table.shape[-1]), value=value).contiguous()


# The adapter copies K and V into one cache, so it takes none that is huge.
_M3 = attncheck.contract(
    _CHOSEN,
    supports={
        "causal": True,
        "page_size": _M3_BLOCK,
        "chosen_block": _M3_BLOCK,
        "chosen_count": {"min": 1, "max": 16},
        "chosen_heads": "any",
        "far_offsets": False,
    },
    arithmetic={"by_kv_dtype": {"fp8": {"kv": "input"}}},
)


def _m3_cache(inputs: Tensors, params: Params) -> Tensor:
    """[pages, Hk, P, 2D]: each key, followed by its value."""
    k, v = caches_of(inputs, params)
    _engines.expect_type_on_card(k.dtype)
    _engines.expect_32_bit_offsets(inputs["q"])
    return torch.cat([cache.transpose(1, 2).contiguous().view(torch.uint8) for cache in (k, v)], 3).view(
        k.dtype
    )


def _m3_lists(inputs: Tensors, kv_heads: int, filler: int) -> Tensor:
    """[Hk, T, k]. The kernels read no more entries than a query has blocks, so those it sees go first."""
    requests, chosen = _requests_of_tokens(inputs).long(), inputs["chosen"]
    tokens = torch.arange(len(requests), device=chosen.device)
    positions = tokens + (inputs["seq_lens"] - inputs["cu_seqlens_q"][1:])[requests]
    is_hidden = (chosen < 0) | (chosen > (positions // _M3_BLOCK)[:, None, None])
    order = is_hidden.int().argsort(dim=2, stable=True)
    return chosen.masked_fill(is_hidden, filler).gather(2, order).expand(-1, kv_heads, -1).transpose(0, 1)


def _m3_descales(inputs: Tensors) -> Tensors:
    one = torch.ones(1, device=inputs["q"].device)
    return {f"{part}_scale": inputs.get(f"{part}_descale", one) for part in "kv"}


@attncheck.kernel("attention", contract=_M3, framework="torch", device="cuda")
def m3_prefill(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """The kernel skips no negative entry, so a short list is filled with a block past the request's end."""
    cache, table, lengths = _m3_cache(inputs, params), inputs["block_table"], inputs["cu_seqlens_q"].diff()
    sparse_attn.minimax_m3_sparse_attn(
        inputs["q"],
        cache,
        _m3_lists(inputs, cache.shape[1], filler=table.shape[1]),
        _padded(table, table.shape[1] + 1, 0),
        inputs["cu_seqlens_q"],
        inputs["seq_lens"],
        prefix_lens=inputs["seq_lens"] - lengths,
        max_query_len=int(lengths.max()),
        num_kv_heads=cache.shape[1],
        sm_scale=params["scale"],
        output=outputs["out"],
        **_m3_descales(inputs),
    )


_M3_DECODE = attncheck.contract(_M3, supports={"lq": 1}, arithmetic={"partials": "input"})


@attncheck.kernel("attention", contract=_M3_DECODE, framework="torch", device="cuda")
def m3_decode(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    cache = _m3_cache(inputs, params)
    sparse_attn.minimax_m3_sparse_attn_decode(
        inputs["q"],
        cache,
        _m3_lists(inputs, cache.shape[1], filler=-1),
        inputs["block_table"],
        inputs["seq_lens"],
        num_kv_heads=cache.shape[1],
        sm_scale=params["scale"],
        output=outputs["out"],
        decode_query_len=1,
        **_m3_descales(inputs),
    )


# The kernel has no causal mask: the indexer lists no later key.
_QWEN4 = attncheck.contract(
    _CHOSEN,
    supports={
        "dtype": "bf16",
        "kv_dtype": ["bf16", "e4m3fn"],
        **{name: [16, 32, 64, 128, 256] for name in ("head_dim", "head_dim_v")},
        "causal": False,
        "custom_scale": False,
        "chosen_heads": "shared",
        "chosen_count": {"min": 1},
        **dict.fromkeys(["empty_rows", "lq_above_lk"], "any"),
    },
    arithmetic={"by_kv_dtype": {"fp8": {"weights": "f16"}}},
)


@attncheck.kernel("attention", contract=_QWEN4, framework="torch", device="cuda")
def qwen4_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """The kernel multiplies its output by the sigmoid of a gate, which is 1 here."""
    q, (k, v), chosen, table = (
        inputs["q"],
        caches_of(inputs, params),
        inputs["chosen"][:, 0],
        inputs["block_table"],
    )
    _engines.expect_32_bit_offsets(q, outputs["out"])
    if k.element_size() == 1 and torch.cuda.get_device_capability() < (8, 9):
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    list_width, table_width = (
        max(_LEAST_COLUMNS, 1 << (t.shape[1] - 1).bit_length()) for t in (chosen, table)
    )
    qsa.qsa_sparse_paged_attention(
        q,
        k,
        v,
        logical_indices=_padded(_padded(chosen, list_width, -1), list_width + 1, chosen.shape[1]),
        block_table=_padded(table, table_width, -1),
        token_to_req=_requests_of_tokens(inputs),
        use_prefill_config=len(q) > len(table),
        out=outputs["out"],
        **{f"{part}_scale": float(inputs.get(f"{part}_descale", 1)) for part in "kv"},
        output_gate=torch.full(q.shape, torch.inf, dtype=q.dtype, device=q.device),
    )
