"""The shipped adapters of vLLM's cache writes, with stand-ins for what their files import."""

from __future__ import annotations

import ast
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from engine_check.stand_ins import bare_packages, module

import_module("engine_check.vllm_kernels")
bare_packages(
    "vllm.models.deepseek_v4.common.ops", "vllm.models.deepseek_v41.common.ops", "vllm.v1.attention.backends"
)
module("vllm.utils.import_utils", has_cutedsl=lambda: False)


def _load_rocm_kernels(name: str) -> None:
    """Runs only the part of a file that is for ROCm alone. The rest of it imports most of vLLM."""
    package, _, stem = name.rpartition(".")
    path = Path(sys.modules[package].__path__[0], f"{stem}.py")
    kernels: list[ast.stmt] = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.If)]
    module(
        name,
        __file__=str(path),
        torch=torch,
        current_platform=SimpleNamespace(is_rocm=lambda: True),
        is_quantized_kv_cache=sys.modules["vllm.v1.kv_cache_interface"].is_quantized_kv_cache,
    )
    exec(compile(ast.Module(kernels, []), path, "exec"), vars(sys.modules[name]))


_load_rocm_kernels("vllm.v1.attention.backends.rocm_aiter_fa")
_ADAPTERS = import_module("attncheck.adapters.vllm_stores")


def __getattr__(name: str) -> Any:
    return getattr(_ADAPTERS, name)
