"""The named contracts, on models of each library's habits, and how `attncheck.contract` merges."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import pytest
import torch

import attncheck


@dataclass
class Model:
    """Attention over ragged keys with one KV head. It is exact but for the habits that are on."""

    empty: float = -math.inf
    no_keys: float | None = None
    base: float = math.e
    heads_first: bool = False
    alibi: str = "distance"
    split: int = 0
    scales_query: bool = False
    late_descale: bool = False
    truncates: bool = False

    def rounded(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.truncates:
            x = (x.float().view(torch.int32) & ~0xFFFF).view(torch.float32)
        return x.to(dtype).double()

    def bias(self, lq: int, lk: int, looks_only_back: bool) -> torch.Tensor:
        i, j = torch.arange(lq)[:, None], torch.arange(lk)
        if self.alibi == "index_difference":
            return j - i
        return j if self.alibi == "key_position" and looks_only_back else -(i + lk - lq - j).abs()

    def __call__(self, inputs: dict[str, torch.Tensor], params: dict[str, Any]) -> dict[str, torch.Tensor]:
        q, cu_q, cu_k = inputs["q"], inputs["cu_seqlens_q"].tolist(), inputs["cu_seqlens_k"].tolist()
        k_descale, v_descale = (float(inputs.get(f"{name}_descale", 1)) for name in "kv")
        out = torch.zeros_like(q)
        lse = torch.full(q.shape[:2], self.empty if cu_k[-1] or self.no_keys is None else self.no_keys)
        for b in range(len(cu_q) - 1):
            rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
            lq, lk = rows.stop - rows.start, keys.stop - keys.start
            if lq * lk == 0:
                continue
            k, v = (inputs[name][keys, 0].double() for name in "kv")
            scaled = q[rows].transpose(0, 1).double() * params["scale"]
            x = (scaled.to(q.dtype).double() if self.scales_query else scaled) @ k.T * k_descale
            left, right = params["window_left"], 0 if params["causal"] else params["window_right"]
            if "alibi_slopes" in inputs:
                x += inputs["alibi_slopes"].double()[:, None, None] * self.bias(lq, lk, left < 0 == right)
            ahead = torch.arange(lk) - torch.arange(lk - lq, lk)[:, None]
            x = x.masked_fill(((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0)), -math.inf)
            total = x.logsumexp(-1, keepdim=True)
            o = torch.zeros_like(scaled)
            for part, values in zip(x.split(self.split or lk, -1), v.split(self.split or lk), strict=True):
                weights = (part - part.amax(-1, keepdim=True)).exp().nan_to_num()
                partial = (
                    self.rounded(weights, q.dtype) @ values / weights.sum(-1, keepdim=True)
                ).nan_to_num(0)
                share = (part.logsumexp(-1, keepdim=True) - total).exp().nan_to_num()
                o += share * (self.rounded(partial, q.dtype) if self.split else partial)
            o = (self.rounded(o, q.dtype) if self.late_descale else o) * v_descale
            out[rows] = self.rounded(o, q.dtype).transpose(0, 1)
            lse[rows] = (total[..., 0].T / math.log(self.base)).nan_to_num(neginf=self.empty)
        return {"out": out, "lse": lse.T if self.heads_first else lse}


SMALL = {
    **dict.fromkeys(["dtype", "kv_dtype"], "bf16"),
    **dict.fromkeys(
        ["other_out_dtype", "unequal_head_dims", "far_offsets", "descale", "alibi", "sinks"], False
    ),
    **dict.fromkeys(["window_left", "window_right", "softcap", "custom_mask", "positions"], False),
    "form": "ragged",
    "batch": {"min": 1, "max": 2},
    "lq": {"min": 1, "max": 8},
    "lk": {"min": 1, "max": 400},
    "kv_heads": 1,
    "group": {"max": 4},
    "head_dim": 64,
    "calls": "once",
}
HT: dict[str, Any] = {"heads_first": True}

# A contract, a model with a habit of its library, the cases that show it, and the contract without it.
HABITS = [
    ("flashinfer", Model(base=2, split=64), {"lk": 300}, {"arithmetic": {"partials": "f32"}}),
    (
        "flashinfer",
        Model(base=2, split=64, late_descale=True),
        {"kv_dtype": "e4m3fn", "descale": "tensor"},
        {"arithmetic": {"partials": "f32"}},
    ),
    *(
        (
            "flashinfer",
            Model(base=2, alibi="index_difference"),
            {"alibi": "head", "causal": causal},
            {"conventions": {"alibi_lse": "distance"}},
        )
        for causal in (True, False)
    ),
    (
        "flash-attn-2",
        Model(empty=math.inf, alibi="key_position", **HT),
        {"alibi": "head", "causal": False, "window_right": [-1, 0]},
        {"conventions": {"alibi_lse": "distance"}},
    ),
    (
        "flash-attn-3",
        Model(no_keys=math.inf, **HT),
        {"lk": [0, 3]},
        {"conventions": {"no_keys_lse": "empty"}},
    ),
    ("aiter", Model(empty=0.0), {"causal": True, "lk": 3}, {"conventions": {"empty_lse": "-inf"}}),
    ("aiter-ck", Model(truncates=True, **HT), {}, {"arithmetic": {"truncated": []}}),
    (
        "aiter-paged-decode",
        Model(scales_query=True),
        {"lq": 1},
        {"arithmetic": {"query": "none", "kv": "none"}},
    ),
]


def counts(model: Model, contract: dict[str, Any], folder: Any) -> dict[str, int]:
    return dict(
        attncheck.check("attention", model, contract=contract, cases=40, shrink_time=0, out=folder).counts
    )


@pytest.mark.parametrize(("name", "model", "supports", "without"), HABITS)
def test_a_named_contract_allows_its_librarys_habit(name, model, supports, without, tmp_path):
    contract = attncheck.contract(name, supports=SMALL | supports)
    allowed = counts(model, contract, tmp_path)
    assert allowed["fail"] == allowed["skip"] == 0
    assert allowed["pass"] >= 30  # with a rounded query, logits near -60,000 decide nothing
    assert counts(model, attncheck.contract(contract, **without), tmp_path)["fail"] > 0


@pytest.mark.parametrize(
    ("name", "model", "supports"),
    [
        ("flash-attn-3", Model(empty=math.inf, **HT), {"causal": True, "lk": 3}),
        ("flash-attn-3", Model(truncates=True, **HT), {}),
        ("flash-attn-2", Model(empty=math.inf, split=64, **HT), {"lk": 300}),
        ("flashinfer", Model(base=2, alibi="key_position"), {"alibi": "head", "causal": True}),
    ],
)
def test_a_named_contract_does_not_allow_another_librarys(name, model, supports, tmp_path):
    assert counts(model, attncheck.contract(name, supports=SMALL | supports), tmp_path)["fail"] > 0


@pytest.mark.parametrize(
    "name",
    [
        "flash-attn-2",
        "flash-attn-3",
        "flashinfer",
        "flashmla",
        "flashmla-v4",
        "flashmla-v41",
        "aiter",
        "aiter-ck",
        "aiter-paged-decode",
        "aiter-paged-attention",
    ],
)
def test_a_named_contract_has_cases_of_each_of_its_operations(name, command):
    for op in attncheck.contract(name)["operations"]:
        ran = command("gen", "--op", op, "--cases", 2, "--contract", name, "-o", op)
        assert ran.returncode == 0, ran.stdout


def adds_a_mask(inputs: dict[str, torch.Tensor], params: dict[str, Any]) -> torch.Tensor:
    """One request of `attention` or `mla_decode`, with -10,000 added to the logits of masked keys."""
    q = inputs["q"].double()
    if "kv_cache" in inputs:
        length = int(inputs["seq_lens"][0])
        k = inputs["kv_cache"][inputs["block_table"][0, :length].long(), 0].double()
        v = k[:, : params["latent_dim"]]
    else:
        k, v = (inputs[name][: int(inputs["cu_seqlens_k"][1]), 0].double() for name in "kv")
    hidden = inputs["custom_mask"].view(len(q), 1, len(k)) == 0
    return ((q @ k.T * params["scale"] - 10_000 * hidden).softmax(-1) @ v).to(inputs["q"].dtype)


@pytest.mark.parametrize(
    ("op", "base", "own"),
    [
        ("attention", "plain-attention", {"kv_heads": 1}),
        ("mla_decode", None, {"form": "block_table", "page_size": 1, "split_q": False, "omits": ["lse"]}),
    ],
)
def test_a_finite_additive_mask_hides_masked_keys(op, base, own, tmp_path):
    supports = {
        **dict.fromkeys(["dtype", "kv_dtype"], ("f16", "bf16")),
        **dict.fromkeys(["other_out_dtype", "padding", "empty_rows", "far_offsets", "long_context"], False),
        "batch": 1,
        "lq": {"min": 1, "max": 3},
        "custom_mask": True,
    }
    contract = attncheck.contract(base, supports=supports | own)
    report = attncheck.check(op, adds_a_mask, contract=contract, cases=40, shrink_time=0, out=tmp_path)
    assert report.counts["pass"] == 40, report


def test_a_field_displaces_its_values_for_one_operation_or_type():
    base = {
        "arithmetic": {"by_dtype": {"fp8": {"partials": "bf16", "accumulator_bits": 14}}},
        "operations": {"attention": {"supports": {"dtype": "f16", "sinks": False}}},
    }
    merged = attncheck.contract(
        base,
        operations={"attention": {"supports": {"lq": 1}}},
        supports={"dtype": "bf16", "lq": 2},
        arithmetic={"partials": "f32", "by_dtype": {"fp8": {"merges": 2}}},
    )
    assert merged == {
        "supports": {"dtype": "bf16", "lq": 2},
        "arithmetic": {"partials": "f32", "by_dtype": {"fp8": {"accumulator_bits": 14, "merges": 2}}},
        "operations": {"attention": {"supports": {"sinks": False, "lq": 1}}},
    }
    assert base["operations"] == {"attention": {"supports": {"dtype": "f16", "sinks": False}}}
    with pytest.raises(ValueError, match="by_dtype is 'f16'"):
        attncheck.contract(arithmetic={"by_dtype": "f16"})


def test_a_field_for_all_of_fp8_displaces_those_for_its_types():
    base = {
        "arithmetic": {"by_dtype": {"e4m3fn": {"accumulator_bits": 14, "partials": "bf16"}}},
        "operations": {"attention": {"arithmetic": {"by_dtype": {"fp8": {"accumulator_bits": 13}}}}},
    }
    assert attncheck.contract(base, arithmetic={"by_dtype": {"fp8": {"accumulator_bits": 24}}}) == {
        "arithmetic": {"by_dtype": {"e4m3fn": {"partials": "bf16"}, "fp8": {"accumulator_bits": 24}}},
        "operations": {"attention": {"arithmetic": {"by_dtype": {"fp8": {}}}}},
    }
