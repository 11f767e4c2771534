"""`attncheck mutate`, and the source lines that a failure names, on the CUDA example."""

import json
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "cuda_attention.cu"
USUAL = ("-cudart", "shared", "-arch=sm_80")
SMALL = [f"--set={pin}" for pin in ("head_dim=8", "kv_heads=1", "group=1,2", "batch=2", "lq=2", "lk=3,70")]


def line_of(text):
    (number,) = [i for i, line in enumerate(EXAMPLE.read_text().splitlines(), 1) if text in line]
    return f"{EXAMPLE.name}:{number}"


@pytest.fixture
def mutate(command, nvcc):
    def mutants(*options, status=0, source=EXAMPLE):
        backend = ("--backend", nvcc(source, *USUAL), "--emulate", "sm_80")
        ran = command("mutate", *backend, "--json", "mutants.json", *options)
        assert ran.returncode == status, ran.stdout
        if status != 0:
            return ran.stdout, None
        return ran.stdout, {
            m["id"]: m for m in json.loads(Path("mutants.json").read_text())["mutation"][0]["mutants"]
        }

    return mutants


def the_one(mutants, text, change):
    (mutant,) = [m for m in mutants.values() if m["line"].endswith(line_of(text)) and m["change"] == change]
    return mutant


def test_every_mutant_runs_and_the_survivors_are_listed_by_line(mutate):
    text, mutants = mutate(*SMALL, "--set", "causal=false", "--cases", 4, "--mutants", 10**6)
    assert len({mutant["kind"] for mutant in mutants.values()}) == 7
    assert {mutant["fate"] for mutant in mutants.values()} <= {"caught", "survived", "unreached"}
    assert the_one(mutants, "a.out[at_q + thread]", "the branch is never taken")["fate"] == "caught"
    assert the_one(mutants, "next tile's logits", "the barrier is removed")["failure"]["kind"] == "race"

    # No case is causal, so none notices that the mask is gone. Others do.
    assert f"SURVIVED  {line_of('const int end')}\n  source  const int end" in text
    survivor = the_one(mutants, "const int end", "it always selects its first value")
    assert (survivor["fate"], survivor["cases"], survivor["changes_bits"]) == ("survived", 4, False)
    _, again = mutate(*SMALL, "--set", "causal=true", "--cases", 4, "--mutant", survivor["id"])
    assert [(name, mutant["fate"]) for name, mutant in again.items()] == [(survivor["id"], "caught")]


def test_mutants_meet_the_same_fate_together_and_alone(mutate):
    _, together = mutate(*SMALL, "--cases", 24, "--mutants", 21)
    late = [m for m in together.values() if m["cases"] > 12][:3]
    assert late
    for mutant in late:
        assert mutate(*SMALL, "--cases", 24, "--mutant", mutant["id"])[1] == {mutant["id"]: mutant}


def edited_example(*changes):
    text = EXAMPLE.read_text()
    for old, new in changes:
        assert text.count(old) == 1
        text = text.replace(old, new)
    source = Path(EXAMPLE.name).absolute()
    source.write_text(text)
    return source


def test_a_launcher_that_fails_now_and_then_catches_no_mutant(mutate):
    done = "return status_of(cudaGetLastError(), message);"
    flaky = edited_example((done, f"static int calls; if (++calls % 11 == 0) return ATTNCHECK_ERROR; {done}"))
    options = (*SMALL, "--cases", 2, "--mutants", 42)
    usual, found = (
        {name: mutant["fate"] for name, mutant in mutate(*options, source=source)[1].items()}
        for source in (EXAMPLE, flaky)
    )
    assert found == usual and "survived" in usual.values()


def test_a_mutant_that_spoils_the_next_call_is_caught_and_the_next_mutant_is_not(mutate):
    reset = "__device__ int left; __global__ void reset(int five) { left = five - 5; }"
    source = edited_example(
        ("// Grid: (query, head).", reset),
        ("(sum / total)", "(sum / total + left)"),
        ("(arguments);", "(arguments); reset<<<1, 1, 0, static_cast<cudaStream_t>(call->stream)>>>(5);"),
    )
    options = (*SMALL, "--set", "causal=false", "--set", "family=normal", "--cases", 1)
    _, mutants = mutate(*options, "--mutants", 10**6, source=source)
    spoiler = the_one(mutants, "// Grid: (query, head).", "-5 becomes -4")
    harmless = the_one(mutants, "const int end", "it always selects its first value")
    _, pair = mutate(*options, "--mutant", spoiler["id"], "--mutant", harmless["id"], source=source)
    assert [mutant["fate"] for mutant in pair.values()] == ["caught", "survived"]


def test_allclose_on_saved_cases_misses_a_race_and_a_rounding(mutate, command, nvcc):
    command("gen", "--backend", nvcc(EXAMPLE, *USUAL), "--emulate", "sm_80", "--op", "attention", *SMALL,
            "--set", "family=normal", "--cases", 4, "-o", "cases")  # fmt: skip
    _, ours = mutate("cases", "--mutants", 14)
    _, theirs = mutate("cases", "--mutants", 14, "--rtol", 0.05, "--atol", 0.05)
    missed = {m["kind"] for name, m in ours.items() if m["fate"] == "caught" != theirs[name]["fate"]}
    assert "rounding" in missed
    assert any(m["fate"] == "caught" and m["failure"]["kind"] == "wrong" for m in theirs.values())
    assert all(m.get("failure", {}).get("kind") != "race" for m in theirs.values())


@pytest.mark.parametrize(
    ("options", "status", "text"),
    [
        (["--mutant", "12"], 2, "8 hexadecimal digits"),
        (["--mutant", "00000000", "--cases", 1], 3, "00000000 is in no kernel"),
        (["--rtol", 0.1], 2, "--atol"),
        (["--rtol", 0, "--atol", 0, "--compare", "uot"], 2, "unknown output 'uot'"),
        (["nowhere", "--cases", 3], 2, "--cases"),
    ],
)
def test_bad_options(mutate, options, status, text):
    assert text in mutate(*options, status=status)[0]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("[request + 1] <= query", "[request + 1] < query", "< becomes <="),
        ("if (thread < keys) logits", "logits", "access"),
    ],
)
def test_a_failure_names_the_line_of_a_bug_in_the_source(command, nvcc, old, new, reason):
    source = edited_example((old, new))
    backend = ("--backend", nvcc(source, *USUAL), "--emulate", "sm_80")
    ran = command(
        "run", *backend, *SMALL, "--cases", 1, "--jobs", 1, "--shrink-time", 120, "--json", "run.json"
    )
    cases = json.loads(Path("run.json").read_text())["operations"][0]["cases"]
    failure = next(case["failure"] for case in cases if "failure" in case)
    where = {suspect["line"].split(" < ")[-1]: suspect["reason"] for suspect in failure["diagnosis"]["where"]}
    assert reason in where[line_of(old)] and "\n  where   " in ran.stdout
    if reason == "access":  # a repair needs time, which replay cannot be given
        assert failure["diagnosis"]["where"][0]["reason"] == "the fault is here"  # not the load of a length
        assert line_of(old) in command("replay", failure["path"], *backend).stdout.partition("  where ")[2]
