"""What the adapters have in common."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from attncheck._contracts import contract
from attncheck._native import Unsupported
from attncheck._tensors import Tensor

Tensors = Mapping[str, Tensor]
Params = Mapping[str, Any]

TRITON_DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"

# A Triton matrix product needs 16 channels. Its fp32 form is TF32 on some cards, so fp32 is left out.
TRITON_ATTENTION = contract(
    "plain-attention",
    supports={
        "index_dtype": "i32",
        "unequal_head_dims": "any",
        **{name: ["f16", "bf16"] for name in ("dtype", "kv_dtype")},
        **{name: {"min": 16, "multiple_of": 8} for name in ("head_dim", "head_dim_v")},
    },
)


def caches_of(inputs: Tensors, params: Params) -> list[Tensor]:
    """K and V as [pages, P, Hk, D], with no copy."""
    caches = [inputs["k_cache"], inputs["v_cache"]]
    return [cache.transpose(1, 2) for cache in caches] if params["layout"] == "HND" else caches


def expect_32_bit_offsets(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.shape[0] * tensor.stride(0) >= 2**31:
            raise Unsupported("the kernel finds the rows of q and out with 32-bit offsets")
