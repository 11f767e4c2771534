"""The shipped adapters of vLLM's compressor and block scores, with stand-ins for what their files import."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from engine_check.stand_ins import bare_packages, module

import_module("engine_check.vllm_kernels")
bare_packages("vllm.models.deepseek_v4.common.ops", "vllm.models.minimax_m3.common.ops")
module("vllm.utils.import_utils", has_cutedsl=lambda: False)
module("vllm.utils.deep_gemm", mqa_logits_use_mx_scales=lambda: False)
vars(sys.modules["vllm.platforms"].current_platform).update(
    is_arch_support_pdl=lambda: False, is_device_capability=lambda capability: False
)

_ADAPTERS = import_module("attncheck.adapters.vllm_compressed")


def __getattr__(name: str) -> Any:
    return getattr(_ADAPTERS, name)
