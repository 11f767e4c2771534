"""Takes each barrier and wait out of the PTX of our kernels in turn, and checks that the interpreter notices.

One that is not missed must be one that was not needed: every launch without it must give the same bytes.
"""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict

# Some barriers stand next to another, so that each guards a function against any caller.
LEAST_SHARE_CAUGHT = {"attention": 0.75, "mla_decode": 0.7, "topk": 0.65}
CASES = 30


def fates_of_mutants(program: str, backend: str, operation: str) -> dict[str, set[str]]:
    with tempfile.NamedTemporaryFile("r") as log:
        options = ["--op", operation, "--size", "quick", "--cases", str(CASES), "--seed", "1", "--jobs", "1"]
        subprocess.run(
            [program, "run", "--backend", backend, *options],
            env={**os.environ, "ATTNCHECK_LAUNCH_LOG": log.name},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        fates = defaultdict(set)
        for line in log:
            fate, mutant = line.rstrip().split("\t", 1)
            fates[mutant].add(fate)
    return fates


def check(program: str, backend: str, operation: str) -> bool:
    fates = fates_of_mutants(program, backend, operation)
    caught = sum("caught" in seen for seen in fates.values())
    print(f"{operation}: {caught} of {len(fates)} removals are caught")
    for mutant, seen in fates.items():
        if "caught" not in seen or "different" in seen:
            print(f"  {', '.join(sorted(seen))}: {mutant.split(maxsplit=1)[1]}")
    is_sound = all(seen <= {"caught", "same"} for seen in fates.values())
    return is_sound and caught >= LEAST_SHARE_CAUGHT[operation] * len(fates) > 0


if __name__ == "__main__":
    results = [check(sys.argv[1], sys.argv[2], name) for name in LEAST_SHARE_CAUGHT]
    sys.exit(0 if all(results) else 1)
