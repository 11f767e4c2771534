"""--emulate on libraries that nvcc has compiled."""

import json
import os
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

import attncheck

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "property_tests" / "emulator" / "runtime"
FAULTY = SOURCES / "faulty_merge.cu"
USUAL = ("-cudart", "shared", "-arch=sm_80")
FEW = ("--cases", 4, "--jobs", 1, "--shrink-time", 0, "--json", "run.json")


@pytest.fixture
def run(command, nvcc):
    def run_with(fault, *options, emulate="sm_80"):
        return command("run", "--backend", f"{nvcc(FAULTY, *USUAL)}:{fault}", "--emulate", emulate, *options)

    return run_with


def report():
    return json.loads(Path("run.json").read_text())


def failures():
    return [case["failure"] for case in report()["operations"][0]["cases"] if "failure" in case]


def site(comment):
    lines = FAULTY.read_text().splitlines()
    return next(
        f"faulty_merge.cu:{i}" for i, line in enumerate(lines, 1) if line.endswith(f"line of {comment}")
    )


def list_race(write):
    race = [site("the races' read"), site(write)]
    entry = {"op": "merge_states", "race": race, "reason": "nobody uses the value"}
    Path("known.json").write_text(json.dumps({"known_failures": [entry]}))
    return "--known-failures", "known.json"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89"])
def test_every_report_says_that_the_run_was_emulated(run, architecture):
    ran = run("", *FEW, "--junit", "run.xml", "--html", "run.html", emulate=architecture)
    assert ran.returncode == 0 and "4 passed" in ran.stdout, ran.stdout
    assert (report()["emulated"], report()["size"]) == (architecture, "quick")
    assert ElementTree.parse("run.xml").find(".//property").attrib == {
        "name": "emulated",
        "value": architecture,
    }
    for text in (ran.stdout, Path("run.html").read_text()):
        assert f"emulated NVIDIA GPU that runs PTX ({architecture})" in text


def test_a_run_that_is_not_emulated_never_gets_the_stand_in(command, nvcc):
    ran = command("list", "--backend", nvcc(FAULTY, *USUAL))
    assert "emulated" not in ran.stdout
    home = attncheck._native.home()
    assert not list((home / "lib").glob("libcudart*")) and (home / "lib/emulation/libcudart.so.13").exists()
    if not os.path.exists("/dev/nvidiactl"):
        assert ran.returncode in (2, 77), ran.stdout


@pytest.mark.parametrize(
    "options",
    [("--compress-mode=speed", "--default-stream", "per-thread"), ("--no-compress",)],
    ids=["lz4-and-per-thread-streams", "uncompressed"],
)
def test_the_runtime_follows_its_manual(command, nvcc, options):
    ran = command(
        "list", "--backend", nvcc(SOURCES / "runtime_api.cu", *USUAL, *options), "--emulate", "sm_80"
    )
    assert ran.returncode == 0 and "emulated NVIDIA GPU" in ran.stdout, ran.stdout


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("overread", "of lses"),
        ("workspace", "byte 16 of the workspace"),
        ("own", "byte 8 of memory from cudaMalloc"),
    ],
)
def test_an_unused_read_just_past_a_tensor_fails_and_replays(command, run, fault, text):
    ran = run(fault, "--cases", 1, "--shrink-time", 5, "--json", "run.json")
    (failure,) = failures()
    assert ran.returncode == 1 and failure["diagnosis"]["cause"] == "overrun", ran.stdout
    assert text in failure["detail"] and site("touch") in failure["detail"]
    again = command(*shlex.split(failure["replay"])[1:])
    assert again.returncode == 1 and failure["detail"] in again.stdout, again.stdout


@pytest.mark.parametrize(
    ("fault", "text"),
    [("memset", "cudaMemset writes"), ("shared", "cudaFuncAttributeMaxDynamicSharedMemorySize")],
)
def test_a_launchers_mistake_is_named(run, fault, text):
    ran = run(fault, *FEW)
    assert ran.returncode == 1 and text in failures()[0]["detail"], ran.stdout


def test_a_race_fails_and_prints_its_entry(run):
    assert run("race", *FEW).returncode == 1
    assert {failure["kind"] for failure in failures()} == {"race"}
    printed = json.loads("{" + failures()[0]["detail"].rpartition("; ")[2] + "}")["race"]
    assert sorted(printed) == sorted([site("the first race's write"), site("the races' read")])


def test_a_listed_race_passes_until_it_is_gone(run):
    known = list_race("the first race's write")
    ran = run("race", *FEW, *known)
    assert ran.returncode == 0 and "4 of its 4 cases had the race" in ran.stdout, ran.stdout
    assert "FIXED?" in run("", *FEW, *known).stdout


@pytest.mark.parametrize(("fault", "kind"), [("race-and-wrong", "wrong"), ("races", "race")])
def test_a_listed_race_hides_nothing_else(command, run, fault, kind):
    assert run(fault, *FEW, *list_race("the first race's write")).returncode == 1
    failure = failures()[0]
    assert failure["kind"] == kind and site("the first race's write") not in failure["detail"]
    assert failure["detail"] in command(*shlex.split(failure["replay"])[1:]).stdout


@pytest.mark.parametrize(
    ("fields", "text"),
    [({"race": ["a.cu:1"]}, "two call chains"), ({"race": ["a", "b"], "when": {}}, "no when")],
)
def test_a_bad_entry_for_a_race_is_refused(run, fields, text):
    Path("known.json").write_text(
        json.dumps({"known_failures": [{"op": "merge_states", "reason": "r", **fields}]})
    )
    ran = run("", "--known-failures", "known.json")
    assert ran.returncode == 2 and text in ran.stdout, ran.stdout


def test_one_unsupported_instruction_leaves_the_run_undecided(run):
    ran = run("unsupported", "--cases", 20, "--json", "run.json")
    counts = report()["counts"]
    assert ran.returncode == 3 and "tex" in ran.stdout, ran.stdout
    assert counts["fail"] == 0 and 0 < counts["skip"] <= counts["pass"]  # not most, which is undecided anyway


def test_a_spent_budget_names_a_race_that_came_first(run):
    ran = run("spin-after-race", *FEW, emulate="sm_80:steps=1e5")
    assert ran.returncode == 3 and "A race came first" in ran.stdout, ran.stdout


def test_a_spent_budget_is_undecided_and_a_timeout_is_a_hang(command, nvcc, run):
    ran = run("spin", *FEW, emulate="sm_80:steps=1e5")
    assert ran.returncode == 3 and "sm_80:steps=1000000" in ran.stdout, ran.stdout
    assert report()["counts"] == {"pass": 0, "fail": 0, "weak": 0, "skip": 4}

    spin = ("--backend", f"{nvcc(FAULTY, *USUAL)}:spin", "--emulate", "sm_80:steps=1e5")
    assert command("gen", *spin, "--op", "merge_states", "--cases", 1, "-o", "cases").returncode == 0
    (case,) = Path("cases").iterdir()
    assert command("replay", case, *spin).returncode == 3
    assert command("eval", case, "-o", "out.safetensors", *spin).returncode == 3
    assert command("golden", "update", "cases").returncode == 0
    assert command("golden", "check", "cases", *spin).returncode == 3

    hung = run(
        "spin",
        "--cases",
        1,
        "--shrink-time",
        0,
        "--timeout",
        1,
        "--json",
        "run.json",
        emulate="sm_80:steps=1e15",
    )
    assert hung.returncode == 1 and failures()[0]["kind"] == "hang"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (("-arch=sm_80",), "-cudart shared"),
        (("-cudart", "shared", "-gencode", "arch=compute_80,code=sm_80"), "only machine code for sm_80"),
    ],
    ids=["static-runtime", "no-ptx"],
)
def test_a_library_that_cannot_be_emulated_is_undecided(command, nvcc, options, text):
    ran = command("run", "--backend", nvcc(FAULTY, *options), "--emulate", "sm_80")
    assert ran.returncode == 3 and text in ran.stdout and len(ran.stdout.splitlines()) == 1, ran.stdout


def test_counters_are_given_on_request(run):
    ran = run(
        "",
        *FEW,
        "--set",
        "tokens=3",
        "--set",
        "heads=2",
        "--set",
        "head_dim_v=32",
        "--set",
        "calls=once",
        emulate="sm_80:counters",
    )
    counters = report()["operations"][0]["counters"]
    (merge,) = (counts for name, counts in counters.items() if "merge(" in name)
    assert (merge["launches"], merge["mmas"], merge["bytes_written"]) == (4, 0, 4 * 6 * 33 * 4)
    assert f"{merge['warp_instructions']} warp-instructions" in ran.stdout
    assert "warp-instructions" not in run("", *FEW).stdout


def test_compare_takes_one_of_our_source_emulators_as_old(command, nvcc):
    ran = command(
        "compare", "emu-cuda", nvcc(FAULTY, *USUAL), "--emulate", "sm_80", "--set", "head_dim_v=32", *FEW
    )
    assert ran.returncode == 0 and "4 cases compared" in ran.stdout, ran.stdout


def test_a_samplers_trials_fit_the_budget(command):
    def trials(*options):
        folder = f"cases{len(options)}"
        command("gen", "--op", "verify_chain", "--contract", "own.json", "--cases", 1, "-o", folder, *options)
        (case,) = Path(folder).iterdir()
        return len(attncheck.load(case, framework="numpy").inputs["target_probs"])

    Path("own.json").write_text('{"conventions": {"coins": "own"}}')
    assert trials("--emulate", "sm_80:steps=4e7") == 1000 < trials()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--emulate", "sm_90"], "expected sm_80 or sm_89"),
        (["--emulate", ""], "expected sm_80 or sm_89"),
        (["--emulate", "sm_80:step=5"], "steps"),
        (["--emulate", "sm_80:steps=0"], "from 1 to"),
        (["--emulate", "sm_80:multiprocessors=2.5"], "whole number"),
        (["--emulate", "sm_80:counters=0"], "no value"),
        (["--emulate", "sm_80", "--backend", "emu-cuda"], "use cuda"),
    ],
)
def test_bad_usage_gets_one_line(command, arguments, text):
    ran = command("run", *arguments)
    assert ran.returncode == 2 and text in ran.stdout and len(ran.stdout.splitlines()) == 1, ran.stdout
