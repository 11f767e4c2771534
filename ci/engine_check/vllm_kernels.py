"""The shipped vLLM adapters, with stand-ins for the parts of vLLM that detect a GPU or serve a model."""

from __future__ import annotations

import contextlib
import logging
from enum import IntEnum
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import triton

from engine_check.stand_ins import bare_packages, module, unused


def _capability() -> int:
    major, minor = torch.cuda.get_device_capability()
    return int(10 * major + minor)


_PLATFORM = SimpleNamespace(
    device_type="cuda",
    fp8_dtype=lambda: torch.float8_e4m3fn,
    get_device_capability=lambda: divmod(_capability(), 10),
    is_arch_support_pdl=lambda: _capability() >= 90,
    has_device_capability=lambda least: _capability() >= least,
    is_device_capability_family=lambda family: _capability() // 10 == family // 10,
    **dict.fromkeys(["is_cuda", "is_cuda_alike"], lambda: True),
    **dict.fromkeys(["is_rocm", "is_xpu"], lambda: False),
)
_QUANT_MODES = ["NONE", "FP8_PER_TENSOR", *(f"{type}_PER_TOKEN_HEAD" for type in ("INT8", "FP8", "INT4"))]

bare_packages(
    "vllm.model_executor.warmup",
    "vllm.models.minimax_m3.common.ops",
    "vllm.models.qwen4_exp.nvidia.ops",
    "vllm.utils",
    "vllm.v1.attention.ops",
    "vllm.v1.sample.ops",
    "vllm.v1.spec_decode",
)
module("vllm.logger", init_logger=logging.getLogger)
module("vllm.platforms", current_platform=_PLATFORM)
module("vllm.triton_utils", HAS_TRITON=True, triton=triton, tl=triton.language)
module("vllm.utils.gpu_sync_debug", gpu_sync_allowed=contextlib.nullcontext)
module(
    "vllm.utils.platform_utils",
    num_compute_units=lambda device=0: torch.cuda.get_device_properties(device).multi_processor_count,
)
module(
    "vllm.v1.kv_cache_interface",
    KVQuantMode=IntEnum("KVQuantMode", _QUANT_MODES, start=0),
    is_quantized_kv_cache=lambda name: name.startswith("fp8"),
)
module(
    "vllm.model_executor.layers.quantization.utils.quant_utils",
    FP8_DTYPE=torch.float8_e4m3fn,
    get_fp8_min_max=lambda: (-448.0, 448.0),
)
unused("vllm.config.model", "PROCESSED_LOGPROBS_MODES")
unused("vllm.utils.torch_utils", "async_tensor_h2d")
unused("vllm.v1.outputs", "LogprobsLists", "LogprobsTensors", "SamplerOutput")
unused("vllm.v1.sample.logits_processor.builtin", "MinTokensLogitsProcessor")
unused("vllm.v1.sample.metadata", "SamplingMetadata")
unused("vllm.v1.sample.ops.bad_words", "apply_bad_words_with_drafts")
unused("vllm.v1.sample.ops.penalties", "apply_all_penalties")
unused("vllm.v1.sample.ops.topk_topp_sampler", "apply_top_k_top_p")
unused("vllm.v1.sample.sampler", "Sampler")
unused("vllm.v1.spec_decode.utils", "unconditional_to_conditional_rates")

_ADAPTERS = import_module("attncheck.adapters.vllm")


def __getattr__(name: str) -> Any:
    return getattr(_ADAPTERS, name)
