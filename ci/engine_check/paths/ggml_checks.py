"""What ci/engines runs of llama.cpp, which needs no emulator. See docs/guide/engines.md."""

from __future__ import annotations

from engine_check.check import Check

_KERNELS = "attncheck.adapters.ggml"

CHECKS = {
    "ggml_attention": Check(f"{_KERNELS}:flash_attn_ext", 500, emulate=None),
    "ggml_cache": Check(f"{_KERNELS}:quantize_row", 500, emulate=None),
}
