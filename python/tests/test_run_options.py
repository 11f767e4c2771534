"""The options that `check` shares with `attncheck run`: a time limit, known failures and report files."""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import merges
import pytest

import attncheck

MANY_TOKENS = {"op": "merge_states", "reason": "ticket 7", "when": {"tokens": {"min": 3}}}


def check(kernel: Callable[..., Any], **options: Any) -> attncheck.Report:
    return attncheck.check("merge_states", kernel, contract=merges.CONTRACT, framework="numpy", **options)


def known_file(*entries: dict[str, Any]) -> Path:
    path = Path("known.json")
    path.write_text(json.dumps({"known_failures": entries}))
    return path


def without_times(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_times(part) for name, part in value.items() if name != "seconds"}
    return [without_times(part) for part in value] if isinstance(value, list) else value


def test_a_time_limit_takes_the_place_of_the_cases() -> None:
    def slow(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        time.sleep(0.1)
        return merges.bare(inputs, params)

    start = time.monotonic()
    report = check(slow, time=0.5)
    assert time.monotonic() - start >= 0.5 and 1 <= report.counts["pass"] <= 5 and report.passed
    assert check(slow, time=0.001).counts["pass"] == 1


@pytest.mark.parametrize("as_path", [str, Path])
def test_a_known_failure_is_counted_but_fails_nothing(as_path: Callable[[Path], Any]) -> None:
    report = check(merges.wrong, cases=12, known_failures=as_path(known_file(MANY_TOKENS)))
    assert report.passed and not report.failures, report
    assert len(report.known_failures) == report.counts["fail"] > 0
    assert all(failure.known == "ticket 7" and failure.path.exists() for failure in report.known_failures)
    assert "known   ticket 7" in str(report) and "FAIL" not in str(report)


@pytest.mark.parametrize(
    ("kernel", "change", "text"),
    [
        (merges.raises, {}, "KeyError"),
        (merges.wrong, {"when": {"tokens": 1}}, "FAIL"),
        (merges.wrong, {"backend": "cuda"}, "its backend 'cuda' is not in this run"),
    ],
)
def test_an_entry_excuses_nothing_else(kernel: Callable[..., Any], change: dict[str, Any], text: str) -> None:
    report = check(kernel, cases=6, shrink_time=0, known_failures=known_file({**MANY_TOKENS, **change}))
    assert not report.passed and not report.known_failures and text in str(report)


def test_an_entry_whose_saved_case_passes_is_pointed_out() -> None:
    saved = check(merges.wrong, cases=6).failures[0].path
    known = known_file({**MANY_TOKENS, "case": str(saved)})
    assert "still fails" in str(check(merges.wrong, cases=6, known_failures=known))
    assert "FIXED?" in str(check(merges.right, cases=6, known_failures=known))


def test_the_reports_are_the_command_lines(command: Callable[..., Any]) -> None:
    known = known_file({**MANY_TOKENS, "when": {"tokens": {"min": 3}, "states": 1}})
    options = {"cases": 8, "out": "out", "known_failures": known, "shrink_time": 600}
    kernel = merges.marked(merges.wrong.function)  # again, so that its address starts from this folder
    report = check(kernel, json="a/run.json", junit=Path("run.xml"), html=Path("run.html"), **options)
    ours = json.loads(Path("a/run.json").read_text())
    Path("contract.json").write_text(json.dumps(merges.CONTRACT))
    flags = [word for name, value in options.items() for word in ("--" + name.replace("_", "-"), value)]
    ran = command(
        "run",
        "--backend",
        ours["backend"],
        "--contract",
        "contract.json",
        "--jobs",
        1,
        "--json",
        "cli.json",
        *flags,
    )
    assert ran.returncode == 1, ran.stdout
    assert without_times(ours) == without_times(json.loads(Path("cli.json").read_text()))
    assert len(ElementTree.parse("run.xml").findall(".//failure")) == len(report.failures) > 0
    assert report.failures[0].case in Path("run.html").read_text()


def test_a_report_never_overwrites_the_known_failures() -> None:
    text = known_file(MANY_TOKENS).read_text()
    with pytest.raises(ValueError, match="json would overwrite the list of known failures"):
        check(merges.right, known_failures="known.json", json="./known.json")
    assert Path("known.json").read_text() == text


def test_a_kernel_that_changes_directory_moves_no_report() -> None:
    home = Path.cwd()
    (home / "other").mkdir()

    def wanders(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        os.chdir(home / "other")
        return merges.bare(inputs, params)

    assert check(wanders, cases=3, json="run.json").passed
    assert sorted(path.name for path in home.rglob("*")) == ["other", "run.json"]


def test_shards_may_share_a_folder() -> None:
    """The first shard to end removes the folder if it is empty, while the other still needs it."""

    def declines(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        raise attncheck.Unsupported("not today")

    def run(shard: int) -> int:
        options = {"shard": (shard % 2, 2), "out": f"out/{shard // 2}", "settings": {"tokens": 1}}
        return check(declines, cases=12, **options).counts["skip"]

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(run, range(200))) == {6}


def test_a_function_without_an_address_is_replayed_in_python() -> None:
    report = check(lambda i, p, o: merges.wrong(i, p, o), cases=6, shrink_time=0, json="run.json", out="it's")
    cases = json.loads(Path("run.json").read_text())["operations"][0]["cases"]
    line = next(case["failure"]["replay"] for case in cases if "failure" in case)
    assert line in str(report)
    assert eval(line, {"attncheck": attncheck, "kernel": merges.wrong}).failures


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"time": 1, "cases": 200}, "not both"),
        ({"time": 0}, "time"),
        ({"time": float("nan")}, "time"),
        ({"known_failures": "absent.json"}, "absent.json"),
        ({"known_failures": "file"}, "file: "),
        ({"known_failures": {"op": "merge_states"}}, "known_failures is a dict, but must be the path"),
        ({"time": "1m"}, "time is '1m', but must be a number of seconds"),
        ({"settings": ["tokens=1"]}, "must be a dict"),
        ({"json": "file/run.json"}, "cannot write"),
        ({"junit": Path()}, "cannot write"),
        ({"html": ""}, "html is empty"),
        ({"json": "run", "html": Path("./run")}, "json and html name the same file"),
    ],
)
def test_bad_options_are_refused_before_any_call(options: dict[str, Any], text: str) -> None:
    Path("file").write_text("no JSON")
    with pytest.raises(ValueError, match=text):
        check(lambda inputs, params: pytest.fail("the kernel was called"), **options)
