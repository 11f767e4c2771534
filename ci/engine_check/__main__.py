"""Runs each kernel on the emulated GPU, and sorts its failures by cause.

The exit status is 1 if some failure is none of the known bugs, or if a run is undecided.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import attncheck
from engine_check import flashinfer_checks, paths, sglang_checks, vllm_checks
from engine_check.check import Check, Failed

CHECKS = vllm_checks.CHECKS | sglang_checks.CHECKS | flashinfer_checks.CHECKS | paths.CHECKS
UNEXPLAINED = "UNEXPLAINED"


def run(check: Check, out: Path, *options: object) -> Any:
    """The JSON report of `attncheck run`, or None if it wrote none."""
    report = out / "report.json"
    report.unlink(missing_ok=True)
    command = ["run", "--backend", check.backend, "--out", out, "--json", report]
    if check.emulate:
        command += ["--emulate", check.emulate]
    command += [f"--set={name}={value}" for name, value in check.settings.items()]
    if check.known_failures:
        command += ["--known-failures", Path(__file__).with_name(check.known_failures)]
    out.mkdir(parents=True, exist_ok=True)
    with (out / "output.txt").open("w") as output:
        subprocess.run([sys.executable, "-m", "attncheck", *map(str, [*command, *options])], stdout=output)
    return json.loads(report.read_text()) if report.exists() else None


def cause_of(check: Check, record: Any) -> str:
    failure = record["failure"]
    case = attncheck.load(failure["path"], framework="numpy")
    failed = Failed(failure["kind"], failure["detail"], record["features"], case, failure["path"])
    return next((cause for cause, fits in check.bugs.items() if fits(failed)), UNEXPLAINED)


def show(failure: Any) -> None:
    for field in ("case", "detail", "replay"):
        print(f"    {failure[field]}")


def engine_of(name: str) -> str:
    return name.partition("_")[0]


def examine(name: str, arguments: argparse.Namespace, seen: set[tuple[str, str]]) -> bool:
    """Whether the run was decided, and every failure explained. Adds the causes to `seen`."""
    check, out, start = CHECKS[name], arguments.out / name, time.monotonic()
    cases = arguments.cases or check.cases
    common = ["--cases", cases, "--seed", arguments.seed, "--jobs", arguments.jobs]
    report = run(check, out, *common, "--shrink-time", 0)
    if not report or "incomplete" in report or not report["operations"]:
        print(f"{name}: DID NOT FINISH; see {out / 'output.txt'}")
        return False
    result = report["operations"][0]
    counts = ", ".join(
        f"{result['counts'][outcome]} {outcome}" for outcome in ("pass", "fail", "weak", "skip")
    )
    print(f"{name}: {counts}, in {time.monotonic() - start:.0f} s")
    if "undecided" in result:
        print(f"  UNDECIDED: {result['undecided']}")

    by_cause = defaultdict(list)
    for record in result["cases"]:
        if "failure" in record:
            by_cause[cause_of(check, record)].append(record)
    for cause, records in by_cause.items():
        print(f"  {cause}: cases {', '.join(str(record['index']) for record in records)}")
        if arguments.shrink_time > 0:
            one = ["--shard", f"{records[0]['index']}/{cases}", "--shrink-time", arguments.shrink_time]
            show(run(check, out / "smallest", *common, *one)["operations"][0]["cases"][0]["failure"])
        elif cause == UNEXPLAINED:
            show(records[0]["failure"])
    seen.update((engine_of(name), cause) for cause in by_cause)
    return UNEXPLAINED not in by_cause and "undecided" not in result


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/engines", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"an engine, or some of: {', '.join(CHECKS)}; default: all"
    )
    parser.add_argument("--cases", type=int, help="of each kernel")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--shrink-time", type=float, default=0, metavar="SECONDS", help="for the first failure of each cause"
    )
    parser.add_argument("--out", type=Path, default=Path("failures"))
    arguments = parser.parse_args()

    chosen = [] if arguments.names else list(CHECKS)
    for given in arguments.names:
        names = [name for name in CHECKS if given in (name, engine_of(name))]
        if not names:
            parser.error(f"unknown kernel '{given}'; expected an engine, or one of {', '.join(CHECKS)}")
        chosen += names
    seen: set[tuple[str, str]] = set()
    explained = [examine(name, arguments, seen) for name in chosen]
    known = {(engine_of(name), cause) for name in chosen for cause in CHECKS[name].bugs}
    for engine, cause in sorted(known - seen):
        print(f"Not seen in {engine}: {cause}")
    sys.exit(0 if all(explained) else 1)


if __name__ == "__main__":
    main()
