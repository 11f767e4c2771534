"""The `supports` that a run suggests for a kernel that refuses cases."""

import json
import subprocess
from pathlib import Path

import merges
import pytest
import torch
from served import CONTRACT, WINDOWED, attend, config_file

import attncheck

ROOT = Path(__file__).parents[2]
SMALL = {
    "dtype": "f32",
    "states": {"max": 8},
    "tokens": {"max": 8},
    "heads": {"max": 4},
    "far_offsets": False,
}
WIDTHS = {**SMALL, "head_dim_v": {"max": 64}}


def advice():
    return json.loads(Path("run.json").read_text())["operations"][0].get("advice")


def check(kernel, supports=WIDTHS, op="merge_states", framework="numpy", **options):
    """The search ends when it has its answer, so the time only keeps a slow machine from cutting it short."""
    options = {"cases": 60, "shrink_time": 120, "json": "run.json", **options}
    return attncheck.check(op, kernel, contract={"supports": supports}, framework=framework, **options)


def refusing(test, otherwise=merges.bare):
    def kernel(inputs, params):
        assert not test(*inputs["outs"].shape)
        return otherwise(inputs, params)

    return kernel


@pytest.mark.parametrize(
    ("refuses", "limits", "unchecked"),
    [
        (lambda s, t, h, d: s != 2, {"states": 2}, "states other than 2"),
        (lambda s, t, h, d: d > 40, {"head_dim_v": {"max": 40}}, "head_dim_v above 40"),
        (
            lambda s, t, h, d: d % 16 or s < 2,
            {"head_dim_v": {"max": 64, "multiple_of": 16}, "states": {"min": 2, "max": 8}},
            "states below 2; head_dim_v not a multiple of 16",
        ),
    ],
)
def test_the_advice_is_the_widest_and_the_run_still_fails(refuses, limits, unchecked):
    report = check(refusing(refuses))
    given = advice()
    assert given == {"supports": {**WIDTHS, **limits}, "unchecked": unchecked}
    assert not report.passed and f"NOT CHECKED: {unchecked}" in str(report)
    assert check(refusing(refuses), given["supports"], seed=2).passed


def test_a_kernel_that_refuses_every_case_of_the_run():
    def narrow(inputs, params):
        q = inputs["q"]
        assert q.dtype == torch.bfloat16 and params["out_dtype"] == "bf16"
        assert inputs["k_cache"].dtype == q.dtype and "block_table" in inputs
        assert q.shape[2] == inputs["v_cache"].shape[3] == 16
        assert not params["softcap"] and params["window_left"] < 0 and "sinks" not in inputs
        exact = attncheck.reference("attention", inputs, params)
        return {"out": exact["out"].bfloat16(), "lse": exact["lse"].float()}

    small = {"batch": {"max": 2}, "lq": {"max": 2}, "lk": {"max": 20}, "kv_heads": 1, "group": 1}
    small |= {"head_dim": {"max": 32}, "head_dim_v": {"max": 32}, "page_size": 4, "far_offsets": False}
    report = check(narrow, small, "attention", "torch", cases=10)
    assert report.counts["fail"] == 10
    supports = advice()["supports"]
    assert (supports["dtype"], supports["form"], supports["head_dim"]) == ("bf16", "block_table", 16)
    assert not {"causal", "window_right", "alibi", "custom_mask", "layout", "strided"} & set(supports)
    assert check(narrow, supports, "attention", "torch", seed=2).passed


def test_with_a_model_it_asks_from_the_layers_that_the_kernel_takes():
    def global_only(inputs, params):
        assert "k" in inputs
        assert inputs["q"].dtype == inputs["k"].dtype == torch.float32 and params["out_dtype"] == "f32"
        assert params["window_left"] < 0
        assert "custom_mask" not in inputs and "positions" not in inputs
        return attend(inputs, params)

    small = {"batch": {"max": 2}, "lq": {"max": 2}, "lk": {"max": 20}, "far_offsets": False}
    model = config_file(WINDOWED)
    check(global_only, small, "attention", "torch", model=model)
    supports = advice()["supports"]
    assert supports["window_left"] is False and "remain" not in advice()["unchecked"]
    assert check(global_only, supports, "attention", "torch", model=model, seed=2).passed


def test_with_shapes_it_finds_a_limit_on_the_lengths():
    def decode_only(inputs, params):
        assert (inputs["cu_seqlens_q"][1:] - inputs["cu_seqlens_q"][:-1] == 1).all()
        return attend(inputs, params)

    Path("shapes.csv").write_text("q_len,kv_len\n1,9\n4,9\n1,5\n7,20\n")
    small = CONTRACT["supports"] | {
        "batch": {"max": 2},
        "lk": {"max": 20},
        "head_dim": 8,
        "kv_heads": 1,
        "group": 1,
    }
    check(decode_only, small, "attention", shapes="shapes.csv")
    supports = advice()["supports"]
    assert {name for name in supports if supports[name] != small.get(name)} == {"lq"}
    assert check(decode_only, supports, "attention", shapes="shapes.csv").passed


def spoiled_if(test):
    def kernel(inputs, params):
        outputs = merges.bare(inputs, params)
        return {**outputs, "out": outputs["out"] + test(*inputs["outs"].shape)}

    return kernel


def many_wide_states(s, t, h, d):
    return s > 2 and d >= 32


@pytest.mark.parametrize(
    ("is_wrong", "limit"),
    [
        (lambda s, t, h, d: s > 2, {"head_dim_v": {"max": 31}}),
        (lambda s, t, h, d: d >= 32, {"states": [1, 2]}),
    ],
)
def test_of_two_ways_to_avoid_a_refusal_it_takes_the_one_that_keeps_the_wrong_answers(is_wrong, limit):
    kernel = refusing(many_wide_states, spoiled_if(is_wrong))
    check(kernel)
    supports = advice()["supports"]
    assert supports == {**WIDTHS, **limit}
    assert {failure.kind for failure in check(kernel, supports, shrink_time=0).failures} == {"wrong"}


def test_errors_remain_if_leaving_them_out_would_hide_wrong_answers():
    wrong = refusing(many_wide_states, spoiled_if(lambda s, t, h, d: True))
    check(wrong)
    assert advice() is None

    def with_few_heads(inputs, params):
        assert inputs["outs"].shape[2] <= 2
        return wrong(inputs, params)

    check(with_few_heads)
    assert advice()["supports"] == {**WIDTHS, "heads": [1, 2]}
    assert "Some errors remain" in advice()["unchecked"]


def test_an_error_that_no_check_raised_is_marked_as_a_possible_bug():
    def two_tiles(inputs, params):
        [0, 1][(inputs["outs"].shape[3] - 1) // 16]
        return merges.bare(inputs, params)

    check(refusing(lambda s, t, h, d: s != 2, two_tiles))
    marked = advice()["unchecked"].partition("These may be BUGS, and not limits: ")[2]
    assert marked.startswith("head_dim_v above 32 gave IndexError") and "states" not in marked


def test_the_advice_says_that_wrong_answers_lie_among_the_refusals():
    check(refusing(lambda s, t, h, d: s != 2, spoiled_if(lambda s, t, h, d: d > 8)))
    assert "The kernel also FAILS on cases that it takes, such as case " in advice()["unchecked"]


def test_an_error_that_depends_on_the_values_is_not_left_out():
    def overflows(inputs, params):
        finite = inputs["lses"][abs(inputs["lses"]) < 1e30]
        assert (abs(finite) < 1000).all()
        return merges.bare(inputs, params)

    assert not check(overflows, {**WIDTHS, "empty_states": False}).passed
    assert advice() is None


def counted(kernel, calls, interrupt_after=None):
    def counting(inputs, params):
        calls.append(1)
        if len(calls) == interrupt_after:
            raise KeyboardInterrupt
        return kernel(inputs, params)

    return counting


def test_it_makes_no_call_without_a_new_refusal():
    once = {**WIDTHS, "calls": "once"}
    entry = {"op": "merge_states", "reason": "planted", "kind": "error", "when": {}}
    Path("known.json").write_text(json.dumps({"known_failures": [entry]}))
    for kernel, options in [
        (merges.bare, {}),
        (merges.raises, {"known_failures": "known.json"}),
        (merges.raises, {"shrink_time": 0}),
    ]:
        calls = []
        check(counted(kernel, calls), once, **options)
        assert len(calls) == 60 and advice() is None


def test_an_interrupt_ends_the_search():
    calls, again = [], []
    check(counted(merges.raises, calls))
    with pytest.raises(KeyboardInterrupt):
        check(counted(merges.raises, again, interrupt_after=len(calls) - 10))
    assert len(again) == len(calls) - 10


LIBRARY = r"""
#include <attncheck/backend.h>
#include <stdlib.h>
#define ATTNCHECK_ABORT (abort(), ATTNCHECK_OK)
static int has_faulted;
static const char* contract(const char* op) {
  return strcmp(op, "merge_states") ? NULL : "{\"supports\": {\"tokens\": 2, \"heads\": [1, 2]}}";
}
static attncheck_status synchronize(char* message) { return has_faulted ? ATTNCHECK_ERROR : ATTNCHECK_OK; }
static attncheck_status run(const attncheck_call* call, char* message) {
  const int is_wide = attncheck_find_tensor(call->inputs, "outs")->shape[2] > 1;
  has_faulted = is_wide && FAULTS;
  return is_wide ? STATUS : ATTNCHECK_OK;
}
const attncheck_backend* attncheck_get_backend(void) {
  static const attncheck_backend backend = {.size = sizeof backend, .abi_version = ATTNCHECK_ABI_VERSION,
      .device = ATTNCHECK_CPU, .contract = contract, .run = run, .synchronize = synchronize};
  return &backend;
}
"""


@pytest.mark.parametrize(
    ("status", "faults", "is_refusal"),
    [
        ("ERROR", 0, True),
        ("ERROR", 1, False),
        ("OK", 1, False),
        ("INVALID_ACCESS", 0, False),
        ("ABORT", 0, False),
    ],
)
def test_a_librarys_error_is_a_refusal_only_if_its_device_is_sound(command, status, faults, is_refusal):
    Path("mine.c").write_text(LIBRARY)
    defines = [f"-DSTATUS=ATTNCHECK_{status}", f"-DFAULTS={faults}"]
    subprocess.run(["cc", "-shared", "-fPIC", "-I", ROOT / "include", *defines, "mine.c", "-o", "mine.so"])
    ran = command("run", "--backend", "./mine.so", "--cases", 4, "--shrink-time", 60, "--json", "run.json")
    assert ran.returncode == 1, ran.stdout
    assert (advice() or {}).get("unchecked", "").split(".")[0] == ("heads other than 1" if is_refusal else "")


def test_a_fault_in_an_emulated_kernel_is_not_a_refusal(command):
    """With several KV heads the launcher refuses, and with a group of heads the kernel traps."""
    source = (ROOT / "examples" / "tutorial" / "decode.cu").read_text()
    for line, before in [
        ("  float top =", "if (a.heads > a.kv_heads) __trap();"),
        ("  const dim3 grid", "if (arguments.kv_heads > 1) return ATTNCHECK_ERROR;"),
    ]:
        assert line in source
        source = source.replace(line, before + line)
    Path("mine.cu").write_text(source)
    flags = ["-shared", "-Xcompiler", "-fPIC", "-cudart", "shared", "-arch=sm_80", "-I", ROOT / "include"]
    subprocess.run(["nvcc", *flags, "mine.cu", "-o", "mine.so"], check=True)
    options = ["--set", "lk=3,batch=1,group=1,2,far_offsets=0", "--cases", 40, "--shrink-time", 60]
    ran = command("run", "--backend", "./mine.so", "--emulate", "sm_80", *options, "--json", "run.json")
    assert "trap" in ran.stdout and advice()["unchecked"].startswith("kv_heads other than 1. "), ran.stdout
