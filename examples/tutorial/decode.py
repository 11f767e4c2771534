"""Paged decode attention in Triton, with the bug that docs/tutorial.md finds."""

from typing import Any

import torch
import triton
import triton.language as tl

import attncheck

Tensors = dict[str, torch.Tensor]

HEAD_DIM = 64
PAGE_SIZE = 16
TILE = 32  # keys in one step


@triton.jit(do_not_specialize=["table_width", "kv_heads", "group"])  # type: ignore[misc]
def decode_kernel(
    q: tl.tensor,  # [requests, heads, HEAD_DIM]
    k_cache: tl.tensor,  # [pages, PAGE_SIZE, kv_heads, HEAD_DIM]
    v_cache: tl.tensor,  # likewise
    block_table: tl.tensor,  # [requests, table_width]
    seq_lens: tl.tensor,  # [requests]
    out: tl.tensor,  # like q
    scale: tl.tensor,
    table_width: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program takes one request and head, and walks the keys with an online softmax."""
    request, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(seq_lens + request)
    channels = tl.arange(0, HEAD_DIM)
    row = (request * kv_heads * group + head) * HEAD_DIM + channels
    query = tl.load(q + row).to(tl.float32)

    top = float("-inf")
    total = 0.0
    sums = tl.zeros([HEAD_DIM], tl.float32)
    for first in range(0, length, TILE):
        keys = first + tl.arange(0, TILE)
        valid = keys < length
        pages = tl.load(block_table + request * table_width + keys // PAGE_SIZE, valid, 0)
        slots = pages.to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE
        at = (slots[:, None] * kv_heads + head // group) * HEAD_DIM + channels
        k = tl.load(k_cache + at)
        v = tl.load(v_cache + at)

        logits = tl.where(valid, tl.sum(query * k, 1) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits))
        weights, rescale = tl.exp(logits - new_top), tl.exp(top - new_top)
        total = total * rescale + tl.sum(weights)
        sums = sums * rescale + tl.sum(weights[:, None] * v, 0)
        top = new_top
    tl.store(out + row, sums / total)


CONTRACT = attncheck.contract(
    "plain-attention",
    supports={
        "dtype": torch.float16,
        "kv_dtype": torch.float16,
        "index_dtype": torch.int32,
        "form": "block_table",
        "layout": "NHD",
        "head_dim": HEAD_DIM,
        "page_size": PAGE_SIZE,
        "lq": 1,
        "strided": False,
    },
)


@attncheck.kernel("attention", contract=CONTRACT, device="cuda")
def decode(inputs: Tensors, params: dict[str, Any], outputs: Tensors) -> None:
    q, k_cache, v_cache, table = (inputs[name] for name in ("q", "k_cache", "v_cache", "block_table"))
    requests, heads, kv_heads = q.shape[0], q.shape[1], k_cache.shape[2]
    decode_kernel[requests, heads](
        *(q, k_cache, v_cache, table, inputs["seq_lens"], outputs["out"]),
        *(params["scale"], table.shape[1], kv_heads, heads // kv_heads, HEAD_DIM, PAGE_SIZE, TILE),
    )
