"""What could not tell right from wrong is no success: in each command, in Python and in pytest."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import merges
import numpy as np
import pytest

import attncheck

Command = Callable[..., Any]

KERNELS = """
import attncheck, merges, numpy as np

@attncheck.kernel("index_logits", framework="numpy")
def logits(inputs, params):
    return attncheck.reference("index_logits", inputs)["logits"].astype(np.float32)

@merges.marked
def declines(inputs, params):
    raise attncheck.Unsupported("not today")
"""


def logits_case(second_weight: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two rows with keys of their own. Their two heads are alike, so row 1's weights can cancel."""
    inputs = {
        "q": np.ones((2, 2, 16), np.float16),
        "k": np.ones((4, 16), np.float16),
        "weights": np.array([[1, 1], [1, second_weight]], np.float32),
        "ks": [0, 2],
        "ke": [2, 4],
    }
    return inputs, {"logits": attncheck.reference("index_logits", inputs)["logits"].astype(np.float32)}


NEARLY_MINUS_ONE = -1 + 2**-24
NO_ROWS = np.zeros((0, 8), np.float16)


@pytest.fixture
def files() -> None:
    Path("mine.py").write_text(KERNELS)
    for name, weight in (("right", 1), ("weak", NEARLY_MINUS_ONE)):
        inputs, outputs = logits_case(weight)
        attncheck.save(f"{name}.safetensors", "index_logits", inputs, {}, outputs)
    attncheck.save("wrong.safetensors", "index_logits", inputs, {}, outputs["logits"] * 2)
    one_state = {"outs": np.ones((1, 1, 1, 8), np.float32), "lses": np.zeros((1, 1, 1), np.float32)}
    attncheck.save("merge.safetensors", "merge_states", one_state)
    attncheck.save("empty.safetensors", "hadamard", {"x": NO_ROWS}, {}, NO_ROWS)


def test_assert_correct_raises_undecided_although_the_other_row_is_decided() -> None:
    inputs, outputs = logits_case(NEARLY_MINUS_ONE)
    with pytest.raises(attncheck.Undecided, match=r"zeros would pass for \w+ 1 of logits.*would decide it"):
        attncheck.assert_correct("index_logits", inputs, {}, outputs)
    with pytest.raises(AssertionError) as wrong:
        attncheck.assert_correct("index_logits", inputs, {}, outputs["logits"] * 2)
    assert issubclass(attncheck.Undecided, AssertionError) and wrong.type is AssertionError


def test_no_rows_and_an_answer_of_zeros_are_decided() -> None:
    attncheck.assert_correct("hadamard", {"x": NO_ROWS}, None, NO_ROWS)
    inputs, outputs = logits_case(-1)
    assert not outputs["logits"][1, 2:].any()
    attncheck.assert_correct("index_logits", inputs, {}, outputs)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("names", "status"),
    [("right", 0), ("empty", 0), ("weak", 3), ("right right weak", 3), ("weak wrong", 1), ("weak absent", 2)],
)
def test_judge(command: Command, names: str, status: int) -> None:
    ran = command("judge", *(f"{name}.safetensors" for name in names.split()))
    assert ran.returncode == status and ("would decide it" in ran.stdout) == ("weak" in names), ran.stdout


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("names", "kernel", "status"),
    [
        ("weak", "logits", 3),
        ("right merge merge", "logits", 3),
        ("right merge", "logits", 3),
        ("right right", "logits", 0),
        ("merge", "declines", 3),
    ],
)
def test_replay(command: Command, names: str, kernel: str, status: int) -> None:
    paths = [f"{name}.safetensors" for name in names.split()]
    ran = command("replay", *paths, "--backend", f"mine.py:{kernel}")
    assert ran.returncode == status, ran.stdout


@pytest.mark.usefixtures("files")
def test_eval_writes_a_weak_case_and_golden_check_holds_it_undecided(command: Command) -> None:
    backend = ("--backend", "mine.py:logits")
    assert command("eval", "weak.safetensors", "-o", "kept/weak.safetensors", *backend).returncode == 3
    assert command("golden", "update", "kept").returncode == 0
    assert command("golden", "check", "kept").returncode == 0
    assert command("golden", "check", "kept", *backend).returncode == 3


@pytest.mark.usefixtures("files")
def test_golden_check_does_not_count_what_the_backend_never_promised(command: Command) -> None:
    ran = command("golden", "check", "--backend", "mine.py:logits")
    assert ran.returncode == 0 and "does not have attention" in ran.stdout, ran.stdout


def declining(declines: Callable[[int], bool], kernel: Callable[..., Any] = merges.right) -> Any:
    """Declines the cases whose number, counted from 0, `declines` picks."""
    calls = iter(range(10**6))

    def run(inputs: dict[str, Any], params: dict[str, Any], outputs: dict[str, Any]) -> None:
        if declines(next(calls)):
            raise attncheck.Unsupported("not today")
        kernel(inputs, params, outputs)

    return run


def check(kernel: Callable[..., Any], **options: Any) -> attncheck.Report:
    options = {"settings": {"calls": "once"}, "shrink_time": 0, **options}
    return attncheck.check("merge_states", kernel, contract=merges.CONTRACT, framework="numpy", **options)


@pytest.mark.parametrize(("taken", "result"), [(4, "undecided"), (5, "pass")])
def test_most_is_more_than_half_in_every_report(taken: int, result: str) -> None:
    report = check(declining(lambda n: n >= taken), cases=10, json="r.json", junit="r.xml", html="r.html")
    run = json.loads(Path("r.json").read_text())
    assert run["result"] == result and not report.failures
    marks = [
        not report.passed,
        "only 4 of 10 cases" in report.undecided,
        "UNDECIDED" in str(report),
        "undecided" in run["operations"][0],
        ElementTree.parse("r.xml").find(".//testsuite[@errors='1']//error[@type='undecided']") is not None,
        "<title>attncheck: undecided" in Path("r.html").read_text(),
    ]
    assert set(marks) == {result == "undecided"}


def test_a_failure_outranks_it_unless_it_is_known() -> None:
    options = {"cases": 6, "settings": {"calls": "once", "tokens": 3}, "json": "r.json"}
    report = check(declining(lambda n: n > 0, merges.wrong), **options)
    assert report.failures and not report.undecided
    assert json.loads(Path("r.json").read_text())["result"] == "fail"
    Path("known.json").write_text('{"known_failures": [{"op": "merge_states", "reason": "r", "when": {}}]}')
    assert check(declining(lambda n: n > 0, merges.wrong), known_failures="known.json", **options).undecided
    assert check(merges.wrong, known_failures="known.json", **options).passed


def test_an_empty_case_covers_nothing_and_decides_no_run() -> None:
    options: dict[str, Any] = {"settings": {"tokens": 0, "dtype": "f16"}, "framework": "numpy"}
    report = attncheck.check("hadamard", lambda inputs, params: inputs["x"], cases=3, **options)
    assert report.counts["pass"] == 3 and not any(report.coverage.values())
    assert report.undecided == "no case had anything to compute"


def test_a_timed_run_does_not_end_on_its_first_skip() -> None:
    assert check(declining(lambda n: n < 3), time=0.001).counts == {
        "pass": 3,
        "fail": 0,
        "weak": 0,
        "skip": 3,
    }
    report = check(declining(lambda n: True), time=0.001)
    assert report.undecided and report.counts["skip"] >= 20


@pytest.mark.usefixtures("files")
def test_one_undecided_backend_is_not_hidden_by_another(command: Command) -> None:
    right, options = f"{merges.__file__}:right", ("--cases", 3, "--jobs", 1)
    ran = command("run", "--backend", "mine.py:declines", "--backend", right, *options)
    assert ran.returncode == 3 and "undecided: merge_states on mine.py:declines" in ran.stdout, ran.stdout
    assert command("compare", right, "mine.py:declines", *options).returncode == 3


def test_in_pytest_a_test_ends_alike_however_it_is_split(pytester: pytest.Pytester) -> None:
    shutil.copy(merges.__file__, pytester.path)
    pytester.makepyfile(
        test_mine="""
        import attncheck, merges, pytest

        @pytest.mark.parametrize("most", [False, True])
        def test_merge(check_kernel, most):
            @merges.marked
            def declines(inputs, params):
                if (inputs["outs"].shape[1] == 1) != most:
                    raise attncheck.Unsupported("not today")
                return merges.bare(inputs, params)

            check_kernel("merge_states", declines, cases=6, settings={"calls": "once"})
        """
    )
    pytester.runpytest_subprocess("--attncheck-shards=1").assert_outcomes(passed=1, failed=1)
    result = pytester.runpytest_subprocess("--attncheck-shards=7")
    outcomes = result.parseoutcomes()
    assert outcomes["skipped"] == 2 and outcomes["failed"] > 3
    result.stdout.no_fnmatch_line("FAILED*False*")
    result.stdout.fnmatch_lines(["*Undecided: only * of 6 cases*"])
