"""The 15 bugs. This list, its contracts and its causes were fixed before attncheck ran on any of them."""

from dataclasses import dataclass

import numpy as np

from . import attention_faults, cache, contracts, indexer, mla, sampling, triggers
from .arrays import Model
from .attention import attention_model


@dataclass(frozen=True)
class Bug:
    name: str
    source: str
    mechanism: str
    trigger: str
    operation: str
    contract: contracts.Contract
    model: Model
    example: triggers.Trigger  # builds an input that sets the bug off
    explanation: str  # what a right diagnosis says, by which to judge a cause with a newer name
    right_causes: tuple[str, ...] = ()  # names from docs/guide/diagnosis.md that describe the mechanism
    symptoms: tuple[str, ...] = ()  # names that can be true of the output, but miss the mechanism


BUGS = (
    Bug(
        name="first-query-zeroed",
        source="https://github.com/ggml-org/llama.cpp/pull/7904",
        mechanism="A bounds check lost its comparison, so it tests the query's index for being nonzero.",
        trigger="3 to 8 queries",
        operation="attention",
        contract=contracts.GGML_FLASH_ATTN,
        model=attention_model(attention_faults.first_query_zeroed),
        example=lambda: triggers.attention(3, 7, dtype=np.float16),
        explanation="A request's first query is read as zeros, so it weighs all its visible keys equally.",
    ),
    Bug(
        name="values-by-key-stride",
        source="https://github.com/ml-explore/mlx/pull/1558",
        mechanism="The decode kernel finds a head of V with K's head stride.",
        trigger="One query, no mask, heads of 64, 96 or 128, two KV heads, and unequal head strides",
        operation="attention",
        contract=contracts.MLX_SDPA_2024,
        model=attention_model(attention_faults.values_by_key_stride),
        example=triggers.keys_in_a_larger_buffer,
        explanation="V is read from the wrong place when its strides differ from K's.",
        right_causes=("strides",),
        symptoms=("unused-memory", "wrong-keys", "kv-head"),
    ),
    Bug(
        name="key-count-in-int16",
        source="https://github.com/facebookresearch/xformers/issues/719",
        mechanism="The number of keys that are left is cast to int16, and masks whole tiles once it wraps.",
        trigger="32,768 keys or more",
        operation="attention",
        contract=contracts.XFORMERS_CUTLASS,
        model=attention_model(attention_faults.key_count_in_int16),
        example=lambda: triggers.attention(1, 33728, heads=1),
        explanation="The kernel fails from 32,768 keys on, as a 16-bit count would.",
        right_causes=("keys-dropped",),
    ),
    Bug(
        name="tail-splits-dropped",
        source="https://github.com/ml-explore/mlx/pull/3875",
        mechanism="The second pass merges splits in whole groups of 32, and leaves out the rest.",
        trigger="Splits that are no multiple of 32; 1,024 keys; up to 8 queries; heads of 64, 96, 128 or 256",
        operation="attention",
        contract=contracts.MLX_SDPA_2026,
        model=attention_model(attention_faults.tail_splits_dropped),
        example=lambda: triggers.attention(1, 1024, num_splits=48),
        explanation="The keys of the splits past a multiple of 32 are left out: all keys, under 32 splits.",
        right_causes=("keys-dropped",),
        symptoms=("output-scale",),
    ),
    Bug(
        name="softcap-after-mask",
        source="https://github.com/microsoft/onnxruntime/pull/28379",
        mechanism="The masks and the bias are added before the softcap, which turns -inf into -softcap.",
        trigger="A softcap with a bias, a mask or causality",
        operation="attention",
        contract=contracts.ONNX_ATTENTION,
        model=attention_model(attention_faults.softcap_after_mask),
        example=lambda: triggers.attention(4, 4, causal=True, softcap=1.0),
        explanation="The softcap comes after the mask or the bias, so hidden keys get weight.",
        right_causes=("softcap",),
        symptoms=("mask", "causal-offset", "unused-memory"),
    ),
    Bug(
        name="key-loop-without-prefix",
        source="https://github.com/pytorch/executorch/pull/4322",
        mechanism="The loop over tiles of 512 keys ends at the query's index, without the cached prefix.",
        trigger="Causal, with a cached prefix and more than 512 keys",
        operation="attention",
        contract=contracts.EXECUTORCH_SDPA,
        model=attention_model(attention_faults.key_loop_without_prefix),
        example=lambda: triggers.attention(1, 520, causal=True),
        explanation="Causal queries after a prefix see only the first 512 keys, or whole tiles of 512.",
        right_causes=("keys-dropped",),
    ),
    Bug(
        name="query-read-as-head-major",
        source="https://github.com/pytorch/pytorch/issues/163597",
        mechanism="The kernel for few queries ignores q's strides, and reads it as a dense [H,Lq,D].",
        trigger="Up to 8 queries, heads of 64, 96 or 128, not causal, no bias, and q in another layout",
        operation="attention",
        contract=contracts.TORCH_SDPA,
        model=attention_model(attention_faults.query_read_as_head_major),
        example=lambda: triggers.attention(3, 7),
        explanation="Rows use the query of another token or head, because q's layout is ignored.",
        right_causes=("strides", "misplaced-output"),
        symptoms=("unused-memory",),
    ),
    Bug(
        name="page-size-taken-as-1",
        source="https://github.com/ROCm/aiter/issues/2996",
        mechanism="The kernel ignores the page size, so each page number names one slot.",
        trigger="Pages of more than one token",
        operation="mla_decode",
        contract=contracts.AITER_MLA_DECODE,
        model=mla.mla_decode,
        example=triggers.pages_of_16,
        explanation="Queries read one key for each page, from the slot with that page's number.",
        right_causes=("wrong-keys", "keys-dropped"),
        symptoms=("unused-memory",),
    ),
    Bug(
        name="lone-state-has-no-lse",
        source="https://github.com/ROCm/aiter/pull/3606",
        mechanism="A lone split goes straight to the output, and skips the merge that writes the LSE.",
        trigger="One state",
        operation="merge_states",
        contract=contracts.AITER_MLA_REDUCE,
        model=mla.merge_states,
        example=triggers.one_state,
        explanation="The LSE is never written when there is only one state.",
        right_causes=("unwritten",),
    ),
    Bug(
        name="cache-written-as-dense",
        source="https://github.com/flashinfer-ai/flashinfer/pull/527",
        mechanism="The append kernel derives the caches' strides from their shapes.",
        trigger="A cache that is not contiguous",
        operation="write_kv_cache",
        contract=contracts.FLASHINFER_APPEND,
        model=cache.write_kv_cache,
        example=triggers.interleaved_caches,
        explanation="Tokens land in the wrong place because the cache's strides are ignored.",
        right_causes=("strides",),
        symptoms=("overrun", "unwritten", "misplaced-output", "offset-wrap"),
    ),
    Bug(
        name="fp8-stored-as-integer",
        source="https://github.com/vllm-project/vllm-xpu-kernels/pull/475",
        mechanism="The FP8 path multiplies by the scale, does not clamp, and converts each value to a uint8.",
        trigger="An FP8 cache",
        operation="write_mla_cache",
        contract=contracts.XPU_CONCAT_AND_CACHE,
        model=cache.write_mla_cache,
        example=triggers.fp8_cache,
        explanation="The cache gets integers in place of FP8 codes, or the scale is inverted, or large "
        "values do not saturate.",
        right_causes=("descale",),
    ),
    Bug(
        name="position-as-page-column",
        source="https://github.com/ROCm/aiter/pull/5614",
        mechanism="A key's position indexes the block table, and each page's first token is read.",
        trigger="Pages of more than one token, and two keys",
        operation="index_logits",
        contract=contracts.AITER_PAGED_LOGITS,
        model=indexer.index_logits,
        example=triggers.index_page_of_16,
        explanation="Logit j comes from the first key of the table's page j, and not from key j.",
        right_causes=("wrong-keys",),
        symptoms=("unused-memory", "misplaced-output"),
    ),
    Bug(
        name="long-row-start-ignored",
        source="https://github.com/ROCm/aiter/pull/2901",
        mechanism="The radix path reads a row from column 0, and not from its window's start.",
        trigger="A window of more than 2,048 scores that starts after column 0",
        operation="topk",
        contract=contracts.AITER_TOPK_PREFILL,
        model=indexer.topk,
        example=triggers.late_long_window,
        explanation="Rows longer than k ignore `starts`, and choose among columns outside their window.",
        right_causes=("ignored-argument",),
        symptoms=("unused-memory",),
    ),
    Bug(
        name="top-p-on-unnormalized",
        source="https://github.com/ml-explore/mlx-lm/pull/388",
        mechanism="Top-p takes the probabilities to sum to 1, though top-k has just removed some.",
        trigger="Top-k and top-p together, where top-k removes enough mass to move top-p's cut",
        operation="target_probs",
        contract=contracts.MLX_LM_SAMPLER,
        model=sampling.target_probs,
        example=triggers.top_k_then_top_p,
        explanation="After top-k, top-p keeps too few tokens, or none, because nothing renormalized.",
        right_causes=("selection-short",),
    ),
    Bug(
        name="block-rule-with-token-residual",
        source="https://github.com/vllm-project/vllm-ascend/pull/7808",
        mechanism="Block verification compares products of ratios and coins, and keeps one token's residual.",
        trigger="3 drafts or more",
        operation="verify_chain",
        contract=contracts.ASCEND_REJECTION_SAMPLER,
        model=sampling.verify_chain,
        example=triggers.three_drafts,
        explanation="From 3 drafts on, too many are accepted, so the tokens do not follow the target.",
    ),
)
