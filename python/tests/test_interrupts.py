"""What a kernel or a signal handler raises must cross the library, at any stage of a check."""

import json
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import merges
import pytest

import attncheck

# ctypes reports in this way an exception that it drops.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

STAGES = ["checking", "shrinking", "diagnosis"]


class Counted:
    """A wrong kernel, which tells `on_call` how many calls came before."""

    def __init__(self, on_call: Callable[[int], None] = lambda before: None) -> None:
        self.calls = 0
        self.on_call = on_call

    def __call__(self, inputs: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
        self.calls += 1
        self.on_call(self.calls - 1)
        return {"out": merges.bare(inputs, params)["out"] + 1}


def check(kernel: Counted, **options: Any) -> attncheck.Report:
    options = {"cases": 1, "shrink_time": 600, "settings": {"calls": "once"}, **options}
    return attncheck.check("merge_states", kernel, contract=merges.CONTRACT, framework="numpy", **options)


def calls_of(stage: str) -> range:
    """Some of the calls that a stage makes, counted from 0."""
    whole = Counted()
    (failure,) = check(whole, out="earlier").failures
    assert "likely" in failure.diagnosis or "unsure" in failure.diagnosis
    return {
        "checking": range(1),
        "shrinking": range(1, 4),
        "diagnosis": range(whole.calls - 5, whole.calls - 1),
    }[stage]


def raising(error: BaseException, at: int) -> Counted:
    def on_call(before: int) -> None:
        if before == at:
            raise error

    return Counted(on_call)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, GeneratorExit, pytest.skip.Exception])
def test_what_is_no_ordinary_exception_comes_back_as_it_is(stage: str, kind: type[BaseException]) -> None:
    error, at = kind("planted"), calls_of(stage)[0]
    kernel = raising(error, at)
    with pytest.raises(kind) as caught:
        check(kernel, json="run.json")
    assert caught.value is error and error.__context__ is None
    assert traceback.extract_tb(error.__traceback__)[-1].name == "on_call"
    assert kernel.calls == at + 1
    run = json.loads(Path("run.json").read_text())
    saved = [Path(case["failure"]["path"]) for case in run["operations"][0]["cases"]]
    assert run["incomplete"] and len(saved) == (stage != "checking")
    assert list(Path("failures").rglob("*.safetensors")) == saved


@pytest.mark.parametrize("at", [0, 1])
def test_an_interrupt_ends_a_replay_and_its_diagnosis(at: int) -> None:
    (failure,) = check(Counted(), shrink_time=0).failures
    kernel = raising(KeyboardInterrupt(), at)
    with pytest.raises(KeyboardInterrupt):
        attncheck.replay(failure.path, kernel, framework="numpy")
    assert kernel.calls == at + 1


@pytest.mark.parametrize("kind", [StopIteration, RuntimeError, MemoryError])
def test_an_ordinary_exception_only_fails_its_case(kind: type[Exception]) -> None:
    report = check(raising(kind("planted"), 0), cases=2, shrink_time=0)
    assert [failure.kind for failure in report.failures] == ["error", "wrong"]
    assert report.failures[0].diagnosis.startswith(f"{kind.__name__}: planted")


def signal_in_the_library(number: int, after: range) -> BaseException | None:
    """Signals this thread while it is in C++, after one of these calls. Returns what `check` raised.

    The sender holds the interpreter's lock, so the signal is pending when the callback is next entered.
    """
    target, kernel, done = threading.get_ident(), Counted(), threading.Event()
    calls_at_signal = []

    def send() -> None:
        while not done.is_set():
            frame = sys._current_frames()[target]
            in_library = "_handle" not in dir(frame.f_locals.get("self")) and "text" in frame.f_locals
            if in_library and frame.f_locals.get("action") == "check" and kernel.calls - 1 in after:
                signal.pthread_kill(target, number)
                calls_at_signal.append(kernel.calls)
                return
            time.sleep(0)

    sender = threading.Thread(target=send)
    sender.start()
    raised = None
    try:
        check(kernel, out="out")
    except BaseException as error:
        raised = error
    done.set()
    sender.join()
    assert calls_at_signal == ([kernel.calls] if raised else []), raised
    return raised


def first_hit(number: int, after: range) -> BaseException:
    """The sender may not get a core in time, and then sends nothing."""
    attempts = (signal_in_the_library(number, after) for _ in range(200))
    return next(raised for raised in attempts if raised is not None)


@pytest.mark.parametrize("stage", STAGES)
def test_a_real_sigint_while_the_library_works(stage: str) -> None:
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert type(first_hit(signal.SIGINT, calls_of(stage))) is KeyboardInterrupt
    finally:
        signal.signal(signal.SIGINT, usual)
    assert not list(Path().glob("out/running-*"))


def test_another_handlers_exception_is_not_blamed_on_the_kernel() -> None:
    def expire(*_: object) -> None:
        raise TimeoutError

    usual = signal.signal(signal.SIGUSR1, expire)
    try:
        assert type(first_hit(signal.SIGUSR1, calls_of("diagnosis"))) is TimeoutError
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_the_kernel_runs_on_the_callers_thread() -> None:
    own = threading.local()
    seen = set()

    def call(name: str) -> None:
        own.name = name
        check(Counted(lambda _: seen.add((own.name, threading.current_thread().name))), cases=2)

    call(threading.current_thread().name)
    other = threading.Thread(target=call, args=["other"], name="other")
    other.start()
    other.join()
    assert seen == {(name, name) for name in (threading.current_thread().name, "other")}


def test_a_kernel_may_call_attncheck() -> None:
    def solved(inputs: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
        return {
            name: exact.astype("f4") for name, exact in attncheck.reference("merge_states", inputs).items()
        }

    assert attncheck.check("merge_states", solved, cases=4, contract=merges.CONTRACT, framework="numpy")
