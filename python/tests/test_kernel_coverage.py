"""What an emulated run says of the kernel's own source, and the cases that a timed run varies."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
import triton_merges

import attncheck

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "property_tests" / "emulator" / "runtime" / "branching_merge.cu"
QUICK = ("--emulate", "sm_80", "--jobs", 1)


def compiled(folder, *options):
    usual = ["-shared", "-Xcompiler", "-fPIC", "-cudart", "shared", "-arch=sm_80", "-I", ROOT / "include"]
    subprocess.run(["nvcc", *usual, *options, SOURCE, "-o", folder / "mine.so"], check=True)
    return folder / "mine.so"


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("nvcc"), "-lineinfo")


@pytest.fixture
def run(command, library):
    return lambda *options, fault="": command("run", "--backend", f"{library}:{fault}", *QUICK, *options)


def line_of(comment, source=SOURCE):
    lines = Path(source).read_text().splitlines()
    return next(i for i, line in enumerate(lines, 1) if line.endswith(f"line of {comment}"))


def read_lcov(path, source=SOURCE):
    """The count of each line, and the counts of the directions on each line, for the only file."""
    rows = [line.split(":", 1) for line in Path(path).read_text().splitlines() if ":" in line]
    assert {Path(value).name for key, value in rows if key == "SF"} == {Path(source).name}
    lines = dict(map(int, value.split(",")) for key, value in rows if key == "DA")
    branches = {}
    for line, _, _, count in (value.split(",") for key, value in rows if key == "BRDA"):
        branches.setdefault(int(line), []).append(count)
    return lines, branches


def summary_of(text):
    return text[text.index("kernel code:") :]


def cases_in(path):
    return json.loads(Path(path).read_text())["operations"][0]["cases"]


def test_a_run_names_the_lines_branches_and_instances_that_it_missed(run):
    ran = run("--cases", 6, "--set", "head_dim_v=32", "--lcov", "run.info")
    assert ran.returncode == 0, ran.stdout
    lines, branches = read_lcov("run.info")
    missed = [line_of("a wide row"), line_of("the other instance")]
    assert [line for line, count in lines.items() if count == 0] == missed
    assert lines[line_of("the helper")] == lines[line_of("the helper's call")] == 1
    assert branches[line_of("the first thread")] == ["1", "1"]
    assert sorted(branches[line_of("the test of the width")]) == ["0", "1"]
    assert line_of("a logarithm") not in branches

    text = summary_of(ran.stdout)
    assert f"1 of 2 compiled kernels, and there reached {len(lines) - 2} of {len(lines) - 1} lines" in text
    assert f"not run merge<true> with 1 more line, such as branching_merge.cu: {missed[1]} " in " ".join(
        text.split()
    )
    assert f"missed  branching_merge.cu: {missed[0]}\n" in text
    assert f"one way branching_merge.cu: {line_of('the test of the width')}\n" in text


def test_merged_shards_have_the_coverage_of_the_whole_run(command, run):
    widths = ("--set", "head_dim_v=8,32,64", "--cases", 6)
    whole = run(*widths, "--lcov", "whole.info", "--json", "whole.json")
    files = [f"{shard}.json" for shard in range(6)]
    shards = [run(*widths, "--shard", f"{shard}/6", "--json", file) for shard, file in enumerate(files)]
    assert all(summary_of(shard.stdout) != summary_of(whole.stdout) for shard in shards)
    merged = command("merge", *files, "--lcov", "all.info", "--json", "all.json")
    assert summary_of(merged.stdout) == summary_of(whole.stdout)
    assert Path("all.info").read_text() == Path("whole.info").read_text()
    assert (
        json.loads(Path("all.json").read_text())["code"] == json.loads(Path("whole.json").read_text())["code"]
    )


def test_shrinking_and_the_diagnosis_add_no_coverage(run):
    options = ("--cases", 1, "--set", "head_dim_v=32")
    plain = run(*options, "--shrink-time", 0, fault="later-calls-are-narrow")
    shrunk = run(*options, "--shrink-time", 5, fault="later-calls-are-narrow")
    assert "shrunk in" in shrunk.stdout and "not run merge<true>" in shrunk.stdout
    assert summary_of(shrunk.stdout) == summary_of(plain.stdout)


def test_a_library_without_line_information_says_what_to_do(command, tmp_path):
    ran = command("run", "--backend", compiled(tmp_path), *QUICK, "--cases", 2)
    assert "no line information in merge<" in ran.stdout and "-lineinfo" in ran.stdout
    assert "reached" not in ran.stdout


def test_lcov_needs_an_emulated_run_and_replaces_no_source(command, run):
    plain = ("run", "--backend", "emu-cuda", "--op", "merge_states", "--cases", 1)
    assert "--lcov needs --emulate" in command(*plain, "--lcov", "run.info").stdout
    command(*plain, "--json", "run.json")
    assert "--lcov needs shards" in command("merge", "run.json", "--lcov", "run.info").stdout
    with pytest.raises(ValueError, match="lcov needs emulate"):
        attncheck.check("merge_states", lambda inputs, params: {}, lcov="run.info")
    Path("mine.cu").write_text("kept")
    ran = run("--lcov", "mine.cu")
    assert ran.returncode == 2 and Path("mine.cu").read_text() == "kept" and not Path("run.info").exists()


def test_tritons_masks_and_choices_are_branches():
    source = triton_merges.__file__
    report = attncheck.check(
        "merge_states", triton_merges.uses_masks, emulate="sm_80", cases=4, lcov="run.info"
    )
    lines, branches = read_lcov("run.info", source)
    whole, partial, choice = (
        line_of(name, source) for name in ("a whole load", "a masked store", "a choice")
    )
    assert report.passed and lines[line_of("a dead barrier", source)] == 0
    assert branches[whole] == ["1", "0"] and branches[partial] == ["1", "1"]
    assert f"{whole} (load never masked), {choice} (select)" in str(report) and "constexpr" in str(report)


def until_varied(run_for):
    """Gives a timed run more time until it varies a few cases, however slow the machine is."""
    for seconds in (0.25, 1, 4, 16, 64):
        ran = run_for("--time", seconds, "--json", "run.json")
        if sum("varied_from" in case for case in cases_in("run.json")) >= 8:
            return ran
    pytest.fail(f"too few cases were varied: {ran.stdout}")


def test_varied_cases_come_between_the_seeds_own_and_their_shards_merge(command, run):
    parts = []
    for shard in range(2):
        until_varied(lambda *options, shard=shard: run(*options, "--shard", f"{shard}/2"))
        parts.append(json.loads(Path("run.json").read_text()))
        Path(f"{shard}.json").write_text(json.dumps(parts[-1] | {"time": 1}))  # as if both had the same
    merged = command("merge", "0.json", "1.json", "--json", "all.json", "--junit", "all.xml")
    assert merged.returncode == 0 and "came from varying" in merged.stdout, merged.stdout
    cases = {case["index"]: case for case in cases_in("all.json")}
    assert cases == {case["index"]: case for part in parts for case in part["operations"][0]["cases"]}
    assert len(cases) == len(cases_in("all.json"))
    varied = [case for case in cases.values() if "varied_from" in case]
    assert all(case["varied_from"] in cases for case in varied)
    assert Path("all.xml").read_text().count('name="varied case') == len(varied)
    run("--cases", 78, "--json", "drawn.json")
    assert [case["case"] for case in cases_in("drawn.json")] == [cases[i]["case"] for i in range(78)]


def test_a_varied_cases_failure_is_shrunk_and_replays_from_its_file(command, run):
    """The kernel goes wrong from the call that the first variation makes."""
    ran = until_varied(lambda *options: run("--shrink-time", 0.2, *options, fault="wrong-from-32"))
    case = next(case for case in cases_in("run.json") if "failure" in case)
    assert f"case {case['index']}, a variation of case {case['varied_from']}, shrunk in" in ran.stdout
    replay = [
        word.replace("wrong-from-32", "wrong-from-0") for word in shlex.split(case["failure"]["replay"])
    ]
    replayed = command(*replay[1:])
    assert replayed.returncode == 1 and case["failure"]["detail"] in replayed.stdout, replayed.stdout


def test_compare_gives_both_backends_the_varied_case(command, library):
    ran = until_varied(lambda *options: command("compare", library, library, *QUICK, *options))
    assert ran.returncode == 0 and "the same in every case" in ran.stdout, ran.stdout
    cases = cases_in("run.json")
    assert [c["comparison"]["new"]["share"] for c in cases] == pytest.approx([c["share"] for c in cases])
