"""SGLang's Triton decode for DeepSeek V4, from the installed package. SGLang runs it on sm_120."""

from __future__ import annotations

import torch
from sglang.kernels.ops.attention import flash_mla_sm120_triton

import attncheck
from attncheck.adapters import _deepseek_v4, _engines
from attncheck.adapters._shared import Params, Tensors

__all__ = ["sparse_decode"]

# Each cache has a pass that stores bf16. So does their merge, before the sink joins. The launcher views a
# cache as one run of bytes, with the gap after its last page.
_DECODE = attncheck.contract(
    _deepseek_v4.SPARSE_MLA,
    supports={"strided": False},
    arithmetic={"weights": "f32", "partials": "bf16", "merges": 2},
)


@attncheck.kernel("sparse_mla", contract=_DECODE, framework="torch", device="cuda")
def sparse_decode(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    _engines.expect_type_on_card(torch.float8_e4m3fn)
    out, lse = flash_mla_sm120_triton.flash_mla_sparse_decode_triton(
        inputs["q"][:, None],
        inputs["kv_cache"],
        inputs["indices"],
        topk_length=inputs.get("topk_length"),
        attn_sink=inputs.get("sinks"),
        head_dim_v=params["latent_dim"],
        softmax_scale=params["scale"],
        extra_k_cache=inputs.get("extra_cache"),
        extra_indices=inputs.get("extra_indices"),
        extra_topk_length=inputs.get("extra_length"),
    )
    outputs["out"].copy_(out[:, 0])
    outputs["lse"].copy_(lse[:, :, 0])
