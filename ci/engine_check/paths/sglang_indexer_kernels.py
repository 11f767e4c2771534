"""The shipped adapter of SGLang's MXFP4 logits, with stand-ins for what its file imports."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from engine_check.stand_ins import bare_packages, unused

bare_packages("sglang.kernels.ops.attention.dsv4", "sglang.kernels.ops.quantization", "sglang.srt")
unused("sglang.kernels.arch", "current_arch")
unused("sglang.kernels.jit.utils", "aligned_new_empty")
unused("sglang.kernels.ops.attention.deep_select", "get_input_stride_alignment_bytes")
unused("sglang.srt.runtime_context", "get_platform")

_ADAPTERS = import_module("attncheck.adapters.sglang_indexer")


def __getattr__(name: str) -> Any:
    return getattr(_ADAPTERS, name)
