"""The rules that an engine follows on the host, between its kernels.

The "Engine rules" sections of docs/operations state them. Bad input raises ValueError or TypeError, and
changes nothing.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from attncheck._native import ask
from attncheck._tensors import Bits, Tensor, framework_of

__all__ = ["DraftInput", "DraftRequest", "SlotPool", "chunk_rows", "simulated_length", "use_cascade"]

Integers = Sequence[int] | Tensor

_LONGEST_LIST = 2**22  # above real use; a mistaken range() would otherwise fill the memory
_COMMITTED = ("tokens", "accept_length", "new_seq_lens", "finished", "free_mask")


def _scalar(name: str, value: Any, types: tuple[type, ...], wanted: str) -> Any:
    """Python's own value for a scalar, or for a tensor of one element. A flag is not a number."""
    if hasattr(value, "shape") and not isinstance(value, type):
        if math.prod(value.shape) != 1:
            raise TypeError(f"{name} has shape {list(value.shape)}, but must be {wanted}")
        value = value.item()
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        raise TypeError(f"{name} has type {type(value).__name__}, but must be {wanted}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} does not fit in int64")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} is {value}, but must be finite")
    return value


def _integers(**values: Any) -> dict[str, Any]:
    return {name: _scalar(name, value, (int,), "an integer") for name, value in values.items()}


def _flags(**values: Any) -> dict[str, Any]:
    return {name: _scalar(name, value, (bool,), "True or False") for name, value in values.items()}


def _list(name: str, values: Integers) -> list[int]:
    if hasattr(values, "shape") and not isinstance(values, type):
        tensor: Tensor = values
        if len(tensor.shape) != 1:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have one axis")
        values = tensor[: _LONGEST_LIST + 1].tolist()
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise TypeError(f"{name} has type {type(values).__name__}, but must be a list or tensor of integers")
    entries = list(itertools.islice(values, _LONGEST_LIST + 1))
    if len(entries) > _LONGEST_LIST:
        raise ValueError(f"{name} has more than {_LONGEST_LIST} entries")
    return [_scalar(f"{name}[{i}]", entry, (int,), "an integer") for i, entry in enumerate(entries)]


def use_cascade(
    *,
    common_prefix_len: int,
    query_lens: Integers,
    heads: int,
    kv_heads: int,
    multiprocessors: int,
    alibi: bool = False,
    sliding_window: bool = False,
    local_attention: bool = False,
    context_parallel: bool = False,
) -> bool:
    """Whether an engine should choose `cascade_attention` over `attention` for this batch."""
    sizes = _integers(
        common_prefix_len=common_prefix_len, heads=heads, kv_heads=kv_heads, multiprocessors=multiprocessors
    )
    flags = _flags(
        alibi=alibi,
        sliding_window=sliding_window,
        local_attention=local_attention,
        context_parallel=context_parallel,
    )
    lengths = _list("query_lens", query_lens)
    return bool(ask("engine_rule", rule="use_cascade", query_lens=lengths, **sizes, **flags).result)


def chunk_rows(*, tokens: int, keys: int, free_bytes: int, total_bytes: int) -> int:
    """How many of `tokens` rows the indexer scores at a time against `keys` keys, or 0 for all at once."""
    sizes = _integers(tokens=tokens, keys=keys, free_bytes=free_bytes, total_bytes=total_bytes)
    return int(ask("engine_rule", rule="chunk_rows", **sizes).result)


def simulated_length(
    *, mean: float, steps: int, seed: int, method: Literal["normal", "matching_mean"] = "normal"
) -> int:
    """For benchmarks: one emitted length, from 1 to `steps` + 1. The same seed gives the same length."""
    reply = ask(
        "engine_rule",
        rule="simulated_length",
        method=_scalar("method", method, (str,), "a string"),
        mean=_scalar("mean", mean, (int, float), "a number"),
        **_integers(steps=steps, seed=seed),
    )
    return int(reply.result)


class SlotPool:
    """The pages of a cache, handed out by slot and taken back whole."""

    def __init__(self, *, pages: int, page_size: int) -> None:
        self._pool = ask("open_slot_pool", **_integers(pages=pages, page_size=page_size))
        self._lock = threading.Lock()  # ctypes releases the GIL

    def _ask(self, rule: str, **request: Any) -> Any:
        with self._lock:
            return self._pool.ask("ask_slot_pool", rule=rule, **request).result

    @property
    def free_pages(self) -> int:
        return int(self._ask("free_pages"))

    def allocate(self, *, seq_lens: Integers, last_slots: Integers, count: int) -> list[int]:
        """The slots of the next `count` positions of each request, which is `cache_loc` [B·count].

        `last_slots[b]` is the slot of position `seq_lens[b] - 1`, and is read only if its page has room.
        """
        lists = {"seq_lens": _list("seq_lens", seq_lens), "last_slots": _list("last_slots", last_slots)}
        return list(self._ask("allocate", **lists, **_integers(count=count)))

    def release(self, slots: Integers) -> None:
        """Frees the pages of these slots. Each page's first slot must be among them."""
        self._ask("release", slots=_list("slots", slots))


@dataclass(frozen=True, eq=False)
class DraftRequest:
    """Token i follows position `first_position` + i, at which the target had the state `hidden[i]`."""

    id: int
    first_position: int
    tokens: list[int]
    hidden: Tensor  # [tokens,E]


class _DraftCall:
    """One call that returns a DraftInput. The library reads the tensors in this object's memory."""

    def __init__(self) -> None:
        self._kept: list[Bits] = []
        self._given: dict[str, Tensor] = {}

    def tensors(self, **tensors: Tensor) -> dict[str, Any]:
        bits = {name: Bits.of(name, tensor) for name, tensor in tensors.items()}
        self._kept += bits.values()
        self._given.setdefault("hidden", tensors["hidden"])
        return {name: one.message() for name, one in bits.items()}

    def requests(self, name: str, draft: DraftInput) -> list[dict[str, Any]]:
        if not isinstance(draft, DraftInput):
            raise TypeError(f"{name} has type {type(draft).__name__}, but must be a DraftInput")
        if not all(isinstance(request, DraftRequest) for request in draft.requests):
            raise TypeError(f"each request of {name} must be a DraftRequest")
        return [
            {
                **_integers(id=request.id, first_position=request.first_position),
                "tokens": _list("tokens", request.tokens),
                "tensors": self.tensors(hidden=request.hidden),
            }
            for request in draft.requests
        ]

    def ask(self, rule: str, **request: Any) -> DraftInput:
        reply = ask("engine_rule", rule=rule, **request)
        arrays = framework_of(self._given, on_host=True)
        return DraftInput(
            [
                DraftRequest(
                    r["id"], r["first_position"], r["tokens"], **arrays.tensors_of(r["tensors"], reply)
                )
                for r in reply.result
            ]
        )


@dataclass(frozen=True, eq=False)
class DraftInput:
    """What the draft model is to read next. Hidden states are copies on the host, with their bits kept."""

    requests: list[DraftRequest] = field(default_factory=list)

    @staticmethod
    def after_prefill(*, id: int, prompt: Integers, sampled: int, hidden: Tensor) -> DraftInput:
        """The prompt without its first token, and then the sampled one. `hidden` is [prompt,E]."""
        call = _DraftCall()
        return call.ask(
            "after_prefill",
            prompt=_list("prompt", prompt),
            tensors=call.tensors(hidden=hidden),
            **_integers(id=id, sampled=sampled),
        )

    @staticmethod
    def after_commit(
        *, ids: Integers, accept_index: Tensor, committed: Mapping[str, Tensor], hidden: Tensor
    ) -> DraftInput:
        """The emitted tokens of the requests that go on.

        `committed` holds the outputs of `commit` for this `accept_index`, and `hidden` is [B·n,E].
        """
        if not isinstance(committed, Mapping):
            raise TypeError(f"committed has type {type(committed).__name__}, but must be a dict of outputs")
        if missing := [name for name in _COMMITTED if name not in committed]:
            raise ValueError(f"committed lacks these outputs of commit: {', '.join(missing)}")
        call = _DraftCall()
        outputs = {name: committed[name] for name in _COMMITTED}
        tensors = call.tensors(accept_index=accept_index, hidden=hidden, **outputs)
        return call.ask("after_commit", ids=_list("ids", ids), tensors=tensors)

    def filtered(self, ids: Integers) -> DraftInput:
        """These requests, in this order."""
        call = _DraftCall()
        return call.ask("filtered", requests=call.requests("this input", self), ids=_list("ids", ids))

    def merged(self, later: DraftInput) -> DraftInput:
        """These requests, and then those of `later`."""
        call = _DraftCall()
        requests = call.requests("this input", self)
        return call.ask("merged", requests=requests, later=call.requests("later", later))
