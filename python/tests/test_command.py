import importlib
import json
import shlex
from pathlib import Path

import merges
import pytest

import attncheck

FILE = merges.__file__


def test_a_python_function_is_a_backend(command):
    ran = command("run", "--backend", f"{FILE}:right", "--cases", 10, "--jobs", 1)
    assert ran.returncode == 0 and "merge_states: 10 passed" in ran.stdout, ran.stdout


@pytest.mark.parametrize(("name", "kind"), [("wrong", "wrong"), ("raises", "error"), ("dies", "crash")])
def test_the_run_outlives_a_failure_which_replays(command, name, kind):
    options = ["--cases", 5, "--jobs", 1, "--shrink-time", 0, "--json", "run.json"]
    assert command("run", "--backend", f"{FILE}:{name}", *options).returncode == 1
    cases = json.loads(Path("run.json").read_text())["operations"][0]["cases"]
    failure = next(case["failure"] for case in cases if "failure" in case)
    assert len(cases) == 5 and failure["kind"] == kind
    assert command(*shlex.split(failure["replay"])[1:]).returncode == 1


@pytest.mark.parametrize(("name", "overruns"), [("segfaults", True), ("out_of_bounds_in_words", False)])
def test_a_signal_names_an_invalid_access_and_a_message_does_not(command, name, overruns):
    ran = command(
        "run", "--backend", f"{FILE}:{name}", "--cases", 1, "--shrink-time", 1, "--json", "run.json"
    )
    (case,) = json.loads(Path("run.json").read_text())["operations"][0]["cases"]
    assert (case["failure"]["diagnosis"]["cause"] == "overrun") == overruns, ran.stdout


def test_the_replay_line_of_check_works_in_a_shell(command, monkeypatch):
    Path("mine.py").write_text("import merges\ndef off(i, p):\n    return merges.bare(i, p)['out'] + 1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    off = importlib.import_module("mine").off
    report = attncheck.check("merge_states", off, contract=merges.CONTRACT, framework="numpy", cases=1)
    line = next(line for line in str(report).splitlines() if "replay" in line)
    ran = command(*shlex.split(line)[2:])
    assert ran.returncode == 1 and report.failures[0].diagnosis.splitlines()[0] in ran.stdout, ran.stdout


@pytest.mark.parametrize(
    ("backend", "text"),
    [
        ("absent.py:f", "there is no file absent.py"),
        (FILE, "name the function"),
        (f"{FILE}:nothing", "has no 'nothing'"),
        (f"{FILE}:right,speed=3", "unknown option 'speed'"),
        (f"{FILE}:bare,framework=numpy", "give --op"),
        ("broken.py:f", "ZeroDivisionError: division by zero (broken.py, line 1)"),
    ],
)
def test_a_bad_backend_gets_one_line_and_status_2(command, backend, text):
    Path("broken.py").write_text("1 / 0\n")
    ran = command("run", "--backend", backend)
    assert ran.returncode == 2 and text in ran.stdout and ran.stdout.count("\n") == 1, ran.stdout


def test_compare_finds_one_changed_bit(command):
    ran = command("compare", f"{FILE}:right", f"{FILE}:one_bit_off", "--cases", 8, "--json", "run.json")
    assert ran.returncode == 0 and "out[0,0,0] was" in ran.stdout, ran.stdout
    compared = [
        case["comparison"] for case in json.loads(Path("run.json").read_text())["operations"][0]["cases"]
    ]
    assert {(change["output"], change["changed"]) for c in compared for change in c["changes"]} == {
        ("out", 1)
    }
    assert all(c[side]["seconds"] > 0 for c in compared for side in ("old", "new"))


@pytest.mark.parametrize(
    ("old", "new", "status", "text"),
    [
        ("right", "right", 0, "the same in every case"),
        ("right", "wrong", 1, "broken"),
        ("wrong", "right", 0, "fixed"),
    ],
)
def test_compare_holds_the_new_backend_to_account(command, old, new, status, text):
    ran = command("compare", f"{FILE}:{old}", f"{FILE}:{new}", "--cases", 5)
    assert ran.returncode == status and text in ran.stdout, ran.stdout


def test_compare_needs_cases_in_common(command):
    ran = command(
        "compare", f"{FILE}:right", "emu-cuda", "--op", "merge_states", "--set", "dtype=f16", "--cases", 2
    )
    assert ran.returncode == 2 and "nothing was compared" in ran.stdout, ran.stdout
