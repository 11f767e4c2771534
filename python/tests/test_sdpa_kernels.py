"""Kernels with the signature of PyTorch's scaled_dot_product_attention."""

import shlex

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attncheck

SMALL = {"many_tiles": False}
TINY = {"lq": 5, "lk": 9, "head_dim": 8, "kv_heads": 2}


def bottom_right(a, b, c, is_causal=False):
    lq, lk = a.shape[2], b.shape[2]
    return sdpa(a, b, c, torch.ones(lq, lk, dtype=torch.bool).tril(lk - lq) if is_causal else None)


def test_pytorch_passes_on_every_kind_of_call():
    calls = []

    def recorded(*qkv, **keywords):
        calls.append((qkv[0], keywords))
        return sdpa(*qkv, **keywords)

    report = attncheck.check("sdpa", recorded, cases=100, settings=SMALL)
    assert report.passed and report.counts["pass"] >= 95, report
    assert {name for _, keywords in calls for name in keywords} == {
        "attn_mask",
        "is_causal",
        "scale",
        "enable_gqa",
    }
    masks = [(q, keywords["attn_mask"]) for q, keywords in calls if "attn_mask" in keywords]
    assert {mask.dtype for _, mask in masks} == {torch.bool, torch.float32, torch.float16, torch.bfloat16}
    for axis in range(3):
        assert {mask.shape[axis] == 1 for q, mask in masks if q.shape[axis] > 1} == {True, False}


def test_the_fixture_takes_pytorchs_own_function(check_kernel):
    assert check_kernel("sdpa", sdpa, cases=10).counts["pass"] >= 9


def test_a_failure_is_shrunk_explained_and_replayed(command):
    report = attncheck.check("sdpa", bottom_right, cases=1, settings={**TINY, "causal": True})
    failure = report.failures[0]
    assert failure.cause == "top-left" and "aligned bottom-right, not top-left" in failure.diagnosis
    assert "a batch of 1" in failure.case and failure.diagnosis.startswith("out[0,0,")
    assert attncheck.replay(failure.path, bottom_right).failures
    assert attncheck.replay(failure.path, sdpa).passed
    line = next(line for line in str(report).splitlines() if "attncheck replay" in line)
    ran = command(*shlex.split(line)[2:])
    assert ran.returncode == 1 and "bottom-right" in ran.stdout, ran.stdout


def test_the_fixture_replays_an_sdpa_case(pytester, pytestconfig):
    path = (
        attncheck.check("sdpa", bottom_right, cases=1, settings={**TINY, "causal": True}, shrink_time=0)
        .failures[0]
        .path.absolute()
    )
    test = pytester.makepyfile(
        f"""
        from {__name__} import bottom_right

        def test_mine(check_kernel):
            check_kernel("sdpa", bottom_right)
        """
    )
    installed = pytestconfig.pluginmanager.has_plugin("attncheck")
    plugin = [] if installed else ["-p", "pytest_attncheck"]
    result = pytester.runpytest(test, *plugin, f"--attncheck-replay={path}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*aligned bottom-right, not top-left*"])


def test_a_bug_that_needs_two_requests_is_found():
    def first_mask(q, k, v, attn_mask=None):
        return sdpa(q, k, v, None if attn_mask is None else attn_mask[:1])

    failure = attncheck.check("sdpa", first_mask, cases=3, settings={**TINY, "bias": True}).failures[0]
    assert failure.cause == "mask" and "a batch of 2" in failure.case


@pytest.mark.parametrize("kind", ["custom_mask", "bias"])
def test_a_kernel_that_ignores_its_masks_row_stride_fails_on_strided_cases(kind):
    def packed_rows(q, k, v, attn_mask):
        *outer, row, last = attn_mask.stride()
        return sdpa(q, k, v, attn_mask.as_strided(attn_mask.shape, (*outer, min(row, k.shape[2]), last)))

    def run(strided):
        settings = {**TINY, kind: True, "strided": strided}
        return attncheck.check("sdpa", packed_rows, cases=8, settings=settings, shrink_time=0)

    assert run(strided=False).passed and run(strided=True).failures


def test_what_a_kernel_lacks_is_left_out():
    @attncheck.kernel("sdpa", framework="numpy", contract={"supports": {"dtype": "f32", "strided": False}})
    def plain(q, k, v, scale):
        assert q.flags.c_contiguous and v.flags.c_contiguous
        x = q @ k.swapaxes(2, 3) * np.float32(scale)
        p = np.exp(x - x.max(-1, keepdims=True))
        return p / p.sum(-1, keepdims=True) @ v

    assert attncheck.check("sdpa", plain, cases=15, settings=SMALL).passed

    def unmasked(q, k, v, **keywords):
        assert "attn_mask" not in keywords
        return sdpa(q, k, v, **keywords)

    report = attncheck.check(
        "sdpa", unmasked, cases=15, settings=SMALL, contract={"supports": {"attn_mask": False}}
    )
    assert report.passed and report.coverage["causal"] > 0 and "custom_mask" not in report.coverage


def test_the_command_line_knows_an_sdpa_kernel_by_its_signature(command):
    ran = command(
        "run", "--backend", "torch.nn.functional:scaled_dot_product_attention", "--cases", 5, "--jobs", 1
    )
    assert ran.returncode == 0, ran.stdout


def test_misfitting_functions_are_named():
    with pytest.raises(TypeError, match=r"an SDPA kernel takes q, k, v .* takes \(inputs, params\)"):
        attncheck.check("sdpa", lambda inputs, params: None)
    with pytest.warns(UserWarning, match="causal of <lambda> is not tested"):
        report = attncheck.check("sdpa", lambda q, k, v, causal=False: (q, k), cases=1, shrink_time=0)
    assert "returned a tuple, but must return a tensor of [B,H,Lq,Dv]" in report.failures[0].diagnosis
