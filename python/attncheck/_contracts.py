"""Contracts as users give them: a dict, JSON text, a file, or the name of one of ours."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping
from typing import Any

from attncheck._native import ask
from attncheck._tensors import plain_value

ContractLike = Mapping[str, Any] | str | os.PathLike[str]

_BY_TYPE = ("by_dtype", "by_kv_dtype")
_FP8 = ("e4m3fn", "e4m3fnuz", "e5m2")


def _plain(name: str, value: Any) -> Any:
    """A copy that JSON can hold."""
    if isinstance(value, Mapping):
        return {key: _plain(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(name, item) for item in value]
    return plain_value(name, value)


def _part(holder: dict[str, Any], name: str) -> dict[str, Any]:
    """The object under `name`, which is added if it is missing."""
    part = holder.setdefault(name, {})
    if not isinstance(part, dict):
        raise ValueError(f"{name} is {part!r} in the contract, but must be a mapping")
    return part


def _parts(holder: dict[str, Any], name: str) -> dict[str, dict[str, Any]]:
    """The objects in the table `name`, if there is one."""
    table = _part(holder, name) if name in holder else {}
    return {key: _part(table, key) for key in table}


def _drop(section: dict[str, Any], field: str) -> None:
    section.pop(field, None)
    for table in _BY_TYPE:
        for own in _parts(section, table).values():
            own.pop(field, None)


def _drop_for_type(section: dict[str, Any], table: str, dtype: str, field: str) -> None:
    for name, own in _parts(section, table).items():
        if name == dtype or (dtype == "fp8" and name in _FP8):
            own.pop(field, None)


def _replace(target: dict[str, Any], sections: dict[str, Any]) -> None:
    """A new field also displaces what `target` says of it for one operation or type, which would win."""
    for name in [name for name in sections if name != "operations"]:
        fields, section = _part(sections, name), _part(target, name)
        narrower = [_part(own, name) for own in _parts(target, "operations").values() if name in own]
        for field in [field for field in fields if field not in _BY_TYPE]:
            for holder in (section, *narrower):
                _drop(holder, field)
            section[field] = fields[field]
        for table in _BY_TYPE:
            for dtype, own in sorted(_parts(fields, table).items(), key=lambda entry: entry[0] != "fp8"):
                for holder, field in itertools.product((section, *narrower), own):
                    _drop_for_type(holder, table, dtype, field)
                _part(_part(section, table), dtype).update(own)
    for op, own in _parts(sections, "operations").items():
        _replace(_part(_part(target, "operations"), op), own)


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
    _replace(merged, _plain("the contract", sections))
    return merged


def contract_text(given: ContractLike | None) -> str:
    """Empty if there is none."""
    return "" if given is None else json.dumps(contract(given))
