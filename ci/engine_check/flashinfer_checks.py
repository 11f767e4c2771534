"""What ci/engines runs of FlashInfer, and the bugs that it knows there. See docs/guide/flashinfer.md."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from engine_check.check import Check, Failed

_KERNELS = "attncheck.adapters.flashinfer"
_PREFILL_RACES = "flashinfer_prefill_races.json"
_SMALLEST_TILE, _LARGEST_TILE = 16, 128  # of queries or keys


def _lengths(failed: Failed) -> tuple[Any, Any]:
    """Each request's queries, and its keys."""
    inputs = failed.case.inputs
    page_size = inputs["k_cache"].shape[2 if failed.case.params["layout"] == "HND" else 1]
    keys = np.maximum(np.diff(inputs["kv_indptr"]) - 1, 0) * page_size + inputs["kv_last_page_len"]
    return np.diff(inputs["cu_seqlens_q"]), keys


def _is_wrong_only_in(failed: Failed, rows: Any) -> bool:
    if failed.kind not in ("wrong", "not-finite") or not rows.any():
        return False
    expected, mended = failed.reference(), {name: np.copy(x) for name, x in failed.case.actual.items()}
    mended["out"][rows] = expected["out"][rows]
    mended["lse"][rows] = expected["lse"][rows] / np.log(2)
    if "alibi_slopes" in failed.case.inputs:  # FlashInfer's LSE then has another offset than the reference's
        del mended["lse"]
    return failed.passes(mended)


def _passes_experiment(failed: Failed, name: str) -> bool:
    command = [sys.executable, "-m", "attncheck", "replay", failed.path, "--emulate", "sm_80"]
    command += ["--backend", f"engine_check.flashinfer_experiments:{name}"]
    command += ["--known-failures", str(Path(__file__).with_name(_PREFILL_RACES))]
    return subprocess.run(command, capture_output=True).returncode == 0


def _mask_of_no_keys_is_negative(failed: Failed) -> bool:
    queries, keys = _lengths(failed)
    has_trigger = "custom_mask" in failed.case.inputs and ((queries > 0) & (keys == 0)).any()
    is_nvfp4 = "k_scale_cache" in failed.case.inputs
    return has_trigger and _passes_experiment(failed, "paged_prefill_nvfp4" if is_nvfp4 else "paged_prefill")


def _causal_mask_is_skipped(failed: Failed) -> bool:
    queries, keys = _lengths(failed)
    is_causal = failed.case.params["causal"] and "custom_mask" not in failed.case.inputs
    index = np.arange(queries.sum()) - np.repeat(queries.cumsum() - queries, queries)  # in its request
    wrong_rows = np.where((queries > keys) & (keys >= _SMALLEST_TILE), queries - keys + _LARGEST_TILE, 0)
    return is_causal and _is_wrong_only_in(failed, index < np.repeat(wrong_rows, queries))


def _splits_end_at_the_diagonal(failed: Failed) -> bool:
    params, (queries, keys) = failed.case.params, _lengths(failed)
    sees_later_keys = not params["causal"] or "custom_mask" in failed.case.inputs
    if not sees_later_keys or params["window_left"] < 0 or params["num_splits"] == 1:
        return False
    requests = (queries > _SMALLEST_TILE) & (keys > params["window_left"] + _SMALLEST_TILE)
    return _is_wrong_only_in(failed, np.repeat(requests, queries)) and _passes_experiment(
        failed, "unsplit_prefill"
    )


_PREFILL = {
    "a request with no keys gets a mask of negative length": _mask_of_no_keys_is_negative,
    "with more queries than keys, the causal mask is skipped": _causal_mask_is_skipped,
    "under a window, the splits leave out later keys": _splits_end_at_the_diagonal,
}

# FlashInfer compiles a module for each choice of these settings, so each run makes few choices.
_BF16 = {"dtype": "bf16", "kv_dtype": "bf16", "head_dim": 128}
_PLAIN = {"alibi": "none", "softcap": "false", "window_left": "false"}
_MODULES = {
    "": (200, _BF16 | {"alibi": "none"}),
    "_alibi": (60, _BF16 | _PLAIN | {"alibi": "head"}),
    "_fp8": (60, _PLAIN | {"dtype": "f16", "kv_dtype": "e4m3fn", "head_dim": 64}),
    "_256": (60, _PLAIN | {"dtype": "f16", "kv_dtype": "f16", "head_dim": 256}),
}
_EQUAL_STRIDES = {"strided": "false", "far_offsets": "false"}  # in prefill, that is one more such choice


def _prefill(cases: int, settings: dict[str, object], adapter: str = "paged_prefill") -> Check:
    return Check(f"{_KERNELS}:{adapter}", cases, _PREFILL, settings=settings, known_failures=_PREFILL_RACES)


CHECKS = {
    **{
        f"flashinfer_decode{name}": Check(f"{_KERNELS}:paged_decode", cases, settings=settings)
        for name, (cases, settings) in _MODULES.items()
    },
    **{
        f"flashinfer_prefill{name}": _prefill(cases, settings | _EQUAL_STRIDES)
        for name, (cases, settings) in _MODULES.items()
    },
    "flashinfer_prefill_strided": _prefill(100, _BF16 | _PLAIN),
    "flashinfer_prefill_nvfp4": _prefill(
        150, _PLAIN | {"dtype": "bf16", "head_dim": 128}, "paged_prefill_nvfp4"
    ),
    "flashinfer_mla": Check(f"{_KERNELS}:mla", 150, known_failures="flashinfer_mla_races.json"),
    "flashinfer_merge_state": Check(f"{_KERNELS}:merge_state", 200),
    "flashinfer_merge_states": Check(f"{_KERNELS}:merge_states", 200),
    "flashinfer_topk": Check(f"{_KERNELS}:topk", 200),
    "flashinfer_chain": Check(f"{_KERNELS}:chain_sampling", 16),
}
