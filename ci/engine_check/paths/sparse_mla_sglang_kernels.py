"""The shipped adapter of SGLang's decode for DeepSeek V4, without the engine around its file."""

from __future__ import annotations

from importlib import import_module

from engine_check.stand_ins import bare_packages

bare_packages("sglang.kernels.ops.attention")
_ADAPTERS = import_module("attncheck.adapters.sglang_sparse_mla")
sparse_decode = _ADAPTERS.sparse_decode

# Timing each configuration means nothing on an emulator, so Triton is left with the first.
del _ADAPTERS.flash_mla_sm120_triton._tiled_sparse_decode_kernel.configs[1:]
