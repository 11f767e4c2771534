"""`check` and `replay`: a kernel in the caller's process, on generated or saved cases."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attncheck._contracts import ContractLike, contract_text
from attncheck._kernel import Function, Kernel, as_kernel, serve
from attncheck._native import ask
from attncheck._tensors import Framework, plain_value

_SHOWN_FAILURES = 5


@dataclass(frozen=True)
class Failure:
    """A failed case, as small as shrinking made it."""

    kind: str  # "wrong", "memory", "error"...
    case: str  # its sizes and features, in words
    diagnosis: str  # what is wrong and where; then, a line each, what is known of why
    path: Path  # the case file
    cause: str  # "window", "strides"...; empty unless exactly one fits


@dataclass(frozen=True, repr=False)
class Report:
    """Printing it gives what the command line would print."""

    counts: dict[str, int]  # "pass", "fail", "weak" and "skip"
    coverage: dict[str, int]  # for each feature, the passes that had it
    failures: list[Failure]
    _text: str

    @property
    def passed(self) -> bool:
        """Some case passed, and none failed. Weak and skipped cases are no passes."""
        return self.counts["pass"] > 0 and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self._text.rstrip()


def _failure_of(found: Mapping[str, Any], path: str | os.PathLike[str]) -> Failure:
    diagnosis = found["diagnosis"]
    cause = diagnosis["cause"]
    lines = [f"{label}: {diagnosis[label]}" for label in ("likely", "unsure", "passes") if diagnosis[label]]
    return Failure(found["kind"], found["case"], "\n".join([found["detail"], *lines]), Path(path), cause)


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


def _address(kernel: Kernel, framework: Framework) -> str | None:
    """With the options that a worker would not arrive at by itself."""
    if kernel.address is None or ":" not in kernel.address or "." not in kernel.address:
        return kernel.address  # none, or one of our backends
    options = [kernel.address]
    if framework.name != (kernel.framework or "torch"):
        options.append(f"framework={framework.name}")
    if str(framework.device) != str(kernel.device or "cpu"):
        options.append(f"device={framework.device}")
    return ",".join(options)


def _setting(name: str, value: Any) -> str:
    value = plain_value(name, value)
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def check(
    op: str,
    kernel: Function,
    *,
    cases: int = 200,
    seed: int = 1,
    contract: ContractLike | None = None,
    framework: str | None = None,
    device: Any = None,
    settings: Mapping[str, Any] | None = None,
    size: str | None = None,
    shard: tuple[int, int] = (0, 1),
    out: str | os.PathLike[str] | None = None,
    shrink_time: float = 10,
) -> Report:
    """Runs `kernel(inputs, params)` or `kernel(inputs, params, outputs)` on generated cases of `op`.

    The keywords are the options of `attncheck run`; `settings` is its `--set`. Failures are shrunk, and
    saved in `out`: by default `failures/` and the function's name. Bad usage raises ValueError.
    """
    marked = as_kernel(kernel)
    if marked.op not in (None, op):
        raise ValueError(f"the kernel computes {marked.op}, not {op}")
    if not 0 <= operator.index(seed) < 2**64:
        raise ValueError(f"seed is {seed}, but must be from 0 to 2**64 - 1")
    arrays = marked.open_framework(framework, device)
    address = _address(marked, arrays)
    folder = Path("failures", folder_name(marked.name)) if out is None else Path(out)
    session = ask(
        "open_generated",
        op=op,
        backend=address or marked.name,
        contract=contract_text(marked.contract if contract is None else contract) or "{}",
        settings=[_setting(name, value) for name, value in (settings or {}).items()],
        seed=int(seed),
        cases=operator.index(cases),
        size=size or ("quick" if arrays.on_host else "full"),
        shard=shard[0],
        shards=shard[1],
        shrink_time=shrink_time,
        out=str(folder),
    )
    with _removed_if_empty(folder):
        return _report_of(serve(session, marked, arrays), folder, on_command_line=address is not None)


def _report_of(result: Mapping[str, Any], folder: Path, *, on_command_line: bool) -> Report:
    operation = json.loads(result["json"])["operations"][0]
    found = [case["failure"] for case in operation["cases"] if "failure" in case]
    text = ""
    for failure, block in zip(found[:_SHOWN_FAILURES], result["failures"], strict=False):
        in_python = f"attncheck.replay({failure['path']!r}, kernel)"
        text += block if on_command_line else block.replace(failure["replay"], in_python)
    if len(found) > _SHOWN_FAILURES:
        text += f"{len(found) - _SHOWN_FAILURES} more saved in {folder}\n"
    failures = [_failure_of(failure, failure["path"]) for failure in found]
    return Report(operation["counts"], operation["coverage"], failures, text + result["summary"])


def replay(
    path: str | os.PathLike[str],
    kernel: Function,
    *,
    contract: ContractLike | None = None,
    framework: str | None = None,
    device: Any = None,
) -> Report:
    """Runs a saved case again, under `contract`, or else the kernel's own, or else the file's."""
    marked = as_kernel(kernel)
    arrays = marked.open_framework(framework, device)
    text = contract_text(marked.contract if contract is None else contract)
    session = ask("open_saved", path=os.fspath(path), op=marked.op or "", contract=text)
    verdict = serve(session, marked, arrays)
    counts = {outcome: int(outcome == verdict["outcome"]) for outcome in ("pass", "fail", "weak", "skip")}
    return Report(counts, {}, [_failure_of(verdict, path)] if counts["fail"] else [], verdict["text"])
