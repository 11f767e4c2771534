"""Settings, contracts and options as people type them."""

import json
import subprocess
from pathlib import Path

import merges
import numpy as np
import pytest
import torch

import attncheck
from attncheck._native import home


def first_calls(cases=1, **options):
    """The inputs and parameters that a kernel of attention gets."""
    calls = []

    def kernel(inputs, params):
        calls.append((inputs["q"].dtype, inputs["q"].shape[2], params["causal"], params["layout"]))
        raise attncheck.Unsupported("it only looks")

    attncheck.check("attention", kernel, cases=cases, **options)
    return calls


def program(*words):
    """The command without its Python launcher, which would take most of these tests' time."""
    return subprocess.run([home() / "bin" / "attncheck", *map(str, words)], capture_output=True, text=True)


@pytest.fixture
def understood(command):
    """A contract as attncheck writes it back."""

    def read(contract):
        marked = f"attncheck.kernel('merge_states', contract={contract!r}, framework='numpy')"
        Path("mine.py").write_text(f"import attncheck\nf = {marked}(lambda inputs, params: None)")
        return json.loads(command("list", "--backend", "mine.py:f", "--op", "merge_states").stdout)

    return read


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (torch.bfloat16, ["bfloat16", "torch.bfloat16", "BF16", " bf16 ", "__nv_bfloat16", torch.bfloat16]),
        (torch.float16, ["fp16", "half", "tl.float16", np.float16, np.dtype("float16"), torch.half]),
        (torch.float32, ["FP32", "torch.float", "np.float32"]),
        (torch.float8_e4m3fn, ["float8_e4m3fn", "torch.float8_e4m3fn", "fp8e4nv", torch.float8_e4m3fn]),
        (torch.float8_e4m3fnuz, ["float8_e4m3fnuz"]),
        (torch.float8_e5m2, ["fp8_e5m2"]),
    ],
)
def test_a_type_goes_by_its_usual_names(dtype, spellings):
    for spelling in spellings:
        assert first_calls(settings={"dtype": spelling})[0][0] == dtype
        assert first_calls(contract={"supports": {"dtype": [spelling]}})[0][0] == dtype


@pytest.mark.parametrize(
    ("on", "off"), [("True", "False"), (1, 0), ("1", "0"), ("on", "OFF"), (np.bool_(True), np.bool_(False))]
)
def test_a_flag_goes_by_its_usual_words(on, off):
    for value, meant in [(on, True), (off, False)]:
        for options in [{"settings": {"causal": value}}, {"contract": {"supports": {"causal": value}}}]:
            assert {call[2] for call in first_calls(3, **options)} == {meant}


def test_a_number_is_not_taken_for_a_flag():
    windows = set()

    def kernel(inputs, params):
        windows.add((params["window_left"], params["window_right"], params["softcap"]))
        raise attncheck.Unsupported("it only looks")

    attncheck.check(
        "attention", kernel, cases=3, settings={"window_left": 1, "window_right": "0", "softcap": "None"}
    )
    assert windows == {(1, 0, 0)}
    attncheck.check(
        "attention", kernel, cases=3, settings={"window_left": None, "window_right": [None], "softcap": None}
    )
    assert windows == {(1, 0, 0), (-1, -1, 0)}


@pytest.mark.parametrize(
    "sizes", [[3, 24], (3, 24), {24, 3}, range(3, 25, 21), np.array([3, 24]), "3,24", " 3 , 24,", "[3, 24]"]
)
def test_a_run_covers_a_list_and_counts_each_value(sizes):
    report = attncheck.check("merge_states", merges.right, cases=12, settings={"head_dim_v": sizes})
    counts = [report.coverage[f"head_dim_v={size}"] for size in (3, 24)]
    assert report.passed and min(counts) > 0 and sum(counts) == report.coverage["dtype=f32"]


def test_a_listed_value_that_no_case_had_shows_as_not_covered():
    report = attncheck.check("merge_states", merges.right, cases=1, settings={"heads": [1, 2]})
    assert sorted(report.coverage[f"heads={heads}"] for heads in (1, 2)) == [0, 1]


@pytest.mark.parametrize(
    "words",
    [
        ["--set", "dtype=torch.bfloat16", "--set", "states=2,3"],
        ["--set", "dtype = BF16", "--set=states= 2 , 3"],
        ["--set", "dtype", "=", "bfloat16", "--set", "states=2,", "3"],
        ["--set", "states=2,3,dtype=bf16"],
    ],
)
def test_the_command_line_takes_spaces_and_commas(words):
    ran = program(
        "run", "--backend", "emu-cuda", "--op", "merge_states", *words, "--cases", 8, "--json", "run.json"
    )
    assert ran.returncode == 0, ran.stderr
    covered = json.loads(Path("run.json").read_text())["operations"][0]["coverage"]
    assert {name for name in covered if name.startswith(("dtype", "states"))} == {
        "dtype=bf16",
        "states=2",
        "states=3",
    }


def test_a_contract_means_the_same_in_either_spelling(understood):
    ours = {
        "supports": {"states": [1, 2], "heads": {"max": 4}, "omits": ["lse"], "strided": "any"},
        "arithmetic": {"partials": "bf16", "by_dtype": {"f32": {"weights": "f16"}}},
        "conventions": {"lse_layout": "HT"},
        "promises": {"repeatable": True},
    }
    theirs = {
        "supports": {"states": "1, 2", "heads": {"max": "4"}, "omits": "lse", "strided": "Any"},
        "arithmetic": {"partials": "torch.bfloat16", "by_dtype": {"float32": {"weights": "half"}}},
        "conventions": {"lse_layout": "ht"},
        "promises": {"repeatable": 1},
    }
    assert understood(theirs) == understood(ours)


def test_two_spellings_of_a_type_meet_in_a_merged_contract():
    base = {"arithmetic": {"by_dtype": {"bfloat16": {"merges": 2, "partials": "f16"}}}}
    merged = attncheck.contract(base, arithmetic={"by_dtype": {torch.bfloat16: {"merges": 3}}})
    assert merged == {"arithmetic": {"by_dtype": {"bf16": {"merges": 3, "partials": "f16"}}}}


def test_a_parameter_goes_by_its_usual_names():
    x, offsets = np.ones((1, 1, 8), np.float32), np.array([0, 1], np.int32)
    inputs = {"q": x, "k": x, "v": x, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    for spelling in ("float16", "FP16", torch.float16):
        attncheck.assert_correct("attention", inputs, {"out_dtype": spelling}, {"out": x.astype(np.float16)})


def test_a_known_failure_takes_the_same_spellings():
    when = {"dtype": "float32", "strided": "True, False", "tokens": {"min": "3"}}
    entry = {"op": "merge_states", "reason": "planted", "kind": "Error", "when": when}
    Path("known.json").write_text(json.dumps({"known_failures": [entry]}))
    report = attncheck.check("merge_states", merges.raises, cases=10, known_failures="known.json")
    assert report.known_failures and not report.failures


TWICE = {"arithmetic": {"by_dtype": {"half": {}, "f16": {}}}}


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["--set", "dtype=fp8"], "'fp8' could mean e4m3fn or e4m3fnuz or e5m2"),
        (["--set", "kv_dtype=fp8_e4m3"], "could mean e4m3fn or e4m3fnuz;"),
        (["--set", "dtype=float64"], "must be one of f32, f16"),
        (["--set", "head_dim=64,12"], "contract rules out 12"),
        (["--set", "lk=4,096"], 'lk is "096", but must be an integer'),
        (["--set", "lk=1", "--set", "lk=2"], "to cover several values, write lk=A,B"),
        (["--set", "num_heads=8"], "did you mean 'group'? The number of query heads is kv_heads times group"),
        (["--set", "num_heads=8", "--op", "merge_states"], "did you mean 'heads'"),
        (["--set", "num_kv_heads=8"], "did you mean 'kv_heads'"),
        (["--set", "block_size=16"], "did you mean 'page_size'"),
        (["--set", "sliding_window=8"], "did you mean 'window_left'"),
        (["--set", "vocab_size=8"], "did you mean 'vocab'"),
        (["--set", "form=paged", "--op", "attention"], "did you mean 'block_table'"),
        (["--op", "sdpa"], "did you mean 'attention'"),
        (["--contract", "fa3"], "did you mean 'flash-attn-3'"),
        (["--contract", {"supports": {"vocabb": 8}}], "did you mean 'vocab'"),
        (["--contract", {"dtype": "bf16"}], 'it belongs under "supports"'),
        (["--contract", TWICE], "f16 twice"),
        (["--backend", "rocm"], "did you mean 'hip'"),
        (["--head-dim", "64"], "did you mean '--set head_dim=VALUE'"),
        (["--shrink_time=3"], "did you mean '--shrink-time'"),
    ],
)
def test_a_mistake_gets_the_nearest_name(words, text):
    if isinstance(words[-1], dict):
        Path("contract.json").write_text(json.dumps(words[1]))
        words = [words[0], "contract.json"]
    ran = program("run", *([] if "--backend" in words else ["--backend", "emu-cuda"]), *words)
    assert ran.returncode == 2 and text in ran.stderr, ran.stderr
