"""What ci/engines runs of the kernels that read DeepSeek V4's packed entries."""

from __future__ import annotations

from engine_check.check import Check

_VLLM = "engine_check.paths.sparse_mla_vllm_kernels"
_SGLANG = "engine_check.paths.sparse_mla_sglang_kernels"

# Triton compiles a kernel for each shape and feature, so these are the model's: a window of 128 tokens,
# compressed entries in a second cache, and sinks.
_V4 = {
    "topk": 128,
    "page_size": 64,
    "extra_topk": 192,
    "extra_page_size": 2,
    "sinks": "true",
    "strided": "false",
}

CHECKS = {
    "vllm_sparse_mla": Check(f"{_VLLM}:sparse_decode", 30, {}, "sm_89", _V4 | {"heads": 16}),
    "vllm_sparse_mla_split": Check(
        f"{_VLLM}:split_decode", 20, {}, "sm_89", _V4 | {"heads": 16, "tokens": 3}
    ),
    "sglang_sparse_mla": Check(f"{_SGLANG}:sparse_decode", 30, {}, "sm_89", _V4 | {"heads": 2}),
}
