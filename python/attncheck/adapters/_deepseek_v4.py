"""What the engines' kernels for DeepSeek V4's packed entries have in common."""

from __future__ import annotations

from attncheck._contracts import contract

SPARSE_MLA = contract(
    supports={
        **dict.fromkeys(["dtype", "out_dtype"], "bf16"),
        **dict.fromkeys(["other_out_dtype", "pow2_scale"], False),
        "index_dtype": "i32",
        "kv_dtype": "packed",
        "cache_format": "v4",
        **{name: {"min": 1} for name in ("tokens", "topk")},
        "extra_topk": {"min": 1},
        **dict.fromkeys(["extra_cache", "extra_page_size", "extra_length"], "any"),
        "alignment": 8,
    }
)
