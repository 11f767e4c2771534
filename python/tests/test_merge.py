import json
import os
import re
import subprocess
import sys
from pathlib import Path

import merges
import pytest

import attncheck

SHARDS = ("0.json", "1.json", "2.json")


def run_shards(kernel=merges.right, **options):
    options = {"cases": 30, "shrink_time": 0, **options}
    for index, name in enumerate(SHARDS):
        attncheck.check("merge_states", kernel, shard=(index, 3), json=name, **options)
    attncheck.check(
        "merge_states", kernel, json="whole.json", junit="whole.xml", html="whole.html", **options
    )


def without_times(name):
    """Also without the last digits of a share, whose sums depend on where a tensor lies in memory."""
    text = re.sub(r'"seconds": [\d.e-]+|time="[\d.]+"|in [\d.]+ s', "", Path(name).read_text())
    return re.sub(r"\d\.\d{10,}(e-\d+)?", lambda number: f"{float(number[0]):.6g}", text)


def merged(command, *files):
    return command(
        "merge", *(files or SHARDS), "--json", "all.json", "--junit", "all.xml", "--html", "all.html"
    )


def assert_same_reports():
    for kind in ("json", "xml", "html"):
        assert without_times(f"all.{kind}") == without_times(f"whole.{kind}")


@pytest.mark.parametrize(("kernel", "status"), [(merges.right, 0), (merges.wrong, 1)])
def test_the_shards_give_the_whole_run(command, kernel, status):
    run_shards(kernel)
    done = merged(command, *reversed(SHARDS))
    assert done.returncode == status, done.stdout
    assert ("FAIL  merge_states" in done.stdout) == bool(status)
    assert_same_reports()


def test_known_failures_are_counted_over_the_whole_run(command):
    entry = {"op": "merge_states", "when": {"tokens": {"min": 3}}, "reason": "planted"}
    Path("known.json").write_text(json.dumps({"known_failures": [entry]}))
    run_shards(merges.wrong, known_failures="known.json")
    assert merged(command).returncode == 0
    assert_same_reports()


def test_the_whole_run_decides_although_a_shard_is_empty(command):
    run_shards(cases=2)
    assert json.loads(Path("2.json").read_text())["result"] == "undecided"
    assert merged(command).returncode == 0


def test_a_baseline_is_gated_on_all_of_its_cases(command):
    assert attncheck.check("merge_states", merges.right, cases=20, baseline="base.json", update_baseline=True)
    run_shards(merges.one_bit_off, baseline="base.json", gate="error")
    assert merged(command).returncode == 0
    assert_same_reports()
    run_shards(merges.one_bit_off, baseline="base.json")
    done = merged(command)
    assert done.returncode == 1
    assert json.loads(Path("whole.json").read_text())["operations"][0]["baseline"]["failed"] in done.stdout


@pytest.mark.parametrize(
    "start", [("run", "--backend", "emu-cuda", "--backend", "emu-hip"), ("compare", "emu-hip", "emu-cuda")]
)
def test_several_backends_and_comparisons(command, start):
    run = (*start, "--op", "merge_states", "--op", "hadamard", "--cases", 10)
    for index in range(2):
        command(*run, "--shard", f"{index}/2", "--json", SHARDS[index])
    command(*run, "--json", "whole.json", "--junit", "whole.xml", "--html", "whole.html")
    assert merged(command, *SHARDS[:2]).returncode == 0
    assert_same_reports()


def edit(change):
    report = json.loads(Path("1.json").read_text())
    change(report)
    Path("1.json").write_text(json.dumps(report))


def rerun(**options):
    attncheck.check(
        "merge_states", merges.right, **{"cases": 30, "shard": (1, 3), "json": "1.json", **options}
    )


def oversize():
    with Path("1.json").open("ab") as file:
        file.truncate(600 << 20)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("1.json").unlink(), r"cannot read 1\.json"),
        (lambda: rerun(shard=(0, 3)), r"shard 0/3 is repeated, in 0\.json and 1\.json; shard 1/3 is missing"),
        (lambda: rerun(seed=2), r"1\.json is of another run: its seed is 2, and that of 0\.json is 1"),
        (lambda: rerun(cases=33), r"1\.json is of another run: its length is 33 cases"),
        (lambda: rerun(shard=(1, 4)), r"1\.json is of another run: its number of shards is 4"),
        (lambda: rerun(settings={"states": 2}), r"1\.json is of another run: its --set is states=2"),
        (
            lambda: rerun(contract={**merges.CONTRACT, "promises": {"repeatable": True}}),
            r"1\.json .* contract",
        ),
        (
            lambda: edit(lambda r: r.update(incomplete="SIGTERM")),
            r"1\.json, shard 1/3, is incomplete: SIGTERM",
        ),
        (lambda: edit(lambda r: r["operations"][0]["cases"].pop()), r"1\.json: .*it counts \d+ under"),
        (lambda: edit(lambda r: r["operations"][0]["cases"][2].update(index=8)), "lacks case 7"),
        (lambda: edit(lambda r: r.update(version="0.1.0")), r"1\.json: attncheck 0\.1\.0 wrote it"),
        (lambda: edit(lambda r: r.update(operations=7)), r"1\.json: operations must be a list"),
        (lambda: Path("1.json").write_text(Path("1.json").read_text()[:900]), r"1\.json: .*not valid JSON"),
        (lambda: Path("1.json").write_text("[]"), r"1\.json: it is not a report"),
        (oversize, r"1\.json is past the limit"),
    ],
)
def test_a_bad_shard_is_named(command, spoil, message):
    run_shards()
    spoil()
    done = merged(command)
    assert done.returncode == 2
    assert re.search(message, done.stdout), done.stdout
    assert not Path("all.json").exists()


def test_missing_shards_are_named(command):
    run_shards()
    done = merged(command, "1.json")
    assert (done.returncode, done.stdout) == (2, "attncheck: shards 0/3, 2/3 are missing\n")


def test_a_shard_is_not_overwritten(command):
    run_shards()
    done = command("merge", *SHARDS, "--json", "./1.json")
    assert (done.returncode, "would overwrite a shard's report" in done.stdout) == (2, True)


def test_shards_of_other_shapes_are_foreign(command):
    for index, keys in enumerate((9, 10)):
        Path("shapes.csv").write_text(f"q_len,kv_len\n1,{keys}\n")
        run = ("run", "--backend", "emu-cuda", "--op", "attention", "--cases", 2, "--shapes", "shapes.csv")
        command(*run, "--shard", f"{index}/2", "--json", SHARDS[index])
    assert "1.json is of another run: its checksum of the shapes" in merged(command, *SHARDS[:2]).stdout


SBATCH = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do
  [[ $1 != --array=0-* ]] || last=${1#--array=0-}
  shift
done
cat "$1" >job
shift
for id in $(seq 0 "$last"); do [[ $id == "$LOST" ]] || SLURM_ARRAY_TASK_ID=$id bash job "$@"; done
"""


@pytest.mark.parametrize(("lost", "status", "words"), [("", 0, "9 passed"), ("1", 2, "shard 1/3 is missing")])
def test_the_slurm_example(lost, status, words):
    programs = {"sbatch": SBATCH, "attncheck": f'#!/bin/sh\nexec {sys.executable} -m attncheck "$@"\n'}
    for name, text in programs.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    script = Path(__file__).parents[2] / "examples" / "ci" / "slurm.sh"
    done = subprocess.run(
        [script, "3", "--backend", "emu-cuda", "--op", "hadamard", "--cases", "9"],
        env={**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}", "LOST": lost},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done
