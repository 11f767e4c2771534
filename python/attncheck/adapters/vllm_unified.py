"""More forms of vLLM's unified attention in Triton, from the installed package. Written for vLLM 0.33."""

from __future__ import annotations

import torch
from vllm.v1.kv_cache_interface import KVQuantMode

import attncheck
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors
from attncheck.adapters._vllm_unified import UNIFIED, attend, scale_of

__all__ = ["chunks", "fp8_output", "spans", "token_scales"]

# Under scales for each token the kernel applies no descale, not even q's.
_TOKEN_SCALES = attncheck.contract(
    UNIFIED,
    supports={
        "dtype": ["f16", "bf16"],
        "kv_format": "token",
        "token_dtype": ["i8", "e4m3fn"],
        "descale": "none",
    },
    arithmetic={"v_scale_on_weights": True},
)


@attncheck.kernel("attention", contract=_TOKEN_SCALES, framework="torch", device="cuda")
def token_scales(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    is_i8 = inputs["k_cache"].dtype == torch.int8
    scales = {name: inputs[name] for name in ("k_scale_cache", "v_scale_cache")}
    if params["layout"] == "HND":
        scales = {name: tensor.transpose(1, 2) for name, tensor in scales.items()}
    mode = KVQuantMode.INT8_PER_TOKEN_HEAD if is_i8 else KVQuantMode.FP8_PER_TOKEN_HEAD
    attend(inputs, params, outputs, kv_quant_mode=mode, **scales)


# The chunks take the window's place. Without `causal` the kernel would let a query see later chunks.
_CHUNKS = attncheck.contract(
    UNIFIED, supports={"chunk": {"min": 1}, "chunks_back": "any", "causal": True, "window_left": False}
)


@attncheck.kernel("attention", contract=_CHUNKS, framework="torch", device="cuda")
def chunks(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    back = params.get("chunks_back", 0)
    attend(inputs, params, outputs, window_size=(params["chunk"] * (back + 1) - 1, 0), chunk_lookback=back)


_SPANS = attncheck.contract(UNIFIED, supports={"spans": True})


@attncheck.kernel("attention", contract=_SPANS, framework="torch", device="cuda")
def spans(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """vLLM schedules an image whole, so no span passes its request's end. The kernel relies on that."""
    ranges = torch.minimum(inputs["spans"], inputs["seq_lens"][:, None, None] - 1)
    attend(inputs, params, outputs, mm_prefix_range=ranges.contiguous())


_FP8_OUTPUT = attncheck.contract(UNIFIED, supports={"fp8_out": "e4m3fn"})


@attncheck.kernel("attention", contract=_FP8_OUTPUT, framework="torch", device="cuda")
def fp8_output(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    _engines.expect_type_on_card(outputs["out"].dtype)
    attend(inputs, params, outputs, output_scale=scale_of(inputs, "out_scale"))
