"""The recorder and baselines know the bytes of every form of index cache."""

import pytest

import attncheck

_SMALL = {"form": "paged", "heads": 2, "head_dim": 64, "long_context": False, "lq": 2, "lk": 600}
_FORMS = [{"mxfp4": True, "ratio": 4}, {"plain_cache": True, "ratio": 3}, {"layout": "shuffled"}]


@pytest.mark.parametrize(
    ("op", "settings"),
    [*(("index_logits", _SMALL | form) for form in _FORMS), ("write_index_cache", {"mxfp4": True})],
)
def test_a_recorded_call_keeps_its_verdict(op, settings):
    recorder = attncheck.record(op, only_failures=True)
    report = attncheck.check(op, recorder(attncheck.backend("emu-cuda", op)), cases=4, settings=settings)
    assert not report.failures and not recorder.errors and not recorder.paths
    assert recorder.counts["pass"] >= report.counts["pass"] > 0


@pytest.mark.parametrize("form", [*_FORMS, {"mxfp4": True, "form": "ragged"}])
def test_a_baseline_stores_every_case(form, tmp_path):
    kernel = attncheck.backend("emu-cuda", "index_logits")
    options = {"cases": 3, "settings": _SMALL | form, "baseline": tmp_path / "base.json"}
    attncheck.check("index_logits", kernel, update_baseline=True, **options)
    assert attncheck.check("index_logits", kernel, **options).counts["pass"] == 3
