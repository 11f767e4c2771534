"""Ragged chains, block verification and min-p in vLLM and SGLang, and the bugs that are known there."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from engine_check.check import Bugs, Check, Failed

_NEARLY_ONE = 1 - 2**-20


@dataclass(frozen=True)
class _Stop:
    """What a kernel did with one request that is not greedy."""

    inputs: Mapping[str, Any]  # the request's
    length: int
    token: int

    @property
    def vocab(self) -> int:
        return int(self.inputs["target_probs"].shape[1])

    @property
    def is_rejection(self) -> bool:
        return bool(self.length < self.inputs.get("draft_lens", len(self.inputs["draft_tokens"])))

    def of_accepted(self, name: str) -> Any:
        """The probabilities of the accepted drafts."""
        return self.inputs[name][np.arange(self.length), self.inputs["draft_tokens"][: self.length]]

    def residual(self, ratio: float = 1) -> Any:
        p = self.inputs["target_probs"][self.length].astype(float)
        return np.maximum(ratio * p - self.inputs["draft_probs"][self.length], 0)


_Symptom = Callable[[_Stop], bool]


def _requests_with(symptom: _Symptom, failed: Failed) -> Any:
    inputs, actual = failed.case.inputs, failed.case.actual
    found = np.zeros(len(actual["tokens"]), bool)
    for b, length in enumerate(actual["accept_length"]):
        own = {name: tensor[b] for name, tensor in inputs.items()}
        found[b] = not own.get("greedy") and symptom(
            _Stop(own, int(length), int(actual["tokens"][b, length]))
        )
    return found


def _bugs(symptoms: Mapping[str, _Symptom]) -> Bugs:
    """A case may show several. It must pass with all their requests mended, and need this one mended."""

    def explains(name: str, failed: Failed) -> bool:
        if failed.kind != "wrong":
            return False
        requests = {other: _requests_with(symptom, failed) for other, symptom in symptoms.items()}
        every = np.any(list(requests.values()), 0)
        return failed.is_wrong_only_in(every) and not failed.is_wrong_only_in(every & ~requests[name])

    return {name: partial(explains, name) for name in symptoms}


def _subtracts_q_at_cut(stop: _Stop) -> bool:
    is_cut = stop.is_rejection and stop.inputs["draft_tokens"][stop.length] == -1
    return bool(
        is_cut
        and "draft_probs" in stop.inputs
        and stop.token == np.argmax(stop.residual() / stop.inputs["noise"])
    )


def _accepts_on_zero(stop: _Stop) -> bool:
    return bool(((stop.of_accepted("target_probs") == 0) & (stop.inputs["coins"][: stop.length] == 0)).any())


def _block_weights(stop: _Stop) -> Any:
    if not stop.is_rejection:
        return stop.inputs["target_probs"][stop.length].astype(float)
    ratio = 1.0
    for p, q in zip(stop.of_accepted("target_probs"), stop.of_accepted("draft_probs"), strict=True):
        ratio = min(ratio * float(p) / float(q), 1) if q > 0 else 0
    return stop.residual(ratio)


def _empty_residual_gives_last_token(stop: _Stop) -> bool:
    return stop.token == stop.vocab - 1 and not _block_weights(stop).any()


def _sum_rises_at_no_weight(stop: _Stop) -> bool:
    """The token has no weight, and its running sum is within rounding of the mark."""
    weights = _block_weights(stop)
    if stop.token >= stop.vocab - 1 or weights[stop.token] > 0 or not weights.any():
        return False
    return bool(abs(weights[: stop.token].sum() / weights.sum() - stop.inputs["final_coins"]) < 2**-20)


def _misses_the_mark(stop: _Stop) -> bool:
    return bool(stop.inputs["final_coins"] > _NEARLY_ONE and stop.token == stop.vocab - 1)


def _leaves_the_vocabulary(stop: _Stop) -> bool:
    return bool(stop.inputs["final_coins"] > _NEARLY_ONE and stop.token >= stop.vocab)


def _reads_count_after_increment(failed: Failed) -> bool:
    """A later warp finds the count that thread 0 has raised, and so looks one row past the last request's."""
    found = re.search(
        r"_insert_resampled_kernel, block \((\d+),0,0\), thread (\d+) .* "
        r"reads 4 bytes at byte (\d+) of expanded_idx_mapping_ptr, which has \3$",
        failed.detail,
    )
    last_request = len(failed.case.inputs["draft_tokens"]) - 1
    return found is not None and int(found[1]) == last_request and int(found[2]) >= 32


_OLDER = _bugs(
    {
        "a draft of -1 is resampled from the residual": _subtracts_q_at_cut,
        "a coin of 0 accepts an impossible draft": _accepts_on_zero,
    }
)
_BLOCK = _bugs(
    {
        "an empty residual gives the last token": _empty_residual_gives_last_token,
        "no token passes the mark": _misses_the_mark,
        "a token of no weight passes the mark": _sum_rises_at_no_weight,
        "a lane past the vocabulary passes the mark": _leaves_the_vocabulary,
    }
)
_VLLM = "engine_check.paths.sampling_kernels"
_SGLANG_BLOCK = "engine_check.sglang_kernels:block_sampling"

CHECKS = {
    "vllm_older_sampler": Check(f"{_VLLM}:older_sampler", 200, _OLDER, settings={"vocab": 1000}),
    "vllm_block": Check(
        f"{_VLLM}:default_sampler",
        8,
        {"a warp reads the count that another has raised": _reads_count_after_increment},
        settings={"rule": "block", "draft_probs": "true", "vocab": 5, "steps": 3, "batch": 1024},
    ),
    "vllm_min_p": Check(f"{_VLLM}:apply_min_p", 100),
    "sglang_block": Check(
        _SGLANG_BLOCK, 200, _BLOCK, settings={"vocab": 1000, "steps": 3, "strided": "false"}
    ),
    "sglang_block_one_kernel": Check(
        _SGLANG_BLOCK, 12, _BLOCK, settings={"vocab": 12, "steps": 4, "batch": 128, "strided": "false"}
    ),
}
