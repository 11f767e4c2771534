"""SGLang's Triton kernel for the logits of an MXFP4 index cache. Written for SGLang 1.0."""

from __future__ import annotations

import torch
from sglang.kernels.ops.attention.dsv4 import fp4_indexer

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters._requests import requests_and_positions
from attncheck.adapters._shared import Params, Tensors

__all__ = ["fp4_logits"]

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

_FP4_LOGITS = {
    "supports": {
        "form": "paged",
        "mxfp4": True,
        "head_dim": 128,
        "heads": [16, 32, 64],
        "ratio": "any",
        "weights_dtype": "bf16",
        "out_dtype": "bf16",
        "batch": {"min": 1},
    },
    "arithmetic": {"partials": "bf16"},
}


def _in_bf16(codes: Tensor, scales: Tensor) -> Tensor:
    """SGLang rounds its queries to MXFP4, but keeps them as bf16 numbers."""
    values = torch.tensor([*_MAGNITUDES, *(-x for x in _MAGNITUDES)], device=codes.device)
    numbers = values[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    return (numbers * torch.exp2(scales.float() - 127).repeat_interleave(32, -1)).bfloat16()


@attncheck.kernel("index_logits", contract=_FP4_LOGITS, framework="torch", device="cuda")
def fp4_logits(inputs: Tensors, params: Params) -> Tensors:
    cache, table = inputs["cache"], inputs["block_table"].long()
    page_size = cache.shape[1] // fp4_indexer.INDEX_K_SLOT_BYTES
    requests, positions = requests_and_positions(inputs)
    slots = (table[:, :, None] * page_size + torch.arange(page_size, device="cuda")).flatten(1)
    logits = fp4_indexer.fp4_index_logits_decode(
        _in_bf16(inputs["q"], inputs["q_scale"]),
        inputs["weights"],
        slots[requests.long()],
        (positions + 1) // params.get("ratio", 1),
        cache,
        page_size,
    )
    return {"logits": logits.bfloat16()}  # which the kernel has rounded to already
