"""What each real kernel's public entry point takes. No contract is narrowed to its bug's trigger."""

from typing import Any

import attncheck

Contract = dict[str, Any]

HALVES = ["f16", "bf16"]
FLOATS = ["f32", *HALVES]


def dense_attention(**supports: Any) -> Contract:
    """A kernel that is called once for each request, with these features beyond the plain ones."""
    return attncheck.contract("plain-attention", supports=supports)


# ggml takes q in fp32 and K and V in fp16. attncheck needs one type, so a wrapper would widen q.
GGML_FLASH_ATTN = dense_attention(
    dtype="f16", kv_dtype="f16", out_dtype="f32", other_out_dtype=True, head_dim=[64, 128], custom_mask="any"
)
MLX_SDPA_2024 = dense_attention(custom_mask="any")
MLX_SDPA_2026 = dense_attention(
    custom_mask="any", bias=["none", *FLOATS], sinks="any", num_splits="any", unequal_head_dims="any"
)
XFORMERS_CUTLASS = dense_attention(
    group=1,
    head_dim={"multiple_of": 8},
    head_dim_v={"multiple_of": 8},
    unequal_head_dims="any",
    alignment=8,
    bias=["none", *FLOATS],
    head_bias="any",
)
ONNX_ATTENTION = dense_attention(
    dtype=["f32", "f16"],
    kv_dtype=["f32", "f16"],
    unequal_head_dims="any",
    softcap="any",
    custom_mask="any",
    bias=["none", "f32", "f16"],
    head_bias="any",
)
EXECUTORCH_SDPA = dense_attention(dtype="f32", kv_dtype="f32", bias=["none", "f32"])
TORCH_SDPA = dense_attention(
    unequal_head_dims="any", custom_mask="any", bias=["none", *FLOATS], head_bias="any"
)

AITER_MLA_DECODE: Contract = {
    "supports": {
        "dtype": "bf16",
        "kv_dtype": "bf16",
        "other_out_dtype": False,
        "index_dtype": "i32",
        "form": "csr",
        "heads": [16, 128],
        "latent_dim": 512,
        "rope_dim": 64,
        "batch": {"min": 1},
        "lq": {"min": 1, "max": 4},
        "lk": {"min": 1},
        "causal": True,
        "custom_mask": False,
        "split_q": False,
        "padding": False,
        "lq_above_lk": False,
        "empty_rows": False,
        "omits": ["lse"],
    }
}
AITER_MLA_REDUCE: Contract = {"supports": {"head_dim_v": [128, 512], "plus_infinity": False}}
FLASHINFER_APPEND: Contract = {
    "supports": {
        "dtype": HALVES,
        "kv_dtype": HALVES,
        "index_dtype": "i32",
        "head_dim": [64, 128, 256],
        "unequal_head_dims": False,
        "alignment": 8,
        "padding": False,
        "extra_rows": False,
    }
}
XPU_CONCAT_AND_CACHE: Contract = {"supports": {"kv_dtype": [*FLOATS, "e4m3fn"], "index_dtype": "i64"}}
AITER_PAGED_LOGITS: Contract = {
    "supports": {
        "form": "paged",
        "index_dtype": "i32",
        "heads": [32, 64],
        "head_dim": 128,
        "lq": {"min": 1, "max": 4},
        "padding": False,
        "lq_above_lk": False,
    }
}
AITER_TOPK_PREFILL: Contract = {"supports": {"k": 2048, "index_dtype": "i32", "transform": "none"}}
MLX_LM_SAMPLER: Contract = {"supports": {"vocab_mask": False}}
ASCEND_REJECTION_SAMPLER: Contract = {"conventions": {"coins": "own"}}
