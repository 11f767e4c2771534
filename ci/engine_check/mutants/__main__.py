"""Measures how many wrong mutants of real kernels attncheck catches, beside their projects' own tests.

    ci/engines mutants FOLDER [NAME...]

FOLDER/NAME/old holds 1,000 cases that an earlier release's `attncheck gen` wrote, if there are any.
docs/internals/mutants.md has the method.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from engine_check.mutants import project_tests
from engine_check.mutants.subjects import SUBJECTS, Subject

DEFAULT_CASES, MORE_CASES = 200, 1000
COLUMNS = ("wrong", "in 200", "allclose", "located", "repaired")


def mutate(subject: Subject, report: Path, *options: object) -> dict[str, Any]:
    """Each mutant's record, by its id. A report that is there already is not made again."""
    if not report.exists():
        command = ["mutate", "--backend", subject.backend, "--emulate", subject.emulate, "--json", report]
        with report.with_suffix(".txt").open("w") as output:
            words = [sys.executable, "-m", "attncheck", *map(str, [*command, *options])]
            subprocess.run(words, stdout=output, check=False)  # 3, if the cases launch none of the mutants
    return {mutant["id"]: mutant for mutant in json.loads(report.read_text())["mutation"][0]["mutants"]}


def caught_on(subject: Subject, report: Path, ids: set[str], *options: object) -> set[str]:
    if not ids:
        return set()
    mutants = mutate(subject, report, *options, *(f"--mutant={name}" for name in sorted(ids)))
    return {name for name, mutant in mutants.items() if mutant["fate"] == "caught"}


def caught_by_allclose(subject: Subject, files: Path, out: Path, ids: set[str]) -> set[str]:
    caught: set[str] = set()
    for test, tolerances in subject.tolerances.items():
        outputs = defaultdict(list)
        for output, tolerance in tolerances.items():
            outputs[tolerance].append(output)
        for tolerance, names in outputs.items():
            options = [*sorted(files.glob(f"{test}-*")), "--rtol", tolerance.rtol, "--atol", tolerance.atol]
            options += [f"--compare={name}" for name in names]
            caught |= caught_on(subject, out / f"allclose-{test}-{names[0]}.json", ids - caught, *options)
    return caught


def measure(name: str, arguments: argparse.Namespace) -> dict[str, int]:
    subject, folder = SUBJECTS[name], arguments.folder / name
    project, out = folder / "project", folder / f"seed-{arguments.seed}"
    if subject.tolerances and not project.exists():
        project_tests.write(name, project)
    out.mkdir(parents=True, exist_ok=True)

    options = ["--op", subject.op, "--seed", arguments.seed, "--cases", DEFAULT_CASES + MORE_CASES]
    options += [f"--set={setting}={value}" for setting, value in subject.settings.items()]
    options += ["--locate-time", arguments.locate_time] if arguments.locate_time else []
    mutants = mutate(subject, out / "new.json", *options)
    wrong = {name for name, mutant in mutants.items() if mutant["fate"] == "caught"}
    early = [mutants[name] for name in wrong if mutants[name]["failure"]["index"] < DEFAULT_CASES]
    if (folder / "old").exists():
        wrong |= caught_on(subject, out / "old.json", set(mutants) - wrong, folder / "old")
    if subject.tolerances:
        wrong |= caught_on(subject, out / "project.json", set(mutants) - wrong, project)
    by_allclose = caught_by_allclose(subject, project, out, set(mutants))
    wrong |= by_allclose

    for missed in sorted(wrong - {mutant["id"] for mutant in early}):
        print(f"  {name} misses {missed}: {mutants[missed]['change']}, at {mutants[missed]['line']}")
    reasons = [
        w["reason"] for mutant in early for w in mutant.get("where", []) if w["line"] == mutant["line"]
    ]
    repaired = sum(reason.startswith("if ") for reason in reasons)
    return dict(zip(COLUMNS, (len(wrong), len(early), len(by_allclose), len(reasons), repaired), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(SUBJECTS)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--locate-time", type=float, default=10, metavar="SECONDS", help="0 leaves that out")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in SUBJECTS:
            parser.error(f"unknown kernel '{name}'; expected one of {', '.join(SUBJECTS)}")

    results = {name: measure(name, arguments) for name in arguments.names or SUBJECTS}
    print(f"{'kernel':20}{'half':10}" + "".join(f"{column:>10}" for column in COLUMNS))
    for name, counts in results.items():
        print(f"{name:20}{SUBJECTS[name].half:10}" + "".join(f"{counts[column]:10}" for column in COLUMNS))


if __name__ == "__main__":
    main()
