"""The kernels whose mutants are measured, and how each one's own project compares its outputs.

attncheck's own kernels have no tests but attncheck, so each takes the test of the nearest public kernel.
The tests are not in the engines' wheels. Their facts come from the projects' repositories, and may be older
or newer than the pinned releases.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |actual - expected| <= atol + rtol * |expected|. Two zeros ask for equality."""

    rtol: float = 0
    atol: float = 0


@dataclass(frozen=True)
class Subject:
    half: Literal["improve", "report"]  # only the first half's survivors may guide changes to attncheck
    backend: str
    op: str
    source: str = ""  # of the shapes and tolerances, if a public test has been modelled
    # For each test, the outputs that it compares. A case file's name starts with its test's, and a hyphen.
    tolerances: Mapping[str, Mapping[str, Tolerance]] = field(default_factory=dict)
    emulate: str = "sm_80"
    settings: Mapping[str, str] = field(default_factory=dict)  # for --set; they limit what is compiled


_VLLM, _SGLANG = "engine_check.vllm_kernels", "engine_check.sglang_kernels"
_VLLM_ATTENTION = {"out": Tolerance(rtol=1e-2, atol=1.5e-2)}
# SGLang fills `predict` with -1 and compares all of it. attncheck judges only the entries on the path.
_TREE = {"tree": dict.fromkeys(["predict", "accept_index", "accept_length"], Tolerance())}
_CACHES = ["k_cache", "v_cache"]
# Triton compiles again for each pointer or stride that stops being a multiple of 16.
_TRITON_BF16 = {"dtype": "bf16", "kv_dtype": "bf16", "strided": "false"}

SUBJECTS = {
    "attention": Subject(
        "improve",
        "cuda",
        "attention",
        "vLLM's test of FlashAttention: tests/kernels/attention/test_flash_attn.py",
        {"paged": _VLLM_ATTENTION, "fp8": {"out": Tolerance(rtol=0.15, atol=0.15)}},
    ),
    "topk": Subject(
        "improve",
        "cuda",
        "topk",
        "SGLang's test of its top-k: sgl-kernel/tests/test_topk.py",
        # Stricter than SGLang, which lets a few members of each set be wrong.
        {"plain": {"indices": Tolerance()}, "mapped": {"indices": Tolerance()}},
    ),
    "vllm_unified": Subject(
        "improve",
        f"{_VLLM}:unified_attention",
        "attention",
        "vLLM: tests/kernels/attention/test_triton_unified_attention.py, without FP8, which needs sm_89",
        {"paged": _VLLM_ATTENTION},
        settings=_TRITON_BF16
        | {"head_dim": "128", "kv_heads": "2", "group": "4", "page_size": "16"}
        | {"window_left": "-1,63", "num_splits": "0,1"},
    ),
    "sglang_greedy": Subject(
        "improve",
        f"{_SGLANG}:verify_tree_greedy",
        "verify_greedy",
        "SGLang: sgl-kernel/tests/speculative/test_eagle_utils.py",
        _TREE,
    ),
    "mla_decode": Subject(
        "report",
        "cuda",
        "mla_decode",
        # FlashMLA is stricter: it takes the larger of the two tolerances, and also limits a cosine.
        "FlashMLA: tests/test_flash_mla_dense_decoding.py",
        {
            "dense": {
                "out": Tolerance(rtol=2.01 / 128, atol=8e-4),
                "lse": Tolerance(rtol=8.01 / 65536, atol=1e-6),
            }
        },
    ),
    "verify_sampling": Subject(
        "report",
        "cuda",
        "verify_sampling",
        "SGLang's test of its tree sampling: sgl-kernel/tests/speculative/test_speculative_sampling.py",
        _TREE,
    ),
    "sglang_extend": Subject(
        "report",
        f"{_SGLANG}:extend_attention",
        "attention",
        "SGLang: test_extend_attention and its sliding window's test, in test_triton_attention_kernels.py",
        {
            "causal": {"out": Tolerance(rtol=1e-2, atol=1e-3)},
            "window": {"out": Tolerance(rtol=1e-3, atol=1e-3)},
        },
        settings=_TRITON_BF16
        | {"head_dim": "80", "unequal_head_dims": "false", "group": "3"}
        | {"window_left": "-1,127", "softcap": "0,50"},
    ),
    "flashinfer_decode": Subject(
        "report",
        "attncheck.adapters.flashinfer:paged_decode",
        "attention",
        "FlashInfer: tests/attention/test_batch_decode_kernels.py and test_sliding_window.py",
        {"paged": {"out": Tolerance(rtol=1e-3, atol=1e-3)}},
        settings={"dtype": "f16", "kv_dtype": "f16", "head_dim": "256", "alibi": "none", "softcap": "false"},
    ),
    "vllm_cache": Subject(
        "report",
        f"{_VLLM}:reshape_and_cache",
        "write_kv_cache",
        "vLLM: test_reshape_and_cache_flash, in tests/kernels/attention/test_cache.py",
        {
            "bf16": dict.fromkeys(_CACHES, Tolerance(rtol=1.6e-2, atol=1e-5)),  # torch's defaults
            "f32": dict.fromkeys(_CACHES, Tolerance(rtol=1.3e-6, atol=1e-5)),
            # vLLM compares the codes times their scale, which is about 0.06. So its atol is 0.016 in codes.
            "fp8": dict.fromkeys(_CACHES, Tolerance(rtol=0.1, atol=0.016)),
        },
        emulate="sm_89",
        settings={"kv_heads": "8", "head_dim": "80", "page_size": "8,16,32"},
    ),
    # Our kernels for quantized caches, compressed and chosen keys, and block verification.
    "scaled_attention": Subject("report", "cuda", "attention", settings={"kv_format": "token,q8_0,nvfp4"}),
    "sparse_mla_v4": Subject("report", "cuda", "sparse_mla", settings={"cache_format": "v4,v41,v41_fp4"}),
    "scaled_write": Subject("report", "cuda", "write_kv_cache", settings={"kv_format": "token,q8_0,nvfp4"}),
    "compress_kv": Subject("report", "cuda", "compress_kv"),
    "block_scores": Subject("report", "cuda", "block_scores"),
    "mxfp4_logits": Subject("report", "cuda", "index_logits", settings={"mxfp4": "true"}),
    "block_chain": Subject("report", "cuda", "verify_chain", settings={"rule": "block"}),
}
