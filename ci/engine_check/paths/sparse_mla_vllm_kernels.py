"""The shipped adapter of vLLM's decode for DeepSeek V4, with stand-ins for what its file imports."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import attncheck
from engine_check.stand_ins import bare_packages, module, unused

import_module("engine_check.vllm_kernels")  # for its stand-ins
bare_packages("vllm.compilation", "vllm.v1.attention.backends.mla", "vllm.v1.worker")
sys.modules["vllm.platforms"].current_platform.is_fp8_fnuz = lambda: False
module("vllm.compilation.breakable_cudagraph", eager_break_during_capture=lambda function: function)
module("vllm.utils.torch_utils", LayerNameType=str, direct_register_custom_op=lambda **arguments: None)
unused("vllm.config", "CUDAGraphMode", "get_current_vllm_config")
unused("vllm.forward_context", "get_forward_context")
unused("vllm.v1.attention.backends.mla.indexer", "DeepseekV32IndexerMetadata")
unused("vllm.v1.attention.ops.common", "pack_seq_triton", "unpack_seq_triton")
unused("vllm.v1.worker.workspace", "current_workspace_manager")

_ADAPTERS = import_module("attncheck.adapters.vllm_sparse_mla")
sparse_decode = _ADAPTERS.sparse_decode


@attncheck.kernel("sparse_mla", contract=sparse_decode.contract, framework="torch", device="cuda")
def split_decode(inputs: Any, params: Any, outputs: Any) -> None:
    """The kernels that vLLM chooses on gfx942, which split the lists."""
    _ADAPTERS.rocm_aiter_mla_sparse._ON_GFX942 = True
    sparse_decode(inputs, params, outputs)
