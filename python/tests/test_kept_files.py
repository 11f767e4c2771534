"""No command loses a reproducer, a kernel's recorded output or one of its own inputs."""

import json
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import merges
import numpy as np
import pytest

import attncheck
from attncheck._native import home

Command = Callable[..., Any]
OURS = ("--backend", "emu-cuda")
RUN = ("run", "--op", "merge_states", "--cases", 1)


def contents() -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def off_by(error: float, **options: Any) -> attncheck.Report:
    def kernel(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        return merges.bare(inputs, params)["out"] + np.float32(error)

    options = {"cases": 1, "shrink_time": 0, "out": "out", "contract": merges.CONTRACT, **options}
    return attncheck.check("merge_states", kernel, framework="numpy", **options)


@pytest.fixture
def files() -> None:
    inputs = {"outs": np.ones((1, 1, 1, 8), np.float16), "lses": np.zeros((1, 1, 1), np.float32)}
    attncheck.save("case.safetensors", "merge_states", inputs)
    attncheck.save("dump.safetensors", "merge_states", inputs, {}, inputs["outs"][0] * 2)
    attncheck.save("answers.safetensors", "merge_states", inputs, expected={"out": np.zeros((1, 1, 8))})
    shutil.copy("dump.safetensors", "dump")
    shutil.copy(merges.__file__, "mine.py")
    shutil.copy(home() / "lib" / "libattncheck-processor.so", "libmine.so")
    Path("contract.json").write_text("{}")
    Path("decorators.json").write_text(json.dumps(merges.CONTRACT))
    Path("library.json").write_text(json.dumps({"operations": {"merge_states": merges.CONTRACT}}))
    attncheck.save("strict.safetensors", "merge_states", inputs, contract={"promises": {"repeatable": True}})
    Path("old").mkdir()  # 0.1.0 did not mark its reproducers, and that of a crash has no outputs
    unmarked = Path("case.safetensors").read_bytes().replace(b"attncheck_written_by", b"a_note_of_the_user_s")
    Path("old/merge_states-1-0.safetensors").write_bytes(unmarked)
    entry = {"op": "merge_states", "reason": "r", "when": {}, "case": "case.safetensors"}
    Path("known.json").write_text(json.dumps({"known_failures": [entry]}))
    Path("symlink").symlink_to("contract.json")
    os.link("contract.json", "hardlink")
    Path("here").symlink_to(".")
    assert off_by(1).failures[0].path == Path("out/merge_states-1-0.safetensors")


REPRODUCER = "out/merge_states-1-0.safetensors"
WITH_CONTRACT = (*RUN, *OURS, "--contract", "contract.json")


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((*WITH_CONTRACT, "--json", "contract.json"), "the contract"),
        ((*WITH_CONTRACT, "--junit", "symlink"), "the contract"),
        ((*WITH_CONTRACT, "--html", "hardlink"), "the contract"),
        ((*WITH_CONTRACT, "--json", "here/contract.json"), "the contract"),
        ((*WITH_CONTRACT, "--json", "absent/../contract.json"), "the contract"),
        ((*RUN, "--json", "decorators.json"), "a contract"),
        ((*RUN, "--json", "library.json"), "a contract"),
        ((*RUN, "--known-failures", "known.json", "--html", "known.json"), "known failures"),
        ((*RUN, "--known-failures", "known.json", "--json", "case.safetensors"), "case of a known failure"),
        ((*RUN, "--backend", "./libmine.so:fast", "--json", "libmine.so"), "the backend"),
        ((*RUN, "--backend", "mine.py:right", "--json", "mine.py"), "the backend"),
        ((*RUN, "--backend", "package.mine:right", "--json", "mine.py"), "Python source"),
        (("compare", "./libmine.so", "emu-cuda", "--junit", "libmine.so"), "the backend"),
        ((*RUN, "--json", "dump"), "a kernel's recorded output"),
        ((*RUN, "--json", REPRODUCER), "a reproducer"),
        ((*RUN, "--json", "failures/merge_states-1-0.safetensors"), "a name for a case file"),
        ((*RUN, "--json", "results", "--out", "results/cases"), "needs as a folder"),
        ((*RUN, "--json", "run", "--html", "here/run"), "the same file"),
        (("eval", "dump.safetensors", "-o", "dump.safetensors", *OURS), "a kernel's recorded output"),
        (("eval", "dump.safetensors", "-o", "absent/../dump.safetensors", *OURS), "recorded output"),
        (("eval", "case.safetensors", "-o", "dump.safetensors", *OURS), "a kernel's recorded output"),
        (("eval", "case.safetensors", "-o", "dump"), "a kernel's recorded output"),
        (("eval", "case.safetensors", "-o", REPRODUCER), "a reproducer"),
        (("eval", REPRODUCER, "-o", REPRODUCER, *OURS), "a reproducer"),
        (("eval", "answers.safetensors", "-o", "answers.safetensors"), "other answers"),
        (("eval", "case.safetensors", "-o", "symlink", *OURS, "--contract", "hardlink"), "the contract"),
        (("gen", "--op", "merge_states", "--cases", 1, "-o", "out"), "a reproducer"),
        (("gen", "--op", "merge_states", "--cases", 1, "-o", "old"), "a case that it did not write"),
        (("eval", "strict.safetensors", "-o", "case.safetensors"), "a case that it did not write"),
        (("eval", "strict.safetensors", "-o", "strict.safetensors", *OURS), "the file's contract"),
    ],
)
def test_a_path_that_would_lose_a_file_is_refused(command: Command, arguments: Any, text: str) -> None:
    before = contents()
    ran = command(*arguments)
    assert ran.returncode == 2 and text in ran.stdout and ran.stdout.count("\n") == 1, ran.stdout
    assert contents() == before


@pytest.mark.usefixtures("files")
def test_python_refuses_them_too() -> None:
    before = contents()
    with pytest.raises(ValueError, match="json would overwrite the contract"):
        off_by(0, contract=Path("contract.json"), json="symlink")
    with pytest.raises(ValueError, match="html would overwrite a contract"):
        off_by(0, contract=attncheck.contract("decorators.json"), html="decorators.json")
    with pytest.raises(ValueError, match="save would overwrite a reproducer"):
        attncheck.save(REPRODUCER, **vars(attncheck.load("case.safetensors")))
    with pytest.raises(ValueError, match="save would overwrite a case that it did not write"):
        attncheck.save("old/merge_states-1-0.safetensors", **vars(attncheck.load("case.safetensors")))
    assert contents() == before


@pytest.mark.usefixtures("files")
def test_a_report_or_a_result_may_be_written_again(command: Command) -> None:
    Path("run.xml").write_text("anything")
    for arguments in 2 * [
        (*RUN, *OURS, "--known-failures", "known.json", "--json", "run.json", "--junit", "run.xml"),
        ("gen", "--op", "merge_states", "--cases", 1, "-o", "cases"),
        ("golden", "update", "cases"),
        ("eval", "case.safetensors", "-o", "result", *OURS),
        ("eval", "dump.safetensors", "-o", "result"),
        ("eval", "dump.safetensors", "-o", "dump.safetensors"),
    ]:
        ran = command(*arguments)
        assert ran.returncode == 0, ran.stdout
    dump = attncheck.load("dump.safetensors", framework="numpy")
    assert (dump.actual["out"] == 2).all() and (dump.expected["out"] == 1).all()
    attncheck.save("dump.safetensors", **vars(dump))


@pytest.mark.usefixtures("files")
def test_eval_adds_a_kernels_output_in_place(command: Command) -> None:
    ran = command("eval", "strict.safetensors", "-o", "strict.safetensors", *OURS, "--saved-contract")
    assert ran.returncode == 0, ran.stdout
    assert (attncheck.load("strict.safetensors", framework="numpy").actual["out"] == 1).all()
    with pytest.raises(ValueError, match="save would overwrite a kernel's recorded output"):
        attncheck.save("strict.safetensors", **vars(attncheck.load("case.safetensors")))


def test_a_report_that_cannot_be_written_does_not_stop_the_others() -> None:
    def takes_the_name(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        Path("run.json").mkdir(exist_ok=True)
        return merges.bare(inputs, params)["out"]

    options = {"contract": merges.CONTRACT, "framework": "numpy", "json": "run.json", "junit": "run.xml"}
    with pytest.raises(ValueError, match=r"run\.json"):
        attncheck.check("merge_states", takes_the_name, cases=1, **options)
    assert "<testsuite" in Path("run.xml").read_text()


def test_a_second_run_keeps_the_first_ones_reproducer() -> None:
    names = [off_by(error).failures[0].path.name for error in (1, 2, 1, 3, 2)]
    assert names == [f"merge_states-1-0{number}.safetensors" for number in ("", ".2", "", ".3", ".2")]
    assert sorted(os.listdir("out")) == sorted(set(names))


def test_runs_at_the_same_time_keep_each_others() -> None:
    with ThreadPoolExecutor(8) as pool:
        reports = list(pool.map(off_by, range(1, 25)))
    for error, report in enumerate(reports, 1):
        case = attncheck.load(report.failures[0].path, framework="numpy")
        assert np.allclose(case.actual["out"] - case.expected["out"], error)
    assert len(os.listdir("out")) == len(reports)


def test_the_case_of_a_crash_outlives_a_process_with_the_same_id() -> None:
    Path("out").mkdir()
    Path(f"out/running-{os.getpid()}-merge_states-1-0.safetensors").write_text("an earlier crash")
    before = contents()
    assert off_by(0).passed and contents() == before


def test_a_kernel_that_changes_directory_moves_no_reproducer() -> None:
    start = Path.cwd()
    (start / "other").mkdir()

    @merges.marked
    def wanders(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        os.chdir(start / "other")
        return merges.bare(inputs, params)["out"] + 1

    (failure,) = attncheck.check("merge_states", wanders, cases=1, shrink_time=0).failures
    assert (start / failure.path).exists()
