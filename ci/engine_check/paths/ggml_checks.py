"""What ci/engines runs of llama.cpp, which needs no emulator. See docs/guide/engines.md."""

from __future__ import annotations

import numpy as np

from engine_check.check import Check, Failed

_KERNELS = "attncheck.adapters.ggml"


def _no_sink_meets_no_key(failed: Failed) -> bool:
    """The only wrong rows have neither a key nor a sink, so their LSE is -inf."""
    return "sinks" in failed.case.inputs and failed.is_wrong_only_in(np.isneginf(failed.reference()["lse"]))


_ATTENTION = {"a sink of -inf in a row with no keys gives NaN": _no_sink_meets_no_key}

CHECKS = {
    "ggml_attention": Check(f"{_KERNELS}:flash_attn_ext", 500, _ATTENTION, emulate=None),
    "ggml_cache": Check(f"{_KERNELS}:quantize_row", 500, emulate=None),
}
