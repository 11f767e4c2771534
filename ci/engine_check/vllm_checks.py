"""What ci/engines runs of vLLM, and the bugs that it knows there. See docs/guide/engines.md."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import attncheck
from engine_check import attention_bugs, top_p_bugs
from engine_check.check import Check, Failed

_KERNELS = "engine_check.vllm_kernels"
_UNIFIED = {
    "a load goes past the block table": attention_bugs.reads_past_block_table,
    "ALiBi shifts the keys but not the sink": attention_bugs.alibi_leaves_the_sink,
}
_DECODE = {
    "a block of 16 heads straddles two groups": attention_bugs.block_straddles_groups,
    "logits in 16 bits": attention_bugs.logits_are_16_bit,
}
# Triton compiles a kernel for each shape, so one shape allows many more cases.
_ONE_MODEL = {"dtype": "bf16", "kv_dtype": "bf16", "head_dim": 64, "kv_heads": 1, "group": 4, "page_size": 16}


def _lse_is_stored_too_early(failed: Failed) -> bool:
    """The case passes if only `out` is merged in place, and the LSE is copied there afterwards."""

    def kernel(inputs: Any, params: Any, outputs: Any) -> None:
        lse = outputs["lse"].clone()
        import_module(_KERNELS).merge_attn_states(inputs, params, outputs | {"lse": lse})
        outputs["lse"].copy_(lse)

    return attncheck.replay(failed.path, kernel, emulate="sm_80").passed


CHECKS = {
    "vllm_unified": Check(f"{_KERNELS}:unified_attention", 120, _UNIFIED),
    "vllm_unified_one_model": Check(f"{_KERNELS}:unified_attention", 400, _UNIFIED, settings=_ONE_MODEL),
    "vllm_unified_fp8": Check(f"{_KERNELS}:unified_attention", 30, _UNIFIED, "sm_89", {"kv_dtype": "e4m3fn"}),
    "vllm_decode": Check(f"{_KERNELS}:decode_attention", 50, _DECODE, "sm_89"),
    "vllm_merge": Check(f"{_KERNELS}:merge_attn_states", 60),
    "vllm_merge_in_place": Check(
        f"{_KERNELS}:merge_into_prefix",
        60,
        {"a warp overwrites the LSE that others read": _lse_is_stored_too_early},
    ),
    "vllm_cache": Check(f"{_KERNELS}:reshape_and_cache", 100, emulate="sm_89"),
    "vllm_top_k_top_p": Check(f"{_KERNELS}:top_k_top_p", 500, top_p_bugs.BUGS, settings={"vocab": 32000}),
    "vllm_rejection": Check(f"{_KERNELS}:rejection_sample", 12),
}
