"""What ci/engines runs of the newer indexers, and the bugs that it knows there."""

from __future__ import annotations

import numpy as np

from engine_check.check import Check, Failed

_VLLM = "engine_check.paths.indexer_kernels"
_LOG2 = "log2 rounds an index scale down"
_SGLANG = "engine_check.paths.sglang_indexer_kernels"


def _mxfp4_log2_rounds_down(failed: Failed) -> bool:
    """A scale is half the right one, and only where amax / 6 lies just above a power of two."""
    if failed.kind != "wrong":
        return False
    x = failed.case.inputs["x"].astype(np.float64)
    amax = np.abs(x.reshape(len(x), -1, 32)).max(2)
    excess = amax / 6 / np.exp2(failed.case.actual["scales"] - 127.0) - 1
    return failed.is_wrong_only_in(((excess > 0) & (excess < 2**-18)).any(1))


def _shuffled_log2_rounds_down(failed: Failed) -> bool:
    """Only keys whose amax / 448 lies just above a power of two have wrong bytes."""
    if failed.kind != "wrong" or not failed.case.params["pow2_scale"]:
        return False
    k, slots = failed.case.inputs["k"], failed.case.inputs["slot_mapping"]
    differs = failed.case.actual["cache"] != failed.reference()["cache"]
    pages, head_dim = len(differs), k.shape[1]
    codes, scales = np.split(differs, [differs.shape[1] // (head_dim + 4) * head_dim], 1)
    wrong = codes.reshape(pages, -1, head_dim // 16, 16, 16).any((2, 4)).ravel() | scales.reshape(-1, 4).any(
        1
    )
    excess = 2 * np.frexp(np.abs(k[: len(slots)].astype(np.float64)).max(1) / 448)[0] - 1
    return bool(np.isin(np.flatnonzero(wrong), slots[(excess > 0) & (excess < 2**-18)]).all())


CHECKS = {
    "vllm_qsa_logits": Check(
        f"{_VLLM}:qsa_logits",
        18,
        settings={"dtype": "bf16", "heads": 4, "head_dim": 128, "page_size": 16, "ratio": 4},
    ),
    "vllm_qsa_expand": Check(f"{_VLLM}:qsa_expand", 40, settings={"k": 512, "expand": 4}),
    "vllm_kpool_expand": Check(f"{_VLLM}:kpool_expand", 40, settings={"k": 128, "expand": 16}),
    "vllm_quantize_mxfp4": Check(
        f"{_VLLM}:quantize_mxfp4",
        50,
        {_LOG2: _mxfp4_log2_rounds_down},
        "sm_89",
        {"blocks": 8},
    ),
    "vllm_shuffled_index_cache": Check(
        f"{_VLLM}:write_shuffled_cache",
        50,
        {_LOG2: _shuffled_log2_rounds_down},
        "sm_89",
        {"format": "e4m3fn", "head_dim": 128, "page_size": 64},
    ),
    "sglang_fp4_logits": Check(
        f"{_SGLANG}:fp4_logits", 18, settings={"heads": 32, "page_size": 64, "ratio": "1,2"}
    ),
}
