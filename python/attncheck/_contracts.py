"""Contracts as users give them: a dict, JSON text, a file, or the name of one of ours."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from attncheck._native import ask
from attncheck._tensors import plain_value

ContractLike = Mapping[str, Any] | str | os.PathLike[str]


def _plain(name: str, value: Any) -> Any:
    """A copy that JSON can hold."""
    if isinstance(value, Mapping):
        return {key: _plain(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(name, item) for item in value]
    return plain_value(name, value)


def contract(base: ContractLike | None = None, /, **sections: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` as a dict, with the fields in `sections` put in place of its own.

    For example, `contract("flashinfer", supports={"dtype": "bf16"})`.
    """
    merged: dict[str, Any]
    if base is None or isinstance(base, Mapping):
        merged = _plain("the contract", base or {})
    elif isinstance(base, str) and base.lstrip().startswith("{"):
        merged = json.loads(base)
    else:
        merged = ask("read_contract", name=os.fspath(base)).result
    for name, fields in sections.items():
        merged[name] = {**merged.get(name, {}), **_plain(name, fields)}
    return merged


def contract_text(given: ContractLike | None) -> str:
    """Empty if there is none."""
    return "" if given is None else json.dumps(contract(given))
