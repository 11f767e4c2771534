"""The summary's count of the pairs of features and size classes that a run met."""

import json

import slips

import attncheck


def test_a_pair_that_cases_are_drawn_with_but_cannot_have_is_not_missing(tmp_path):
    """A single token can neither be cut into calls nor be run apart from its batch."""
    supports = slips.SUPPORTS[slips.topk] | {"k": 4, "tokens": [1, 2], "length": {"max": 40}}
    contract = {"supports": supports, "promises": {"chunk_invariant": True}}
    path = tmp_path / "run.json"
    attncheck.check(
        "topk", slips.topk, contract=contract, framework="numpy", cases=100, out=tmp_path, json=path
    )
    combinations = json.loads(path.read_text())["operations"][0]["combinations"]
    assert combinations["pairs"]["covered"] == combinations["pairs"]["allowed"], combinations["missing"]
