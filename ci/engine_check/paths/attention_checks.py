"""vLLM's attention over scaled caches, chunks, spans and chosen keys, and with an FP8 output."""

from __future__ import annotations

import numpy as np

from engine_check import attention_bugs
from engine_check.check import Check, Failed

_KERNELS = "engine_check.paths.attention_kernels"


def _window_zeroes_a_span(failed: Failed) -> bool:
    """The only wrong queries are those whose span starts behind their window."""
    inputs, window = failed.case.inputs, failed.case.params["window_left"]
    starts, reaches_behind = inputs["cu_seqlens_q"], np.zeros(len(inputs["q"]), bool)
    for request, spans in enumerate(inputs["spans"]):
        tokens = np.arange(starts[request], starts[request + 1])
        positions = tokens + inputs["seq_lens"][request] - starts[request + 1]
        for first, last in spans:
            reaches_behind[tokens] |= (first < positions - window) & (positions <= last)
    return window >= 0 and failed.is_wrong_only_in(reaches_behind)


_UNIFIED = {"a load goes past the block table": attention_bugs.reads_past_block_table}
_SPANS = _UNIFIED | {"the window zeroes values that a span shows": _window_zeroes_a_span}

# Triton compiles a kernel for each shape and each feature, so few of them allow many cases.
_SIMPLE: dict[str, object] = {"head_dim": 64, "kv_heads": 2, "group": 4, "page_size": 16}
_SIMPLE |= dict.fromkeys(["softcap", "alibi", "sinks", "strided", "far_offsets"], "off")
_BF16 = {"dtype": "bf16", "kv_dtype": "bf16"}
_NO_WINDOW = {"window_left": "off", "causal": "on"}
_M3 = _BF16 | {"head_dim": 128, "group": 16, "strided": "off"}
_QWEN4 = _BF16 | {"head_dim": 256, "kv_heads": 2, "group": 12, "page_size": 16, "strided": "off"}

CHECKS = {
    "vllm_token_i8": Check(
        f"{_KERNELS}:token_scales", 60, _UNIFIED, settings=_SIMPLE | _NO_WINDOW | {"token_dtype": "i8"}
    ),
    "vllm_token_fp8": Check(
        f"{_KERNELS}:token_scales",
        60,
        _UNIFIED,
        "sm_89",
        _SIMPLE | _NO_WINDOW | {"token_dtype": "e4m3fn", "dtype": "bf16"},
    ),
    "vllm_chunks": Check(f"{_KERNELS}:chunks", 60, _UNIFIED, settings=_SIMPLE | _BF16 | {"chunk": 48}),
    "vllm_spans": Check(f"{_KERNELS}:spans", 60, _SPANS, settings=_SIMPLE | _BF16 | _NO_WINDOW),
    "vllm_spans_window": Check(
        f"{_KERNELS}:spans", 30, _SPANS, settings=_SIMPLE | _BF16 | {"window_left": 31, "causal": "on"}
    ),
    "vllm_fp8_output": Check(f"{_KERNELS}:fp8_output", 60, _UNIFIED, "sm_89", _SIMPLE | _BF16 | _NO_WINDOW),
    "vllm_m3_prefill": Check(f"{_KERNELS}:m3_prefill", 30, settings=_M3),
    "vllm_m3_decode": Check(f"{_KERNELS}:m3_decode", 60, settings=_M3),
    "vllm_qwen4": Check(f"{_KERNELS}:qwen4_attention", 30, settings=_QWEN4),
}
