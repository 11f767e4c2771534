"""Contracts as users give them: a dict, JSON text, a file, or the name of one of ours."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

from attncheck._native import ask

ContractLike = Mapping[str, Any] | str | os.PathLike[str]


def contract(base: ContractLike | None = None, /, **sections: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` as a dict, with the fields in `sections` put in place of its own.

    For example, `contract("flashinfer", supports={"dtype": "bf16"})`.
    """
    merged: dict[str, Any]
    if base is None or isinstance(base, Mapping):
        merged = copy.deepcopy(dict(base or {}))
    elif isinstance(base, str) and base.lstrip().startswith("{"):
        merged = json.loads(base)
    else:
        merged = ask("read_contract", name=os.fspath(base)).result
    for name, fields in sections.items():
        merged[name] = {**merged.get(name, {}), **fields}
    return merged


def contract_text(given: ContractLike | None) -> str:
    """Empty if there is none."""
    return "" if given is None else json.dumps(contract(given))
