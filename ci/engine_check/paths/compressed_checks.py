"""What ci/engines runs of vLLM's compressor for DeepSeek V4, and of its block scores for MiniMax M3."""

from __future__ import annotations

from engine_check.check import Check

_KERNELS = "engine_check.paths.compressed_kernels"
# Triton compiles a kernel for each shape, type and alignment.
_V4 = {
    **dict.fromkeys(["dtype", "cos_sin_dtype"], "f32"),
    "norm_dtype": "bf16",
    "index_dtype": "i64",
    "cache_page_size": 64,
    "strided": False,
}
_RATIO_4 = _V4 | {"ratio": 4, "overlap": True, "page_size": 4}
_RATIO_128 = _V4 | {"ratio": 128, "overlap": False, "page_size": 8}
_M3 = {"dtype": "bf16", "heads": 4, "head_dim": 128, "long_context": False, "strided": False}

CHECKS = {
    "vllm_compress_4": Check(f"{_KERNELS}:compress_entries", 50, emulate="sm_89", settings=_RATIO_4),
    "vllm_compress_128": Check(f"{_KERNELS}:compress_entries", 15, emulate="sm_89", settings=_RATIO_128),
    "vllm_compress_two_stages": Check(
        f"{_KERNELS}:compress_entries_in_two_stages", 15, emulate="sm_89", settings=_RATIO_128
    ),
    "vllm_compress_keys": Check(f"{_KERNELS}:compress_index_keys", 100, emulate="sm_89", settings=_RATIO_4),
    "vllm_block_scores": Check(f"{_KERNELS}:prefill_block_scores", 40, settings=_M3),
    "vllm_block_scores_decode": Check(f"{_KERNELS}:decode_block_scores", 40, settings=_M3 | {"lq": 3}),
}
