"""vLLM's Triton decode for DeepSeek V4, from the installed package. Written for vLLM 0.33.

vLLM runs it on AMD cards, but it also compiles for NVIDIA's.
"""

from __future__ import annotations

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.ops import rocm_aiter_mla_sparse

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _deepseek_v4, _engines
from attncheck.adapters._shared import Params, Tensors

__all__ = ["sparse_decode"]

_DECODE = attncheck.contract(_deepseek_v4.SPARSE_MLA, supports={"omits": ["lse"]})


def _lengths(inputs: Tensors, name: str, indices: Tensor) -> Tensor:
    """vLLM always gives lengths. Without them, the launcher takes every -1 to be at the end of its list."""
    return inputs.get(name, indices.new_full(indices.shape[:1], indices.shape[1]))


@attncheck.kernel("sparse_mla", contract=_DECODE, framework="torch", device="cuda")
def sparse_decode(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, indices, extra_indices = inputs["q"], inputs["indices"], inputs.get("extra_indices")
    if current_platform.is_fp8_fnuz():
        raise attncheck.Unsupported("on this card, the kernel reads the first cache's codes as e4m3fnuz")
    _engines.expect_type_on_card(torch.float8_e4m3fn)
    _engines.expect_32_bit_offsets(q)
    rocm_aiter_mla_sparse.rocm_sparse_attn_decode(
        q,
        swa_k_cache=inputs["kv_cache"],
        swa_indices=indices.contiguous(),
        swa_lens=_lengths(inputs, "topk_length", indices),
        swa_only=extra_indices is None,
        kv_cache=inputs.get("extra_cache"),
        topk_indices=None if extra_indices is None else extra_indices.contiguous(),
        topk_lens=None if extra_indices is None else _lengths(inputs, "extra_length", extra_indices),
        **{f"{kind}_ragged_{name}": None for kind in ("swa", "topk") for name in ("indices", "indptr")},
        attn_sink=inputs.get("sinks"),
        scale=params["scale"],
        head_dim=512,
        nope_head_dim=448,
        rope_head_dim=64,
        output=outputs["out"],
    )
