"""A run that a signal ends writes what it has, marked as incomplete, and leaves no worker."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import merges
import pytest

import attncheck

# Each hangs where Python runs no handler. Before that, it leaves its process's id in a file.
KERNELS = """
import ctypes, os, pathlib
import merges

def hang():
    pathlib.Path("pid").write_text(str(os.getpid()))
    os.rename("pid", "hanging")
    while True:
        ctypes.PyDLL(None).sleep(1000)

calls = iter(range(10**6))

@merges.marked
def hangs_in_case_2(inputs, params):
    return hang() if next(calls) == 2 else merges.bare(inputs, params)

@merges.marked
def hangs_in_shrinking(inputs, params):
    return hang() if next(calls) == 1 else merges.bare(inputs, params)["out"] + 1
"""
REPORTS = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
COMMAND = ["-m", "attncheck"]
OPTIONS = ["--set", "calls=once", "--jobs", "1", *REPORTS]


@contextlib.contextmanager
def hanging(*arguments: str, source: str = KERNELS) -> Iterator["subprocess.Popen[str]"]:
    """Starts Python in a process group of its own, and waits until a kernel hangs."""
    Path("mine.py").write_text(source)
    path = os.pathsep.join(filter(None, [str(Path(merges.__file__).parent), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        ["env", "--default-signal", sys.executable, *arguments],  # a background job ignores SIGINT
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            while not Path("hanging").exists():
                assert process.poll() is None, process.communicate()[0]
                time.sleep(0.01)
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def ended(process: "subprocess.Popen[str]", number: signal.Signals) -> Any:
    """Checks how the process ends, and returns its JSON report."""
    assert process.wait(120) == -number
    assert not Path("/proc", Path("hanging").read_text()).exists()
    error = ElementTree.parse("r.xml").find(".//error[@type='incomplete']")
    assert error is not None and number.name in error.attrib["message"]
    assert "<title>attncheck: incomplete" in Path("r.html").read_text()
    assert not list(Path().rglob("*.partial"))
    return json.loads(Path("r.json").read_text())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_is_no_crash_of_the_kernel(number: signal.Signals, send: Any) -> None:
    with hanging(*COMMAND, "run", "--backend", "mine.py:hangs_in_case_2", *OPTIONS) as process:
        send(process.pid, number)
        run = ended(process, number)
        assert "2 passed, 0 failed" in process.communicate()[0]
    assert run["incomplete"] == f"the run was ended by {number.name}" and run["result"] == "undecided"
    assert run["counts"] == {"pass": 2, "fail": 0, "weak": 0, "skip": 0}


def test_a_failure_that_is_being_shrunk_is_saved_and_a_later_backend_is_listed() -> None:
    backends = ["--backend", "mine.py:hangs_in_shrinking", "--backend", "emu-cuda", "--op", "merge_states"]
    with hanging(*COMMAND, "run", *backends, *OPTIONS) as process:
        process.terminate()
        first, second = ended(process, signal.SIGTERM)
        assert "FAIL  merge_states" in process.communicate()[0]
    assert first["result"] == "fail" and second["incomplete"] and not second["operations"]
    path = first["operations"][0]["cases"][0]["failure"]["path"]
    assert attncheck.load(path).actual and attncheck.replay(path, merges.right).passed


def test_compare_ends_while_the_old_backend_hangs() -> None:
    backends = ["mine.py:hangs_in_case_2", f"{merges.__file__}:right"]
    with hanging(*COMMAND, "compare", *backends, *OPTIONS) as process:
        process.terminate()
        run = ended(process, signal.SIGTERM)
    assert ["comparison" in case for case in run["operations"][0]["cases"]] == [True, False]


def test_a_backend_that_never_opens_leaves_no_stale_report() -> None:
    Path("r.json").write_text("from an earlier run")
    with hanging(*COMMAND, "run", "--backend", "mine.py:f", *OPTIONS, source=KERNELS + "hang()") as process:
        process.terminate()
        assert ended(process, signal.SIGTERM)["result"] == "undecided"


def test_check_writes_its_reports_while_the_kernel_hangs_in_native_code() -> None:
    script = """import attncheck, mine
attncheck.check("merge_states", mine.hangs_in_case_2, settings={"calls": "once"}, out="out",
                json="r.json", junit="r.xml", html="r.html")"""
    with hanging("-c", script) as process:
        process.terminate()
        assert ended(process, signal.SIGTERM)["counts"]["pass"] == 2
    assert [path.name for path in Path("out").iterdir()] == [
        f"running-{process.pid}-merge_states-1-2.safetensors"
    ]


def test_check_leaves_the_callers_handler_alone() -> None:
    @merges.marked
    def signalled(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        signal.raise_signal(signal.SIGTERM)

    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit):
            attncheck.check("merge_states", signalled, json="r.json")
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert json.loads(Path("r.json").read_text())["incomplete"]


def test_an_error_in_mid_run_leaves_a_report_of_the_failure_that_could_not_be_saved() -> None:
    @merges.marked
    def blocks_the_folder(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        shutil.rmtree("out")
        Path("out").touch()
        return merges.bare(inputs, params)["out"] + 1

    with pytest.raises(ValueError, match="cannot write"):
        attncheck.check("merge_states", blocks_the_folder, out="out", shrink_time=0, json="r.json")
    run = json.loads(Path("r.json").read_text())
    assert "cannot write" in run["incomplete"] and run["result"] == "fail"
    assert run["operations"][0]["cases"][0]["failure"]["path"] == ""


def test_a_child_that_the_kernel_forks_still_dies_of_the_signal() -> None:
    script = """import attncheck, merges, os, signal
@merges.marked
def forks(inputs, params):
    if os.fork() == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM
    return merges.bare(inputs, params)
assert attncheck.check("merge_states", forks, cases=1).passed
import mine
mine.hang()"""
    with hanging("-c", script) as process:
        process.terminate()  # after the check, the signal has its usual effect again
        assert process.wait(120) == -signal.SIGTERM
