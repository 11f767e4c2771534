"""What ci/engines runs of vLLM's writes to quantized and shuffled caches."""

from __future__ import annotations

from engine_check.check import Check

_KERNELS = "engine_check.paths.stores_kernels"
# Triton compiles a kernel for each shape.
_ONE_MODEL = {"dtype": "bf16", "head_dim": 128, "head_dim_v": 128, "page_size": 16}

CHECKS = {
    "vllm_cache_per_token": Check(
        f"{_KERNELS}:reshape_and_cache_per_token", 100, emulate="sm_89", settings=_ONE_MODEL
    ),
    "vllm_cache_shuffled": Check(
        f"{_KERNELS}:reshape_and_cache_shuffled", 100, emulate="sm_89", settings=_ONE_MODEL
    ),
    "vllm_v4_insert": Check(f"{_KERNELS}:insert_entries", 100, emulate="sm_89", settings={"page_size": 64}),
}
