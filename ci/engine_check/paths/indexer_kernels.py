"""The shipped adapters of vLLM's indexers, with stand-ins for what their files import."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from engine_check.stand_ins import bare_packages, module, unused

import_module("engine_check.vllm_kernels")
bare_packages(
    "vllm.models.deepseek_v4.common.ops", "vllm.models.glm5next.nvidia.ops", "vllm.models.qwen4_exp.amd.ops"
)
module("vllm.compilation.breakable_cudagraph", eager_break_during_capture=lambda function: function)
module("vllm.utils.import_utils", has_cutedsl=lambda: False)
module("vllm.utils.torch_utils", LayerNameType=str, direct_register_custom_op=lambda **_: None)
unused("vllm._custom_ops")
unused("vllm.config", "CUDAGraphMode", "get_current_vllm_config")
unused("vllm.utils.deep_gemm", "mqa_logits_use_mx_scales")
unused("vllm.forward_context", "get_forward_context")
unused("vllm.v1.attention.backends.mla.indexer", "DeepseekV32IndexerMetadata")
unused("vllm.v1.attention.ops.common", "pack_seq_triton", "pack_ue8m0_x4", "unpack_seq_triton")
unused("vllm.v1.worker.workspace", "current_workspace_manager")

_ADAPTERS = import_module("attncheck.adapters.vllm_indexer")


def __getattr__(name: str) -> Any:
    return getattr(_ADAPTERS, name)
