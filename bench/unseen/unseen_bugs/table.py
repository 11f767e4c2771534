"""Prints the results."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from .measure import Options, Result, Run

NAME_WIDTH = 32
SEED_WIDTH = 20


def rating(result: Result) -> str:
    """How the named cause compares with those in the catalogue."""
    if result.diagnosed is None:
        return "no failure"
    cause = result.diagnosed.cause
    if not cause:
        return "none"
    if cause in result.bug.right_causes:
        return "right"
    return "another (a symptom)" if cause in result.bug.symptoms else "another"


def seed_cell(run: Run) -> str:
    first = f", first {run.failing[0]}" if run.failing else ""
    return f"{len(run.failing)}{first}".ljust(SEED_WIDTH)


def print_header(options: Options) -> None:
    print(f"Failing cases of {options.cases}, for the {'faulty models' if options.faulty else 'right twins'}")
    seeds = "".join(f"seed {seed}".ljust(SEED_WIDTH) for seed in options.seeds)
    print(f"{'bug'.ljust(NAME_WIDTH)}{seeds}cause")


def print_row(result: Result) -> None:
    failure = result.diagnosed
    cause = f"{failure.cause}: " if failure and failure.cause else ""
    cells = "".join(seed_cell(run) for run in result.runs)
    print(f"{result.bug.name.ljust(NAME_WIDTH)}{cells}{cause}{rating(result)}", flush=True)
    notes = []
    if unjudged := sum(run.counts["weak"] + run.counts["skip"] for run in result.runs):
        notes.append(f"weak or skipped: {unjudged}")
    if refusals := sum(run.refusals for run in result.runs):
        notes.append(f"THE MODEL RAISED AN EXCEPTION in {refusals} of these failures")
    if failure:
        notes += [f"case: {failure.case}", failure.diagnosis, f"a right one says: {result.bug.explanation}"]
    for note in notes:
        print(textwrap.indent(note, "    "), flush=True)


def print_totals(results: Sequence[Result], options: Options) -> None:
    print(f"\nOf {len(results)} models:")
    for column, seed in enumerate(options.seeds):
        print(f"  fail on seed {seed}: {sum(bool(result.runs[column].failing) for result in results)}")
    print(f"  fail on every seed: {sum(all(run.failing for run in result.runs) for result in results)}")
    ratings = Counter(rating(result) for result in results)
    for name in ("right", "another (a symptom)", "another", "none"):
        print(f"  cause is {name}: {ratings[name]}")
