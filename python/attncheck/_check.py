"""`check` and `replay`: a kernel in the caller's process, on generated or saved cases."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from json import loads
from pathlib import Path
from typing import Any

from attncheck._contracts import ContractLike, contract_text, setting_text
from attncheck._emulation import Card, emulated
from attncheck._kernel import Function, Kernel, resolve_check, resolve_replay, run_kernel
from attncheck._tensors import Framework

PathLike = str | os.PathLike[str]

_USUAL_CASES = 200


@dataclass(frozen=True)
class Failure:
    """A failed case, as small as shrinking made it."""

    kind: str  # "wrong", "memory", "error"...
    case: str  # its sizes and features, in words
    diagnosis: str  # what is wrong and where; then, a line each, what is known of why
    path: Path  # the case file
    cause: str  # "window", "strides"...; empty unless exactly one fits
    known: str = ""  # for a known failure, the reason that its entry gives


@dataclass(frozen=True, repr=False)
class Report:
    """Printing it gives what the command line would print."""

    counts: dict[str, int]  # "pass", "fail", "weak" and "skip"; known failures count under "fail"
    coverage: dict[str, int]  # for each feature, the passes that had it
    failures: list[Failure]  # without the known ones
    _text: str
    known_failures: list[Failure] = field(default_factory=list)
    undecided: str = ""  # if nothing failed and yet the check did not pass: why
    changed: str = ""  # if the baseline's gate failed: why
    _outside_contract: bool = False  # of a replay

    @property
    def passed(self) -> bool:
        """Every failure is known, the baseline holds, and the check is not undecided."""
        return not (self.failures or self.changed or self.undecided)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text.rstrip()


def _failure_of(found: Mapping[str, Any], path: PathLike) -> Failure:
    diagnosis = found["diagnosis"]
    labels = ("likely", "unsure", "when" if diagnosis["when"] else "passes")
    lines = [f"{label}: {diagnosis[label]}" for label in labels if diagnosis[label]]
    lines += [f"where: {suspect['line']}: {suspect['reason']}" for suspect in diagnosis["where"]]
    text = "\n".join([found["detail"], *lines])
    return Failure(found["kind"], found["case"], text, Path(path), diagnosis["cause"], found.get("known", ""))


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("_.")[:200] or "kernel"


@contextlib.contextmanager
def _removed_if_empty(folder: Path) -> Iterator[None]:
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()


def _address(kernel: Kernel, framework: Framework, card: Card | None) -> str | None:
    """With the options that a worker would not arrive at by itself."""
    if kernel.address is None or ":" not in kernel.address or "." not in kernel.address:
        return kernel.address  # none, or one of our backends
    if card is not None:
        return kernel.address  # which has only one framework and one device
    options = [kernel.address]
    if framework.name != (kernel.framework or "torch"):
        options.append(f"framework={framework.name}")
    if str(framework.device) != str(kernel.device or "cpu"):
        options.append(f"device={framework.device}")
    return ",".join(options)


def _seconds(name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}, but must be a number of seconds")
    return float(value)


def _file(name: str, path: Any) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike | None):
        raise ValueError(f"{name} is a {type(path).__name__}, but must be the path of a file")
    return None if path is None else os.fsdecode(path)


def check(
    op: str,
    kernel: Function,
    *,
    cases: int | None = None,
    time: float | None = None,
    seed: int = 1,
    contract: ContractLike | None = None,
    framework: str | None = None,
    device: Any = None,
    emulate: str | None = None,
    settings: Mapping[str, Any] | None = None,
    model: PathLike | None = None,
    tp: int = 1,
    shapes: PathLike | None = None,
    size: str | None = None,
    shard: tuple[int, int] = (0, 1),
    out: PathLike | None = None,
    shrink_time: float = 10,
    known_failures: PathLike | None = None,
    baseline: PathLike | None = None,
    update_baseline: bool = False,
    gate: str = "bits",
    json: PathLike | None = None,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    lcov: PathLike | None = None,
) -> Report:
    """Runs `kernel(inputs, params)` or `kernel(inputs, params, outputs)` on generated cases of `op`.

    The keywords are the options of `attncheck run`; `settings` is its `--set`. It runs 200 cases, or
    `cases`, or starts new ones for `time` seconds. Failures are shrunk, and saved in `out`: by default
    `failures/` and the function's name. Bad usage raises ValueError.
    """
    op, marked, contract = resolve_check(op, kernel, contract)
    if marked.op not in (None, op):
        raise ValueError(f"the kernel computes {marked.op}, not {op}")
    if not 0 <= operator.index(seed) < 2**64:
        raise ValueError(f"seed is {seed}, but must be from 0 to 2**64 - 1")
    if cases is not None and time is not None:
        raise ValueError("give cases or time, not both")
    if settings and not isinstance(settings, Mapping):
        raise ValueError(f"settings is {settings!r}, but must be a dict, such as {{'causal': True}}")
    folder = Path("failures", folder_name(marked.name)) if out is None else Path(out)
    files = {"known_failures": known_failures, "json": json, "junit": junit, "html": html, "lcov": lcov}
    files |= {"model": model, "shapes": shapes, "baseline": baseline}
    contract = marked.contract if contract is None else contract
    files["contract_file"] = None if isinstance(contract, Mapping) else contract or None
    with emulated(emulate) as card, _removed_if_empty(folder.absolute()):
        arrays = marked.open_framework(framework, device, card)
        address = _address(marked, arrays, card)
        result = run_kernel(
            "check",
            marked,
            arrays,
            card,
            op=op,
            backend=address or marked.name,
            replay_in_python=address is None,
            contract=contract_text(contract) or "{}",
            settings=[setting_text(name, value) for name, value in (settings or {}).items()],
            tp=operator.index(tp),
            seed=int(seed),
            cases=_USUAL_CASES if cases is None else operator.index(cases),
            time=None if time is None else _seconds("time", time),
            size=size or ("quick" if arrays.on_host else "full"),
            shard=shard[0],
            shards=shard[1],
            shrink_time=_seconds("shrink_time", shrink_time),
            update_baseline=bool(update_baseline),
            gate=gate,
            out=str(folder),
            **{name: _file(name, path) for name, path in files.items()},
        )
    return _report_of(result)


def _report_of(result: Mapping[str, Any]) -> Report:
    run = loads(result["json"])
    operation = run["operations"][0]
    baseline = operation.get("baseline", {"cases": []})
    found = [case["failure"] for case in operation["cases"] + baseline["cases"] if "failure" in case]
    failures = [_failure_of(failure, failure["path"]) for failure in found]
    new = [failure for failure in failures if not failure.known]
    known = [failure for failure in failures if failure.known]
    changed = baseline.get("failed", "")
    undecided = "" if new or changed else run.get("incomplete", operation.get("undecided", ""))
    return Report(operation["counts"], operation["coverage"], new, result["text"], known, undecided, changed)


def replay(
    path: PathLike,
    kernel: Function,
    *,
    contract: ContractLike | None = None,
    framework: str | None = None,
    device: Any = None,
    emulate: str | None = None,
    known_failures: PathLike | None = None,
) -> Report:
    """Runs a saved case again, under `contract`, or else the kernel's own, or else the file's.

    Of `known_failures`, only the races count.
    """
    marked, contract = resolve_replay(os.fspath(path), kernel, contract)
    text = contract_text(marked.contract if contract is None else contract)
    with emulated(emulate) as card:
        arrays = marked.open_framework(framework, device, card)
        verdict = run_kernel(
            "replay",
            marked,
            arrays,
            card,
            path=os.fspath(path),
            op=marked.op or "",
            backend=_address(marked, arrays, card) or marked.name,
            contract=text,
            known_failures=_file("known_failures", known_failures),
        )
    counts = {outcome: int(outcome == verdict["outcome"]) for outcome in ("pass", "fail", "weak", "skip")}
    failures = [_failure_of(verdict, path)] if counts["fail"] else []
    state = {"weak": "weak", "skip": "skipped"}.get(verdict["outcome"])
    undecided = f"the case is {state}: {verdict['detail']}" if state else ""
    return Report(counts, {}, failures, verdict["text"], [], undecided, "", verdict["outside_contract"])
