"""attncheck's pytest plug-in: the `check_kernel` fixture and its options.

pytest loads this in every project of the environment, so attncheck and NumPy are imported only on use.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import attncheck

_REPORTS = ("json", "junit", "html", "lcov")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("attncheck").addoption
    add("--attncheck-seed", type=int, metavar="N", help="the seed, in place of each test's own")
    add("--attncheck-cases", type=int, metavar="N", help="the number of cases, in place of each test's own")
    add("--attncheck-time", type=float, metavar="SECONDS", help="run each test for this long instead")
    add("--attncheck-known-failures", metavar="FILE", help="known failures, in place of each test's own")
    add(
        "--attncheck-update-baseline",
        action="store_true",
        help="store the baseline of each test that has one",
    )
    add(
        "--attncheck-gate", choices=("bits", "error"), help="the baseline's gate, in place of each test's own"
    )
    add("--attncheck-replay", metavar="FILE", help="run this saved case, and no generated ones")
    add(
        "--attncheck-shards",
        type=int,
        metavar="N",
        help="cut each test in N; default: one for each xdist worker",
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, least in (("seed", 0), ("cases", 1), ("time", 0.001), ("shards", 1)):
        value = config.getoption(f"attncheck_{name}")
        if value is not None and value < least:
            raise pytest.UsageError(f"--attncheck-{name} is {value}, but must be at least {least}")
    if config.getoption("attncheck_cases") and config.getoption("attncheck_time"):
        raise pytest.UsageError("give --attncheck-cases or --attncheck-time, not both")
    for option in ("--attncheck-replay", "--attncheck-known-failures"):
        path = config.getoption(option)
        if path is not None and not (config.invocation_params.dir / path).is_file():
            raise pytest.UsageError(f"{option}: there is no file {path}")


@pytest.hookimpl(trylast=True)  # so that the shard ends the test's id
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    shards = config.getoption("attncheck_shards") or getattr(config, "workerinput", {}).get("workercount", 1)
    if "check_kernel" in metafunc.fixturenames and shards > 1 and not config.getoption("attncheck_replay"):
        parts = [pytest.param((i, shards), id=f"shard{i}") for i in range(shards)]
        metafunc.parametrize("check_kernel", parts, indirect=True)


def _run(
    request: pytest.FixtureRequest, op: str, kernel: Callable[..., Any], options: dict[str, Any]
) -> attncheck.Report:
    import attncheck
    from attncheck._check import folder_name
    from attncheck._native import ask

    config = request.config
    if path := config.getoption("attncheck_known_failures"):
        options["known_failures"] = config.invocation_params.dir / path
    if path := config.getoption("attncheck_replay"):
        path = config.invocation_params.dir / path
        if (saved := ask("load", path=str(path)).result["op"]) != ("attention" if op == "sdpa" else op):
            pytest.skip(f"the saved case is of {saved}")
        names = ("contract", "framework", "device", "emulate", "known_failures")
        kept = {name: options[name] for name in names if name in options}
        report = attncheck.replay(path, kernel, **kept)
        if report._outside_contract:
            pytest.skip(report.undecided)
        return report
    if (seed := config.getoption("attncheck_seed")) is not None:
        options["seed"] = seed
    length = {name: config.getoption(f"attncheck_{name}") for name in ("cases", "time")}
    if any(length.values()):
        options.update(length)
    shard, shards = getattr(request, "param", (0, 1))
    if options.get("baseline") is not None:
        if shard > 0:
            pytest.skip("the first shard runs a test that has a baseline, whose gate needs all of its cases")
        shards = 1
        _claim_baseline(request, Path(options["baseline"]), op)
        if config.getoption("attncheck_update_baseline"):
            options["update_baseline"] = True
        if gate := config.getoption("attncheck_gate"):
            options["gate"] = gate
    for name in _REPORTS:
        if shards > 1 and options.get(name):  # or the shards would overwrite each other's report
            stem, extension = os.path.splitext(options[name])
            options[name] = f"{stem}.shard{shard}{extension}"
    options.setdefault("out", Path("failures", folder_name(_whole_test(request))))
    report = attncheck.check(op, kernel, shard=(shard, shards), **options)
    if report.undecided and shards > 1 and options.get("time") is None:
        if not any(report.counts.values()):
            pytest.skip("the test has fewer cases than shards, and none is left for this one")
        # A shard's few cases may be weak by chance, and a test must end alike however it is split.
        whole = attncheck.check(op, kernel, **{**options, **dict.fromkeys(_REPORTS)})
        report = dataclasses.replace(whole, counts=report.counts, known_failures=report.known_failures)
    return report


def _claim_baseline(request: pytest.FixtureRequest, file: Path, op: str) -> None:
    """Two tests would store their cases over each other's, and one of them would go unguarded."""
    folder = request.getfixturevalue("tmp_path_factory").getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent  # which the workers of one session share
    claim = folder / hashlib.sha256(os.fsencode(file.resolve() / op)).hexdigest()
    test = _whole_test(request)
    with contextlib.suppress(FileExistsError):
        claim.symlink_to(test)  # which is made with its text in one step
    if (other := os.readlink(claim)) != test:
        pytest.fail(f"{file} is the baseline of {other} too; give each test a file of its own", pytrace=False)


def _whole_test(request: pytest.FixtureRequest) -> str:
    """The test's id without its shard, as it is typed where pytest was started."""
    name = re.sub(r"\[shard\d+\]$|-shard\d+(?=\]$)", "", request.node.nodeid.partition("::")[2])
    return f"{os.path.relpath(request.path, request.config.invocation_params.dir)}::{name}"


@pytest.fixture
def check_kernel(request: pytest.FixtureRequest) -> Callable[..., attncheck.Report]:
    """`attncheck.check` as an assertion: it fails the test unless the report has passed."""

    def check(op: str, kernel: Callable[..., Any], **options: Any) -> attncheck.Report:
        __tracebackhide__ = True
        from attncheck import Undecided, Unsupported

        try:
            report = _run(request, op, kernel, options)
        except Unsupported as no_device:
            if os.environ.get("ATTNCHECK_REQUIRE_DEVICE") == "1":
                raise
            pytest.skip(str(no_device))
        request.node.user_properties.append(("attncheck", report.counts))
        if report.known_failures:
            request.node.user_properties.append(("attncheck", {"known": len(report.known_failures)}))
        if report.failures:
            again = ["pytest", _whole_test(request), f"--attncheck-replay={report.failures[0].path}"]
            pytest.fail(f"{report}\nrun the first failure again with: {shlex.join(again)}", pytrace=False)
        if report.changed:
            again = ["pytest", _whole_test(request), "--attncheck-update-baseline"]
            pytest.fail(f"{report}\nupdate the baseline with: {shlex.join(again)}", pytrace=False)
        if not report.passed:
            raise Undecided(f"{report.undecided}\n{report}")
        return report

    return check


def pytest_terminal_summary(terminalreporter: Any) -> None:
    total: Counter[str] = Counter()
    for reports in terminalreporter.stats.values():
        for report in (report for report in reports if getattr(report, "when", None) == "call"):
            for name, counts in getattr(report, "user_properties", ()):
                if name == "attncheck":
                    total.update(counts)
    if total:
        known = " ({known} known)" if total["known"] else ""
        line = "attncheck cases: {pass} passed, {fail} failed" + known + ", {weak} weak, {skip} skipped"
        terminalreporter.write_line(line.format_map(total))
