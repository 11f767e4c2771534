"""vLLM's Triton kernels for the indexers of Qwen4, GLM-5 Next and DeepSeek V4, and for ROCm (vLLM 0.33)."""

from __future__ import annotations

import torch
from vllm.models.deepseek_v4.common.ops import fused_indexer_q
from vllm.models.glm5next.nvidia.ops import kpool_compress
from vllm.models.qwen4_exp.amd.ops import qsa
from vllm.v1.attention.ops import rocm_aiter_mla_sparse

import attncheck
from attncheck._native import Unsupported
from attncheck.adapters import _engines
from attncheck.adapters._requests import requests_and_positions
from attncheck.adapters._shared import Params, Tensors

__all__ = ["kpool_expand", "qsa_expand", "qsa_logits", "quantize_mxfp4", "write_shuffled_cache"]

_QSA_LOGITS = {
    "supports": {
        "form": "paged",
        "plain_cache": True,
        "dtype": ["bf16", "f16"],
        "weights_dtype": "none",
        "ratio": "any",
        "index_dtype": "i32",
        "batch": {"min": 1},
    }
}


@attncheck.kernel("index_logits", contract=_QSA_LOGITS, framework="torch", device="cuda")
def qsa_logits(inputs: Tensors, params: Params) -> Tensors:
    q, cache, table = inputs["q"], inputs["cache"], inputs["block_table"]
    _engines.expect_32_bit_offsets(q)
    requests, positions = requests_and_positions(inputs)
    # The kernel is compiled for each width of the table, which an engine fixes.
    width = table.shape[1]
    fixed = torch.nn.functional.pad(table, (0, max(8192, 1 << width.bit_length()) - width))
    logits, _ = qsa.qsa_mqa_paged(
        q,
        cache.unsqueeze(2),
        fixed,
        requests,
        positions,
        inputs["seq_lens"],
        params.get("ratio", 1),
        num_columns=width * cache.shape[1],
        score_scale=1.0,
    )
    return {"logits": logits}


_EXPAND = {
    "supports": {
        "expand": {"min": 2},
        "transform": "none",
        "starts": False,
        "index_dtype": "i32",
        "tokens": {"min": 1},
    }
}


def _best_places(inputs: Tensors, k: int) -> torch.Tensor:
    """[T,k]. PyTorch chooses them, best first, and the kernels turn them into tokens."""
    places = torch.full((len(inputs["lengths"]), k), -1, dtype=torch.int32, device="cuda")
    for row, length in enumerate(inputs["lengths"].tolist()):
        places[row, : min(k, length)] = inputs["logits"][row, :length].topk(min(k, length)).indices
    return places


@attncheck.kernel("topk", contract=_EXPAND, framework="torch", device="cuda")
def qsa_expand(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    k, expand, positions = params["k"], params["expand"], inputs["positions"]
    _engines.expect_32_bit_offsets(outputs["indices"])
    places = _best_places(inputs, k)
    requests = torch.arange(len(positions), dtype=torch.int32, device="cuda")
    qsa.expand_qsa_block_indices_cuda(
        places, positions, positions + 1, requests, expand, k * expand, outputs["indices"]
    )


_FIXED_TAIL = attncheck.contract(_EXPAND, conventions={"open_group": "fixed"})


@attncheck.kernel("topk", contract=_FIXED_TAIL, framework="torch", device="cuda")
def kpool_expand(inputs: Tensors, params: Params) -> Tensors:
    places, lengths = _best_places(inputs, params["k"]), inputs["positions"] + 1
    return {"indices": kpool_compress.expand_pools_and_append_tail(places, lengths, params["expand"])}


_HEAD_DIM = 128
_MXFP4 = {"supports": {"mxfp4": True, "blocks": {"multiple_of": _HEAD_DIM // 32}, "tokens": {"min": 1}}}


@attncheck.kernel("quantize", contract=_MXFP4, framework="torch", device="cuda")
def quantize_mxfp4(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """V4's quantizer of queries, on heads of which no part is rotated."""
    if torch.cuda.get_device_capability() < (8, 9):
        raise Unsupported("the conversion to e2m1 needs a newer card")
    _engines.expect_32_bit_offsets(inputs["x"], *outputs.values())
    x = inputs["x"].unflatten(1, (-1, _HEAD_DIM))
    tokens, heads, _ = x.shape
    weights = torch.ones(tokens, heads, device="cuda")
    fused_indexer_q._FUSED_INDEXER_Q_ROPE_MXFP4_TRITON_KERNEL(
        torch.zeros(tokens, dtype=torch.int64, device="cuda"),
        x,
        torch.zeros(1, 1, device="cuda"),  # a table of cosines and sines for no pair
        weights,
        1.0,
        1.0,
        outputs["codes"].unflatten(1, (heads, -1)),
        outputs["scales"].unflatten(1, (heads, -1)),
        torch.empty_like(weights),
    )


_SHUFFLED = {
    "supports": {"layout": "shuffled", "head_dim": [32, 64, 128, 256], "tokens": {"min": 1}},
    "arithmetic": {"scaling": "reciprocal"},  # as Triton's division does
}


@attncheck.kernel("write_index_cache", contract=_SHUFFLED, framework="torch", device="cuda")
def write_shuffled_cache(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    _engines.expect_type_on_card(torch.float8_e4m3fn)
    if params["format"] != str(rocm_aiter_mla_sparse.FP8_DTYPE).removeprefix("torch.float8_"):
        raise Unsupported("the kernel writes the FP8 format of its platform")
    k = inputs["k"].contiguous()
    rocm_aiter_mla_sparse.indexer_k_quant_and_cache_triton(
        k,
        outputs["cache"].unflatten(1, (-1, k.shape[1] + 4)),
        inputs["slot_mapping"],
        k.shape[1],
        "ue8m0" if params["pow2_scale"] else None,
    )
