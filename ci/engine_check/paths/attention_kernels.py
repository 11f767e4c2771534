"""The shipped adapters of vLLM's other forms of attention, with the stand-ins of `vllm_kernels`."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import_module("engine_check.vllm_kernels")
_MODULES = [import_module(f"attncheck.adapters.vllm_{topic}") for topic in ("unified", "chosen")]
_ADAPTERS = {name: getattr(module, name) for module in _MODULES for name in module.__all__}


def __getattr__(name: str) -> Any:
    if name not in _ADAPTERS:
        raise AttributeError(name)
    return _ADAPTERS[name]
