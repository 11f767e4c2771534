"""One call of dense attention, judged as cases of `attention`. A large call is cut into several."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck._cases import verdict_on
from attncheck._contracts import ContractLike, contract
from attncheck._native import Undecided, Unsupported
from attncheck._tensors import Bits

# Of one case. The judge holds about 8 bytes for each number of q, K, V and `out`, and 4 for a mask's entry.
_MOST_NUMBERS = 1 << 24


@dataclass(frozen=True)
class _Part:
    """Some heads of some neighbouring entries of the batch."""

    outer: tuple[int, ...]  # the index in all batch axes but the last
    requests: range  # in the last
    heads: range

    def of(self, bits: Bits, heads: range | None = None) -> NDArray[Any]:
        heads = heads or self.heads
        rows = bits.array[self.outer][self.requests.start : self.requests.stop]
        part: NDArray[Any] = rows[:, heads.start : heads.stop]
        return part


@dataclass
class DenseCall:
    """Its tensors are views, broadcast to the same batch axes. Those are `...`, and there is at least one."""

    title: str
    summary: str  # the call, in its caller's words
    layout: (
        str  # the caller's axes of `out`, after those that `_Part.outer` indexes: "bhi", "bih", "hi" or "i"
    )
    out: Bits  # [..., H, Lq, Dv]
    q: Bits  # [..., H, Lq, D]
    k: Bits  # [..., Hk, Lk, D]
    v: Bits  # [..., Hv, Lk, Dv]
    params: dict[str, Any] = field(default_factory=dict)
    mask: Bits | None = None  # [..., H, Lq, Lk]: flags, or a bias
    alibi_slopes: Bits | None = None  # [..., H]
    lse: Bits | None = None  # [..., H, Lq]

    def __post_init__(self) -> None:
        *self._outer, self._batch, self._heads, self._lq, _ = self.out.array.shape
        self._lk = self.k.array.shape[-2]
        self._kv_heads = math.lcm(self.k.array.shape[-3], self.v.array.shape[-3])

    @property
    def _has_head_mask(self) -> bool:
        return self.mask is not None and self._heads > 1 and self.mask.array.strides[-3] != 0

    def _parts(self) -> Iterator[_Part]:
        group = self._heads // self._kv_heads
        width = self.q.array.shape[-1] + self.v.array.shape[-1]
        mask = 0 if self.mask is None else self._lq * self._lk // 2
        of_head = self._lq * width + (mask if self._has_head_mask else 0)
        of_group = group * of_head + self._lk * width
        requests = max(1, _MOST_NUMBERS // (self._kv_heads * of_group + mask))
        heads = _MOST_NUMBERS // of_group * group
        if heads == 0:  # then a part of one group, which still has one KV head
            fitting = range(1, min(group, max(1, _MOST_NUMBERS // of_head)) + 1)
            heads = max(count for count in fitting if group % count == 0)
        for outer in np.ndindex(*self._outer):
            for b in range(0, self._batch, requests):
                for h in range(0, self._heads, heads):
                    yield _Part(
                        outer, range(self._batch)[b : b + requests], range(self._heads)[h : h + heads]
                    )

    def _packed(self, bits: Bits, part: _Part) -> Bits:
        """[b, h, i, ...] as [b * i, h, ...]."""
        rows = part.of(bits).swapaxes(1, 2)
        return Bits(bits.dtype, rows.reshape(len(part.requests) * self._lq, *rows.shape[2:]))

    def _packed_keys(self, bits: Bits, part: _Part) -> Bits:
        group, own = self._heads // self._kv_heads, bits.array.shape[-3]
        heads = np.arange(part.heads[0] // group, part.heads[-1] // group + 1) * own // self._kv_heads
        rows = part.of(bits, range(own))[:, heads].swapaxes(1, 2)
        return Bits(bits.dtype, rows.reshape(len(part.requests) * self._lk, *rows.shape[2:]))

    def _inputs(self, part: _Part) -> dict[str, Any]:
        offsets = np.arange(len(part.requests) + 1)
        inputs = {
            "q": self._packed(self.q, part),
            "k": self._packed_keys(self.k, part),
            "v": self._packed_keys(self.v, part),
            "cu_seqlens_q": offsets * self._lq,
            "cu_seqlens_k": offsets * self._lk,
        }
        if self.alibi_slopes is not None:
            inputs["alibi_slopes"] = Bits(self.alibi_slopes.dtype, part.of(self.alibi_slopes))
        if self.mask is not None:
            rows = part.of(self.mask, part.heads if self._has_head_mask else range(1)).swapaxes(0, 1)
            rows = rows.reshape(len(rows), rows[0].size)
            if self.mask.dtype != "bool":
                inputs["bias"] = Bits(self.mask.dtype, rows)
            else:
                inputs["custom_mask"] = Bits("bool", rows if self._has_head_mask else rows[0])
        return inputs

    def _case(self, part: _Part) -> tuple[dict[str, Any], dict[str, Any], dict[str, Bits]]:
        axes = {"b": f"b+{part.requests[0]}", "h": f"h+{part.heads[0]}", "i": "i"}
        params = {
            **self.params,
            "out_dtype": self.out.dtype,
            "axes": ",".join([*map(str, part.outer), *(axes[letter] for letter in self.layout)]),
        }
        outputs = {"out": self._packed(self.out, part)}
        if self.lse is not None:
            outputs["lse"] = self._packed(self.lse, part)
        return self._inputs(part), params, outputs

    def cases(self) -> Iterator[tuple[dict[str, Any], dict[str, Any], dict[str, Bits]]]:
        """The inputs, parameters and outputs of each part."""
        return map(self._case, self._parts() if self.out.array.size else ())

    @staticmethod
    def terms(given: ContractLike | None) -> dict[str, Any]:
        """The call itself says where its LSE's axes and its causal mask lie."""
        return contract(given, conventions={"lse_layout": "TH", "causal": "bottom_right"})

    def _text(self, heading: str, label: str, verdict: Mapping[str, Any], part: _Part) -> str:
        lines = {"call": self.summary, label: verdict["detail"]}
        if verdict["outcome"] == "fail" and (part.outer or part.of(self.out).size < self.out.array.size):
            spans = {"b": part.requests, "h": part.heads, "i": range(self._lq)}
            index = [*map(str, part.outer), *(f"{spans[x].start}:{spans[x].stop}" for x in self.layout)]
            lines["part"] = f"that is of out[{','.join(index)}], the first part that fails"
        lines |= {name: verdict["diagnosis"][name] for name in ("likely", "unsure")}
        body = "".join(f"\n  {name:<7} {line}" for name, line in lines.items() if line)
        return f"{heading}  {self.title}{body}".replace("custom_mask", "attn_mask")

    def assert_correct(self, given: ContractLike | None) -> None:
        """As in one case, each entry of the batch must be decided, in one of its heads at least."""
        __tracebackhide__ = True  # for pytest
        if self.out.array.size == 0:
            return
        terms = self.terms(given)
        decided = set()
        weak = []
        for part in self._parts():
            verdict = verdict_on("attention", *self._case(part), terms)
            if verdict["outcome"] == "fail":
                raise AssertionError(self._text("FAIL", "wrong", verdict, part))
            if verdict["outcome"] == "skip":
                raise Unsupported(verdict["detail"])
            if verdict["outcome"] == "weak":
                weak.append((part, verdict))
            else:
                decided.add((part.outer, part.requests))
        for part, verdict in weak:
            if (part.outer, part.requests) not in decided and not (decided and verdict["only_hidden_rows"]):
                raise Undecided(self._text("WEAK", "note", verdict, part))
