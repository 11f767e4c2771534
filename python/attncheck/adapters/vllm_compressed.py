"""vLLM's Triton compressor for DeepSeek V4, and its block scores for MiniMax M3. Written for vLLM 0.33."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from vllm.models.deepseek_v4.common.ops import fused_compress_quant_cache, save_partial_states
from vllm.models.minimax_m3.common.ops import index_topk

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors

__all__ = [
    "compress_entries",
    "compress_entries_in_two_stages",
    "compress_index_keys",
    "decode_block_scores",
    "prefill_block_scores",
]

_COMPRESSOR = {
    "supports": {
        **dict.fromkeys(["scores", "score_bias", "norm_weight"], True),
        "hadamard": False,
        "omits": ["out"],
        "rope_dim": 64,
        "ratio": [4, 128],
        "bias_dtype": "f32",  # with two 16-bit types, the scores and the bias would be added in 16 bits
    },
    "arithmetic": {"activations": "f32"},
}
_ENTRIES = attncheck.contract(_COMPRESSOR, supports={"cache_format": "v4", "head_dim": 512})
_INDEX_KEYS = attncheck.contract(
    _COMPRESSOR, supports={"cache_format": ["e4m3fn", "mxfp4"], "head_dim": 128, "pow2_scale": True}
)
# For each format: the numbers that share a scale, and an entry's bytes of numbers and of scales.
_LAYOUTS = {"v4": (64, 576, 8), "e4m3fn": (128, 128, 4), "mxfp4": (32, 64, 4)}


def _save_states(inputs: Tensors, params: Params) -> dict[str, Any]:
    """Runs the first kernel, and returns the arguments of the second."""
    _engines.expect_type_on_card(torch.float8_e4m3fn)
    x, state, table = inputs["x"], inputs["state_cache"], inputs["block_table"]
    _engines.expect_32_bit_offsets(x, inputs["scores"])
    ends = inputs["cu_seqlens_q"][1:].long()
    rows = torch.arange(int(inputs["cu_seqlens_q"][-1]), device=x.device)
    requests = torch.searchsorted(ends, rows, right=True)
    positions = rows + (inputs["seq_lens"] - ends)[requests]
    page_size = state.shape[1]
    slots = table[requests, positions // page_size].long() * page_size + positions % page_size
    padding = (0, len(inputs["slot_mapping"]) - len(rows))  # as under a CUDA graph
    slots = torch.nn.functional.pad(slots, padding, value=-1)
    requests, positions = (torch.nn.functional.pad(each, padding) for each in (requests, positions))
    shared = {
        "positions": positions,
        "state_cache": state,
        "slot_mapping": slots,
        "block_size": page_size,
        "state_width": x.shape[1],
        "compress_ratio": params["ratio"],
    }
    save_partial_states._SAVE_PARTIAL_STATES_KERNEL(x, inputs["scores"], inputs["score_bias"], **shared)

    block, number_bytes, scale_bytes = _LAYOUTS[params["cache_format"]]
    return shared | {
        "num_actual": len(slots),
        "token_to_req_indices": requests.int(),
        "block_table": table,
        "cos_sin_cache": inputs["cos_sin"],
        "kv_cache": inputs["cache"].view(len(inputs["cache"]), -1, number_bytes + scale_bytes),
        "k_cache_metadata": SimpleNamespace(slot_mapping=inputs["slot_mapping"]),
        "pdl_kwargs": {},
        "head_dim": len(inputs["norm_weight"]),
        "rope_head_dim": inputs["cos_sin"].shape[1],
        "overlap": params["overlap"],
        "use_fp4_cache": params["cache_format"] == "mxfp4",
        "rms_norm_weight": inputs["norm_weight"],
        "rms_norm_eps": params["eps"],
        "quant_block": block,
        "token_stride": number_bytes,
        "scale_dim": scale_bytes,
    }


@attncheck.kernel("compress_kv", contract=_ENTRIES, framework="torch", device="cuda")
def compress_entries(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    fused_compress_quant_cache.compress_norm_rope_store_triton(**_save_states(inputs, params))


@attncheck.kernel("compress_kv", contract=_INDEX_KEYS, framework="torch", device="cuda")
def compress_index_keys(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    fused_compress_quant_cache.compress_norm_rope_store_triton(**_save_states(inputs, params))


_TWO_STAGES = attncheck.contract(_ENTRIES, supports={"ratio": 128, "overlap": False})


@attncheck.kernel("compress_kv", contract=_TWO_STAGES, framework="torch", device="cuda")
def compress_entries_in_two_stages(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """vLLM takes this path for a prefill on ROCm."""
    arguments = _save_states(inputs, params)
    scratch = torch.empty(arguments["num_actual"], arguments["head_dim"], device=inputs["x"].device)
    fused_compress_quant_cache.compress_norm_rope_store_two_stage_triton(
        **arguments, num_decode_tokens=0, compress_scratch=scratch
    )


_SCORES = {
    "supports": {
        **dict.fromkeys(["block", "page_size"], 128),
        "dtype": ["f16", "bf16"],
        "head_dim": [16, 32, 64, 128, 256],  # a Triton range is a power of two
        "scale": False,  # it changes no choice
        "index_dtype": "i32",
    }
}
_PREFILL = attncheck.contract(
    _SCORES,
    supports={"first_blocks": False, "local_blocks": False, "lq_above_lk": False},  # its top-k forces blocks
)


def _longest(inputs: Tensors) -> int:
    return int(inputs["seq_lens"].max()) if len(inputs["seq_lens"]) else 0


@attncheck.kernel("block_scores", contract=_PREFILL, framework="torch", device="cuda")
def prefill_block_scores(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, offsets, keys = inputs["q"], inputs["cu_seqlens_q"], inputs["seq_lens"]
    if int(offsets[-1]) == 0:
        return
    queries = offsets.diff()
    scores = index_topk.minimax_m3_index_score(
        q,
        inputs["k_cache"],
        inputs["block_table"],
        offsets,
        keys,
        prefix_lens=keys - queries,
        max_query_len=int(queries.max()),
        max_seq_len=_longest(inputs),
        num_kv_heads=q.shape[1],
    )
    columns = min(scores.shape[2], outputs["scores"].shape[2])
    outputs["scores"][:, :, :columns] = scores.transpose(0, 1)[:, :, :columns]


_DECODE = attncheck.contract(_SCORES, supports={"heads": [1, 2, 4, 8], "lq": {"min": 1, "max": 8}})


def _queries_of_each(offsets: Tensor) -> int:
    counts = offsets.diff().unique()
    if len(counts) != 1:
        raise attncheck.Unsupported("every request must have the same number of queries")
    return int(counts[0])


@attncheck.kernel("block_scores", contract=_DECODE, framework="torch", device="cuda")
def decode_block_scores(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    if len(inputs["seq_lens"]) == 0:
        return
    queries = _queries_of_each(inputs["cu_seqlens_q"])
    q, scores = (each[: int(inputs["cu_seqlens_q"][-1])] for each in (inputs["q"], outputs["scores"]))
    _engines.expect_32_bit_offsets(q, scores, q.transpose(0, 1), scores.transpose(0, 1))
    index_topk.minimax_m3_index_decode_score(
        q,
        inputs["k_cache"],
        inputs["block_table"],
        inputs["seq_lens"],
        max_seq_len=_longest(inputs),
        init_blocks=params["first_blocks"],
        local_blocks=params["local_blocks"],
        num_kv_heads=q.shape[1],
        decode_query_len=queries,
        max_decode_query_len=queries,
        score_out=scores.transpose(0, 1),
    )
