import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import merges
import numpy as np
import pytest
import split_attention as flash

import attncheck

HERE = Path(__file__).parent
BASE = Path("base.json")
EMULATED = ("run", "--backend", "emu-cuda", "--op", "merge_states", "--cases", 12, "--baseline", BASE)


def merge_check(kernel, **options):
    return attncheck.check("merge_states", kernel, **{"cases": 20, "baseline": BASE, **options})


def store(kernel=merges.right, **options):
    report = merge_check(kernel, update_baseline=True, **options)
    assert report.passed, report
    return BASE.read_bytes()


@pytest.fixture(scope="module")
def attend(tmp_path_factory):
    file = tmp_path_factory.mktemp("flash") / "base.json"
    assert attncheck.check("attention", flash.usual, cases=120, baseline=file, update_baseline=True)
    assert file.stat().st_size < 500_000
    return lambda kernel, **options: attncheck.check("attention", kernel, cases=2, baseline=file, **options)


def test_the_same_kernel_passes_under_another_seed(attend):
    report = attend(flash.attention(), seed=9)
    assert report.passed, report
    assert "120 cases compared\n  bits    the same in every case" in str(report)


def test_another_tile_changes_the_bits_but_not_the_error(attend):
    report = attend(flash.retuned)
    assert not report.passed
    assert not report.failures
    assert re.fullmatch(r"the bits of \d+ cases changed", report.changed)
    assert re.search(r"case \d+: out\[[\d,]+\] was \S+ and is \S+; \d+ of 32 sampled", str(report))
    assert re.search(r"all have lk of at least 3\d", str(report))
    assert attend(flash.retuned, gate="error").passed


def test_narrower_partials_fail_the_error_gate_although_the_contract_allows_them(attend):
    report = attend(flash.bf16_partials, gate="error")
    assert not report.failures
    assert "beyond chance" in report.changed
    assert re.search(r"all have lk of at least 1[23]\d", str(report))


def test_a_stored_case_is_judged_and_its_failure_replays(attend):
    report = attend(flash.wrong, settings={"lk": 5})  # so that no generated case is wrong
    assert report.counts["fail"] == 0
    assert "of the baseline failed" in report.changed
    assert not attncheck.replay(report.failures[0].path, flash.wrong).passed
    assert attncheck.replay(report.failures[0].path, flash.usual).passed


def test_a_kernel_that_is_not_repeatable_needs_the_error_gate():
    def check(**options):
        return attncheck.check("attention", flash.unrepeatable, baseline=BASE, **options)

    assert "not repeatable" in check(cases=20, update_baseline=True).changed
    assert not BASE.exists()
    assert check(cases=60, update_baseline=True, gate="error").passed
    assert all(check(cases=2, gate="error").passed for _ in range(3))
    with pytest.raises(ValueError, match="was not repeatable"):
        check()


def test_growth_in_one_long_request_is_not_lost_among_short_ones():
    Path("shapes.csv").write_text("step,q_len,kv_len\n0,1,290\n" + "0,1,20\n" * 15)
    contract = attncheck.contract(flash.CONTRACT, supports={"batch": 16})

    def check(kernel, **options):
        return attncheck.check(
            "attention", kernel, contract=contract, shapes="shapes.csv", baseline=BASE, **options
        )

    assert check(flash.usual, cases=40, update_baseline=True)
    assert (
        "the error of the longest request grew" in check(flash.bf16_partials, cases=2, gate="error").changed
    )
    assert check(flash.retuned, cases=2, gate="error").passed


def test_growth_in_too_few_cases_is_undecided():
    options = {"cases": 10, "baseline": BASE, "settings": {"lk": 290, "kv_heads": 2, "group": 4}}
    assert attncheck.check("attention", flash.usual, update_baseline=True, **options)
    assert "too few" in attncheck.check("attention", flash.bf16_partials, gate="error", **options).undecided


def test_the_error_gate_sees_the_lse():
    def coarser(inputs, params):
        outputs = merges.bare(inputs, params)
        return {**outputs, "lse": outputs["lse"] * np.float32(1 + 2**-14)}

    def without(inputs, params):
        return {"out": merges.bare(inputs, params)["out"]}

    contract = {**merges.CONTRACT, "arithmetic": {"exp_error": 0.01}, "conventions": {}}
    options = {"contract": contract, "framework": "numpy", "gate": "error"}
    store(merges.bare, cases=30, **options)
    report = merge_check(coarser, cases=2, settings={"family": "normal"}, **options)
    assert "the error of the LSE" in report.changed, report
    assert merge_check(without, **options).changed == "the kernel no longer gives lse"


def test_a_failure_in_the_second_call_of_an_update_is_a_failure():
    seen = set()

    def nan_when_called_again(inputs, params, outputs):
        merges.right(inputs, params, outputs)
        if (key := inputs["outs"].tobytes()) in seen and key:
            outputs["out"][...] = np.nan
        seen.add(key)

    options = {
        "contract": merges.CONTRACT,
        "framework": "numpy",
        "settings": {"calls": "once"},
        "shrink_time": 0,
    }
    report = merge_check(nan_when_called_again, update_baseline=True, gate="error", **options)
    assert report.failures
    assert not BASE.exists()


def test_a_short_update_keeps_the_other_cases_and_says_what_it_replaces():
    before = store()
    assert store(cases=5) == before
    assert "of which it had 15; it loses 5 others" in str(
        merge_check(merges.right, cases=5, seed=2, update_baseline=True)
    )


def test_one_bit_of_one_element_is_caught():
    store()
    assert merge_check(merges.right).passed
    report = merge_check(merges.one_bit_off)
    assert report.changed
    assert re.search(r"out\[0(:\d+)?\] changed, but in none", str(report))


def test_an_update_changes_only_the_lines_of_results():
    before = store()
    assert "already up to date" in str(merge_check(merges.right, update_baseline=True))
    after = store(merges.one_bit_off)
    changed = [new for old, new in zip(before.splitlines(), after.splitlines(), strict=True) if old != new]
    assert changed
    assert all(line.lstrip().startswith(b'"result"') for line in changed)


def test_a_run_that_does_not_pass_never_updates():
    def refuses(inputs, params):
        raise attncheck.Unsupported("none")

    before = store()
    for kernel in (merges.wrong, refuses):
        report = merge_check(kernel, update_baseline=True, shrink_time=0, framework="numpy")
        assert not report.passed
        assert "base.json is not updated" in str(report)
    assert BASE.read_bytes() == before


def test_a_stored_case_that_is_now_skipped_is_not_a_pass():
    store()
    narrower = attncheck.contract(merges.CONTRACT, supports={"states": 2})
    assert "of the baseline were skipped" in merge_check(merges.right, contract=narrower).undecided


def test_a_known_failure_is_excused_and_an_update_leaves_it_out():
    entry = {"op": "merge_states", "when": {"tokens": {"min": 3}}, "reason": "planted"}
    Path("known.json").write_text(json.dumps({"known_failures": [entry]}))
    store()
    assert "  known   " in str(merge_check(merges.wrong, known_failures="known.json")).partition("against")[2]
    assert merge_check(merges.wrong, known_failures="known.json").passed
    store(merges.wrong, known_failures="known.json")
    assert merge_check(merges.wrong, known_failures="known.json").passed


def test_an_update_keeps_other_operations():
    merged = json.loads(store())["operations"]["merge_states"]
    with pytest.raises(ValueError, match="only cases of merge_states"):
        attncheck.check("attention", flash.usual, baseline=BASE)
    assert attncheck.check("attention", flash.usual, cases=5, baseline=BASE, update_baseline=True)
    assert json.loads(BASE.read_text())["operations"]["merge_states"] == merged


def test_bits_are_not_compared_across_devices(command):
    assert command(*EMULATED, "--update-baseline").returncode == 0
    before = BASE.read_bytes()
    other = [word if word != "emu-cuda" else "emu-hip" for word in EMULATED]
    for extra in ([], ["--update-baseline"]):
        done = command(*other, *extra)
        assert done.returncode == 2
        assert re.search("emulated NVIDIA GPU.*emulated AMD GPU", done.stdout)
    done = command(*other, "--gate", "error")
    assert (done.returncode, "not compared" in done.stdout) == (0, True)
    assert BASE.read_bytes() == before


def test_the_reports_show_a_change(command):
    store()
    reports = ("--json", "r.json", "--junit", "r.xml", "--html", "r.html")
    done = command(
        "run", "--backend", HERE / "merges.py:one_bit_off", "--cases", 3, "--baseline", BASE, *reports
    )
    assert done.returncode == 1
    assert "CHANGED  merge_states: the bits of" in done.stdout
    assert json.loads(Path("r.json").read_text())["result"] == "fail"
    assert ElementTree.parse("r.xml").find(".//testcase[@name='baseline']/failure") is not None
    assert "fails its baseline" in Path("r.html").read_text()


def test_a_formatter_may_rewrite_the_file():
    text = json.dumps(json.loads(store()), indent=2, sort_keys=False)
    BASE.write_text("\ufeff" + text.replace(": 0.0,", ": 0,"), newline="\r\n")
    assert merge_check(merges.right).passed
    assert "already up to date" in str(merge_check(merges.right, update_baseline=True))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: '{"supports": {}}', "not a baseline"),
        (lambda text: text.replace('"shape":[', '"shape":[99999', 1), r"cases\[0\]: .* checksum"),
        (lambda text: text.replace('"hash":"', '"hash":"0', 1), "checksum"),
        (lambda text: re.sub(r'   \{"index".*\n.*\n.*\n', "", text, count=1), r"has \d+ of its \d+ cases"),
        (lambda text: text.replace('baseline": 1', 'baseline": 2'), "newer attncheck"),
        (lambda text: text.replace('\n    "result"', '\n<<<<<<< HEAD\n    "result"', 1), "merge conflict"),
    ],
)
def test_a_damaged_file_is_named_and_kept(damage, message):
    damaged = damage(store(cases=4).decode())
    BASE.write_text(damaged)
    for update in (False, True):
        with pytest.raises(ValueError, match=rf"base\.json: .*{message}"):
            merge_check(merges.right, update_baseline=update)
    assert BASE.read_text() == damaged


def test_bad_usage():
    def refused(message, **options):
        with pytest.raises(ValueError, match=message):
            merge_check(merges.right, **options)

    refused("there is no baseline")
    refused("one shard cannot update", update_baseline=True, shard=(0, 2))
    refused("name the same file", update_baseline=True, json="./base.json")
    refused("need a baseline", baseline=None, gate="error")
    store(cases=4)
    refused("would overwrite a baseline", baseline=None, html=BASE)
    with BASE.open("ab") as file:
        file.truncate(300 << 20)
    refused("past the limit of 256 MiB")


def test_pytest_stores_and_checks(pytester):
    shutil.copy(HERE / "merges.py", pytester.path)
    test = """
        import merges

        def test_it(check_kernel):
            check_kernel("merge_states", merges.{}, cases=8, baseline="base.json")
    """

    def run(kernel, *options):
        pytester.makepyfile(**{f"test_{kernel}": test.format(kernel)})
        return pytester.runpytest_subprocess(f"test_{kernel}.py", *options)

    run("right", "--attncheck-update-baseline", "--attncheck-shards=2").assert_outcomes(passed=1, skipped=1)
    changed = run("one_bit_off")
    changed.assert_outcomes(failed=1)
    changed.stdout.fnmatch_lines(["update the baseline with: pytest * --attncheck-update-baseline"])
    run("one_bit_off", "--attncheck-gate=error").assert_outcomes(passed=1)


def test_two_tests_cannot_share_a_baseline(pytester):
    shutil.copy(HERE / "merges.py", pytester.path)
    pytester.makepyfile("""
        import merges, pytest

        @pytest.mark.parametrize("n", [2, 3])
        def test_it(check_kernel, n):
            check_kernel("merge_states", merges.right, cases=4, settings={"states": n}, baseline="b.json")
    """)
    done = pytester.runpytest_subprocess("--attncheck-update-baseline", "-n2", "--attncheck-shards=1")
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["*give each test a file of its own"])
