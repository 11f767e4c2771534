"""The shipped adapters of vLLM's samplers, with the stand-ins that their modules need."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from triton.language.extra import libdevice

from engine_check.stand_ins import bare_packages

import_module("engine_check.vllm_kernels")
vars(sys.modules["vllm.triton_utils"])["tldevice"] = libdevice
bare_packages("vllm.v1.worker.gpu.sample", "vllm.v1.worker.gpu.spec_decode", "vllm.v1.watermarking.prfs")

_ADAPTERS = import_module("attncheck.adapters.vllm_sampling")


def __getattr__(name: str) -> Any:
    return getattr(_ADAPTERS, name)
