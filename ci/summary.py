"""summary.py RESULTS STATUS: prints the last line of ci/verify, from the JSON of `attncheck run`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

Report = dict[str, Any]

EMULATORS = ("emu-cuda", "emu-hip")


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def where(reports: list[Report]) -> str:
    if all(report["backend"].partition(":")[0] in EMULATORS for report in reports):
        names = " and ".join(report["backend"] for report in reports)
        return f"the emulator{'s' if len(reports) > 1 else ''} {names} (no GPU was used)"
    return " and ".join(
        f"{report['device']} ({report['backend']})" if report["device"] else report["backend"]
        for report in reports
    )


def summary(reports: list[Report], status: int) -> str:
    operations = [operation for report in reports for operation in report["operations"]]
    counts = sum((Counter(report["counts"]) for report in reports), Counter[str]())
    known = sum("known" in case.get("failure", {}) for operation in operations for case in operation["cases"])
    outcomes = [f"{counts['pass']:,} passed", f"{counts['fail']:,} failed"]
    if known:
        outcomes[-1] += f" ({known:,} known)"
    for outcome, word in (("weak", "weak"), ("skip", "skipped")):
        if counts[outcome]:
            outcomes.append(f"{counts[outcome]:,} {word}")
    names = {operation["op"] for operation in operations}
    checked = f"{count_of(counts.total(), 'case')} of {count_of(len(names), 'operation')}"
    result = {0: "PASSED", 3: "UNDECIDED"}.get(status, "FAILED")
    return f"{result}: {checked} on {where(reports)}: {', '.join(outcomes)}"


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print(summary(results if isinstance(results, list) else [results], int(sys.argv[2])))
