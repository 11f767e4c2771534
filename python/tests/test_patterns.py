"""The diagnosis of bugs for which there is no hypothesis: what the kernel used, and when it fails."""

import functools

import numpy as np
import pytest
import slips

import attncheck

PATTERNS = [
    (slips.attention, "causal by blocks of 4", "causal-offset", "also sees key"),
    (slips.attention, "table row shared by two requests", "wrong-keys", "reads "),
    (slips.attention, "K offset wraps at 8", "wrong-keys", "i % 8"),
    (slips.attention, "prefix not capped", "softcap", "softcap is misapplied"),
    (slips.attention, "sink of the KV head", "wrong-sink", "sinks[i / group]"),
    (slips.mla_decode, "rotary part left out", "stops-early", "is read only"),
    (slips.write_kv_cache, "padding is stored", "stray-write", "changes"),
    (slips.write_kv_cache, "token index wraps", "wrong-index", "k[i % 32,:,:] is copied"),
    (slips.write_kv_cache, "page size taken as 16", "misplaced-output", "keeps its old contents"),
    (slips.write_kv_cache, "tail of a vector lost", "unwritten", "a store to a cache is skipped"),
    (slips.kv_indices, "start only in the first block", "wrong-index", "comes from req_to_token["),
    (slips.pad_sequences, "pads with ones", "wrong-padding", "in place of 0"),
    (slips.quantize, "another floor", "clamp", "scales lacks its floor"),
    (slips.quantize, "truncates", "rounding-mode", "toward zero"),
    (slips.quantize, "scales by column", "misplaced-output", "axes 0 and 1 swapped"),
    (slips.topk, "sign bit masked", "sign", "logits loses its sign"),
    (slips.index_logits, "16 heads", "stops-early", "first 16 entries"),
    (slips.verify_chain, "last token if none passes", "fallback", "just under 1"),
]


def diagnosed(kernel, slip, folder):
    return slips.first_failure(kernel, slip, folder, shrink_time=120)  # so that no clock cuts it short


@pytest.mark.parametrize(("kernel", "slip", "cause", "words"), PATTERNS, ids=[row[1] for row in PATTERNS])
def test_a_pattern_is_named(kernel, slip, cause, words, tmp_path):
    failure = diagnosed(kernel, slip, tmp_path)
    assert failure.cause == cause and words in failure.diagnosis, failure.diagnosis


def test_a_slip_that_fits_no_pattern_gets_no_cause(tmp_path):
    assert diagnosed(slips.quantize, "amax of one warp", tmp_path).cause == ""


def test_an_argument_that_is_rounded_is_not_said_to_be_ignored(tmp_path):
    kernel = functools.partial(slips.kv_indices, slip="start rounded down to 4")
    contract = {"supports": {"far_offsets": False}}
    report = attncheck.check(
        "kv_indices", kernel, contract=contract, framework="numpy", cases=4, out=tmp_path
    )
    assert report.failures[0].cause == "wrong-index", report


def test_a_wrong_step_between_rows_of_a_mask_is_not_called_a_transposition(tmp_path):
    def kernel(inputs, params):
        row, column = np.divmod(np.arange(inputs["custom_mask"].size), params["mask_stride"])
        mask = inputs["custom_mask"][row * inputs["cu_seqlens_k"][1] + column]
        right = attncheck.reference("attention", inputs | {"custom_mask": mask}, params)
        return right["out"].astype(np.float32)

    sizes = {"batch": 1, "lq": 8, "lk": 1, "head_dim": 8, "lq_above_lk": True, "empty_rows": "any"}
    mask = {"custom_mask": True, "mask_stride": 3, "poisoned_keys": "none"}
    contract = attncheck.contract("plain-attention", supports=slips.PLAIN | slips.F32 | sizes | mask)
    report = attncheck.check("attention", kernel, contract=contract, framework="numpy", cases=3, out=tmp_path)
    assert "stepped by the number of keys" in report.failures[0].diagnosis, report


def test_the_boundaries_stand_in_place_of_the_passing_changes(tmp_path):
    said = diagnosed(slips.attention, "padding joins from 16 queries", tmp_path).diagnosis
    assert "where lk is not a multiple of 16 (" in said and "from lq 16 (" in said, said
    assert "passes:" not in said


@pytest.mark.parametrize("seed", range(1, 6))
def test_no_boundary_is_claimed_where_the_size_below_fails_at_times(seed, tmp_path):
    failure = slips.first_failure(
        slips.merge_states, "from 4 states, and at times with 3", tmp_path, seed=seed, shrink_time=120
    )
    assert "from states 4" not in failure.diagnosis, failure.diagnosis


def test_no_boundary_is_claimed_that_larger_sizes_refute(tmp_path):
    said = diagnosed(slips.merge_states, "odd state left out", tmp_path).diagnosis
    assert "where states is not a multiple of 2" in said and "from states" not in said, said
