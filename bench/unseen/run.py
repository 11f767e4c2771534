#!/usr/bin/env python3
"""Measures attncheck on models of public bugs that it was not tuned on."""

import argparse
import sys

from unseen_bugs import table
from unseen_bugs.catalogue import BUGS
from unseen_bugs.measure import Options, measure
from unseen_bugs.verify import verify


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the bugs to run; all by default")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="N")
    parser.add_argument("--cases", type=int, default=200, metavar="N", help="for each bug and seed")
    parser.add_argument("--shrink-time", type=float, default=10, metavar="S", help="as for attncheck run")
    parser.add_argument("--whole-run", action="store_true", help="diagnose from a seed's first five failures")
    parser.add_argument("--right", action="store_true", help="run the right twins, none of which may fail")
    parser.add_argument("--verify", action="store_true", help="compare each model with its twin in NumPy")
    arguments = parser.parse_args()
    known = [bug.name for bug in BUGS]
    for name in arguments.names:
        if name not in known:
            parser.error(f"there is no bug {name}; the bugs are {', '.join(known)}")
    if arguments.cases < 1:
        parser.error(f"--cases is {arguments.cases}, but must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    bugs = [bug for bug in BUGS if not arguments.names or bug.name in arguments.names]
    if arguments.verify:
        verified = [verify(bug) for bug in bugs]
        return 0 if all(verified) else 1

    options = Options(
        arguments.seeds, arguments.cases, arguments.shrink_time, not arguments.right, arguments.whole_run
    )
    table.print_header(options)
    results = []
    for bug in bugs:
        results.append(measure(bug, options))
        table.print_row(results[-1])
    table.print_totals(results, options)
    return 1 if arguments.right and any(result.diagnosed for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
