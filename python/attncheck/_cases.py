"""Single cases that the user makes: solving, judging, saving and loading them."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attncheck._contracts import ContractLike, contract, contract_text
from attncheck._kernel import Kernel, named_outputs
from attncheck._native import Undecided, Unsupported, ask
from attncheck._tensors import Bits, Tensor, framework_named, framework_of, plain_value

Tensors = Mapping[str, Tensor]
Params = Mapping[str, Any]


@dataclass
class Case:
    """What a case file holds. `save(path, **vars(case))` writes it again."""

    op: str
    inputs: dict[str, Tensor]
    params: dict[str, Any]
    actual: dict[str, Tensor]  # a kernel's outputs
    expected: dict[str, Tensor]  # the reference's
    contract: dict[str, Any] | None
    placement: dict[str, Any] | None


class _Request:
    """A case for the library, which reads the tensors in this object's memory."""

    def __init__(
        self, op: str, inputs: Tensors, params: Params | None, contract: ContractLike | None
    ) -> None:
        self._kept: list[Bits] = []
        plain = {
            name: plain_value(name, value) for name, value in (params or {}).items() if value is not None
        }
        self.fields: dict[str, Any] = {"op": op, "params": plain, "contract": contract_text(contract)}
        self.add("inputs", _bits_of(inputs))

    def add(self, group: str, tensors: Mapping[str, Bits]) -> None:
        self._kept += tensors.values()
        self.fields[group] = {name: bits.message() for name, bits in tensors.items()}

    def add_actual(self, outputs: Tensors | Tensor) -> None:
        wanted = ask("outputs", **self.fields).result
        required = [name for name, output in wanted.items() if not output["optional"]]
        given = _bits_of(named_outputs(outputs, list(wanted), required))
        self.add(
            "actual",
            {
                name: bits.as_output(name, wanted[name]["dtype"], wanted[name]["shape"])
                for name, bits in given.items()
            },
        )


def _bits_of(tensors: Tensors) -> dict[str, Bits]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must come in a dict, by name, not in a {type(tensors).__name__}")
    return {name: Bits.of(name, tensor) for name, tensor in tensors.items() if tensor is not None}


def reference(op: str, inputs: Tensors, params: Params | None = None) -> dict[str, Tensor]:
    """The reference's outputs, on the host and in the inputs' framework. Real numbers are float64."""
    request = _Request(op, inputs, params, None)
    reply = ask("reference", **request.fields)
    return framework_of(inputs, on_host=True).tensors_of(reply.result, reply)


def sampling_bias(op: str, inputs: Tensors, params: Params | None = None) -> list[dict[str, float]]:
    """How far `verify_sampling` or `verify_chain` departs from the target, exactly. It needs no coins.

    For each request: `bias` and `first_token`, which are total variations, and the mean `accept_length`.
    """
    request = _Request(op, inputs, params, None)
    return list(ask("sampling_bias", **request.fields).result)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    if hasattr(a, "data_ptr") and hasattr(b, "data_ptr"):
        return bool(a.numel() > 0 and a.data_ptr() == b.data_ptr())
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


def verdict_on(
    op: str, inputs: Tensors, params: Params | None, outputs: Tensors | Tensor, contract: ContractLike | None
) -> dict[str, Any]:
    """The library's verdict and diagnosis, as `harness/python/message.cpp` writes them."""
    request = _Request(op, inputs, params, contract)
    for name, tensor in inputs.items():
        if _same_memory(tensor, outputs.get(name) if isinstance(outputs, Mapping) else outputs):
            raise ValueError(f"{name} is updated in place, so `inputs` needs a copy from before the call")
    request.add_actual(outputs)
    return dict(ask("judge", **request.fields).result)


def assert_correct(
    op: str,
    inputs: Tensors,
    params: Params | None,
    outputs: Tensors | Tensor,
    *,
    contract: ContractLike | None = None,
) -> None:
    """Raises AssertionError unless `outputs` are right, within the bound that the contract gives.

    If a wrong output could have passed too, the error is Undecided. Raises Unsupported if the contract's
    conventions give the case another meaning, and ValueError if the case is not valid.
    """
    __tracebackhide__ = True  # for pytest
    verdict = verdict_on(op, inputs, params, outputs, contract)
    if verdict["outcome"] == "fail":
        raise AssertionError(verdict["text"].rstrip())
    if verdict["outcome"] == "skip":
        raise Unsupported(verdict["detail"])
    if verdict["outcome"] == "weak":
        raise Undecided(verdict["text"].rstrip())


def save(
    path: str | os.PathLike[str],
    op: str,
    inputs: Tensors,
    params: Params | None = None,
    actual: Tensors | Tensor | None = None,
    *,
    expected: Tensors | None = None,
    contract: ContractLike | None = None,
    placement: Mapping[str, Any] | None = None,
) -> None:
    """Writes a case file. With `actual`, a kernel's outputs, `attncheck judge` can judge it.

    It replaces a case that it wrote at `path`, but raises ValueError for any other.
    """
    request = _Request(op, inputs, params, contract)
    if actual is not None and not (isinstance(actual, Mapping) and not actual):
        request.add_actual(actual)
    request.add("expected", _bits_of(expected or {}))
    ask("save", path=os.fspath(path), placement=json.dumps(placement) if placement else "", **request.fields)


def load(path: str | os.PathLike[str], *, framework: str | None = None, device: Any = None) -> Case:
    """Reads a case file. Its tensors are compact, whatever its placement says."""
    arrays = framework_named(framework, device)
    reply = ask("load", path=os.fspath(path))
    fields = reply.result
    for group in ("inputs", "actual", "expected"):
        fields[group] = arrays.tensors_of(fields[group], reply)
    for name in ("contract", "placement"):
        fields[name] = json.loads(fields[name]) if fields[name] else None
    reply.result = None  # or the tensors and their owner would form a cycle
    return Case(**fields)


def backend(name: str, op: str) -> Kernel:
    """One of attncheck's own kernels as a function of `(inputs, params)`, which returns its outputs.

    It runs in a worker process, on copies. Raises Unsupported if the backend's device is not here.
    """
    worker = ask("open_backend", name=name, op=op)
    lock = threading.Lock()

    def run(inputs: Tensors, params: Params | None = None) -> dict[str, Tensor]:
        request = _Request(op, inputs, params, worker.result)
        with lock:
            reply = worker.ask("call_backend", **request.fields)
        if reply.result["outcome"] != "pass":
            raise (Unsupported if reply.result["outcome"] == "skip" else RuntimeError)(reply.result["detail"])
        return framework_of(inputs, on_host=False).tensors_of(reply.result["outputs"], reply)

    run.__name__ = name
    own = contract(worker.result, supports={"far_offsets": False})  # a copy would fill the gap
    return Kernel(run, op, own, address=name)
