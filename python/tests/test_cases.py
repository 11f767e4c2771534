import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import attncheck
from attncheck._native import home

OPERATIONS = sorted(path.name for path in (home() / "share" / "golden").iterdir())


def attention_inputs(dtype=torch.bfloat16):
    q, k, v = torch.randn(3, 20, 2, 16, generator=torch.Generator().manual_seed(1)).to(dtype)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": [0, 20], "cu_seqlens_k": [0, 20]}


def by_hand(inputs):
    q, k, v = (inputs[name].double().transpose(0, 1) for name in "qkv")
    logits = q @ k.mT / 4
    return (logits.softmax(-1) @ v).transpose(0, 1), logits.logsumexp(-1).T


def test_the_reference_is_the_formula_in_float64():
    inputs = attention_inputs()
    solved = attncheck.reference("attention", inputs, {"softcap": None, "scale": np.float32(0.25)})
    torch.testing.assert_close((solved["out"], solved["lse"]), by_hand(inputs), atol=1e-12, rtol=0)


def test_the_bias_of_a_threshold_is_exact():
    fork = {
        "candidates": [[0, 0, 2]],
        "retrieve_index": [[0, 1, 2]],
        "next_token": [[1, -1, -1]],
        "next_sibling": [[-1, 2, -1]],
        "target_probs": np.float32([[[0.25, 0.5, 0.25], [1, 0, 0], [0, 0, 1]]]),
    }
    for threshold, bias, accepted in [(1, 0, 0.5), (0.8, 0.125, 0.625)]:
        found = attncheck.sampling_bias("verify_sampling", fork, {"steps": 1, "threshold_acc": threshold})
        assert found == [pytest.approx({"bias": bias, "first_token": bias, "accept_length": accepted})]
    with pytest.raises(ValueError, match="closes a cycle"):
        attncheck.sampling_bias("verify_sampling", {**fork, "next_sibling": [[-1, 2, 1]]}, {"steps": 1})


def test_assert_correct_tells_right_from_wrong():
    inputs = attention_inputs()
    out = by_hand(inputs)[0].bfloat16()
    attncheck.assert_correct("attention", inputs, {}, out)
    attncheck.assert_correct("attention", inputs, {"out_dtype": torch.float32}, by_hand(inputs)[0].float())
    with pytest.raises(AssertionError, match="out is f32"):
        attncheck.assert_correct("attention", inputs, {}, out.float())
    with pytest.raises(ValueError, match="did you mean 'causal'"):
        attncheck.assert_correct("attention", inputs, {"casual": True}, out)
    out[3, 1, 5] += 0.02
    with pytest.raises(AssertionError, match=r"out\[3,1,5\] is"):
        attncheck.assert_correct("attention", inputs, {}, {"out": out})


def test_a_named_contract_excuses_its_convention():
    inputs = attention_inputs()
    out, lse = by_hand(inputs)
    outputs = {"out": out.bfloat16(), "lse": (lse / np.log(2)).float()}
    attncheck.assert_correct("attention", inputs, {}, outputs, contract="flashinfer")
    with pytest.raises(AssertionError, match="lse"):
        attncheck.assert_correct("attention", inputs, {}, outputs)


@pytest.mark.parametrize("name", [path.stem for path in (home() / "share" / "contracts").iterdir()])
def test_named_contracts_fit_attention(name, command):
    assert command("gen", "--op", "attention", "--cases", 1, "--contract", name, "-o", ".").returncode == 0


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_every_bit_pattern_survives_the_trip(name):
    dtype = getattr(torch, name)
    integer = torch.int16 if dtype.itemsize == 2 else torch.uint8
    codes = torch.arange(1 << 16).to(integer).view(16, 256, 16).transpose(0, 1)  # NaNs too, and strided
    x = codes.view(dtype)
    inputs = {"q": x, "k": x, "v": x, "cu_seqlens_q": [0, 256], "cu_seqlens_k": [0, 256]}
    attncheck.save("torch.safetensors", "attention", inputs)
    case = attncheck.load("torch.safetensors", framework="numpy")
    assert case.inputs["q"].dtype == (np.float16 if name == "float16" else getattr(ml_dtypes, name))
    attncheck.save("numpy.safetensors", **vars(case))
    back = attncheck.load("numpy.safetensors").inputs["q"]
    assert back.dtype == dtype and torch.equal(back.view(integer), codes)


def test_the_command_judges_a_saved_case(command):
    inputs = attention_inputs()
    for causal, status in ((False, 0), (True, 1)):
        attncheck.save(
            "dump.safetensors", "attention", inputs, {"causal": causal}, by_hand(inputs)[0].bfloat16()
        )
        assert command("judge", "dump.safetensors").returncode == status


def test_a_bad_file_is_named():
    Path("short").write_bytes(b"abc")
    with pytest.raises(ValueError, match="short: truncated"):
        attncheck.load("short")


@pytest.mark.parametrize("op", OPERATIONS)
def test_the_reference_gives_the_golden_outputs(op):
    case = attncheck.load(min((home() / "share" / "golden" / op).iterdir()))
    solved = attncheck.reference(op, case.inputs, case.params)
    assert case.expected
    for name, stored in case.expected.items():
        torch.testing.assert_close(
            solved[name].double(), stored.double(), atol=1e-9, rtol=1e-9, equal_nan=True
        )


@pytest.mark.parametrize("framework", ["torch", "numpy"])
@pytest.mark.parametrize("op", OPERATIONS)
def test_our_own_kernels_pass_through_python(op, framework):
    report = attncheck.check(op, attncheck.backend("emu-cuda", op), cases=3, framework=framework)
    assert report.passed, report


@pytest.mark.parametrize("op", OPERATIONS)
def test_assert_correct_judges_every_operation(op):
    gen = [home() / "bin" / "attncheck", "gen", "--op", op, "--backend", "emu-hip", "--cases", "1", "-o", "."]
    subprocess.run(gen, check=True)
    case, kernel = (
        attncheck.load(f"{op}-1-0.safetensors", framework="numpy"),
        attncheck.backend("emu-hip", op),
    )
    outputs = kernel(case.inputs, case.params)
    attncheck.assert_correct(op, case.inputs, case.params, outputs, contract=kernel.contract)
    for output in outputs.values():
        output.view(np.uint8)[...] ^= 0x5A
    with pytest.raises(AssertionError):
        attncheck.assert_correct(op, case.inputs, case.params, outputs, contract=kernel.contract)


def test_an_input_that_was_updated_in_place_is_refused():
    inputs = {"cache": torch.zeros(2, 1), "source_slots": [0], "kept_slots": [1]}
    with pytest.raises(ValueError, match="needs a copy"):
        attncheck.assert_correct("move_kv", inputs, None, inputs["cache"])


def test_our_own_kernels_decline_what_they_lack():
    with pytest.raises(attncheck.Unsupported, match="dtype=f32"):
        attncheck.backend("emu-hip", "attention")(attention_inputs(torch.float32))
