"""Runs attncheck on one model, through its documented Python interface."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import attncheck

from .arrays import Params, Tensors
from .catalogue import Bug


@dataclass(frozen=True)
class Run:
    """One seed's cases."""

    counts: dict[str, int]
    failing: list[int]  # the cases' indices, in order
    refusals: int  # failures in which the model raised an exception, which none should


@dataclass(frozen=True)
class Result:
    bug: Bug
    runs: list[Run]  # one for each seed
    diagnosed: attncheck.Failure | None  # the first failure of the first seed that has one


@dataclass(frozen=True)
class Options:
    seeds: Sequence[int]
    cases: int
    shrink_time: float
    faulty: bool
    whole_run: bool  # diagnose within a run of all the cases, which compares several failures


def check(bug: Bug, faulty: bool, folder: Path, **keywords: Any) -> attncheck.Report:
    def kernel(inputs: Tensors, params: Params, outputs: Tensors) -> None:
        with np.errstate(all="ignore"):
            bug.model(inputs, params, outputs, faulty)

    return attncheck.check(
        bug.operation, kernel, contract=bug.contract, framework="numpy", out=folder, **keywords
    )


def count_failures(bug: Bug, options: Options, seed: int) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name), Path(name, "report.json")
        report = check(bug, options.faulty, folder, seed=seed, cases=options.cases, shrink_time=0, json=path)
        cases = json.loads(path.read_text())["operations"][0]["cases"]
    failed = [case for case in cases if case["outcome"] == "fail"]
    refusals = sum(bool(case["failure"].get("refusal")) for case in failed)
    return Run(report.counts, sorted(case["index"] for case in failed), refusals)


def diagnose(bug: Bug, options: Options, seed: int, index: int) -> attncheck.Failure:
    shard = (0, 1) if options.whole_run else (index, options.cases)
    with tempfile.TemporaryDirectory() as name:
        report = check(
            bug,
            options.faulty,
            Path(name),
            seed=seed,
            cases=options.cases,
            shard=shard,
            shrink_time=options.shrink_time,
        )
    if not report.failures:
        raise RuntimeError(f"{bug.name}: case {index} of seed {seed} failed once, and then passed")
    return report.failures[0]


def measure(bug: Bug, options: Options) -> Result:
    runs = [count_failures(bug, options, seed) for seed in options.seeds]
    for seed, run in zip(options.seeds, runs, strict=True):
        if run.failing:
            return Result(bug, runs, diagnose(bug, options, seed, run.failing[0]))
    return Result(bug, runs, None)
