"""Settings and contracts as users give them. A contract is a dict, JSON text, a file, or one of our names."""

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
        return _by_type(name, value) if name in _BY_TYPE else {k: _plain(k, v) for k, v in value.items()}
    if isinstance(value, set | frozenset):  # whose order, and so the cases, would differ between processes
        return sorted((_plain(name, item) for item in value), key=lambda item: (isinstance(item, str), item))
    if isinstance(value, list | tuple | range):
        return [_plain(name, item) for item in value]
    if not isinstance(value, type) and getattr(value, "ndim", None) == 1 and hasattr(value, "tolist"):
        return _plain(name, value.tolist())
    if type(value).__module__.startswith("triton.") and type(value).__name__ == "dtype":
        return str(value)
    return plain_value(name, value)


def _by_type(name: str, table: Mapping[Any, Any]) -> dict[str, Any]:
    """With our name for each type, so that two spellings of it meet when contracts are merged."""
    ours: dict[str, Any] = {}
    for key, own in table.items():
        dtype = ask("type_key", typed=str(_plain(f"a key of {name}", key))).result
        if dtype in ours:
            raise ValueError(f"{name} has {dtype} twice, in two spellings")
        ours[dtype] = _plain(dtype, own)
    return ours


def setting_text(name: str, value: Any) -> str:
    """As `--set` takes it. The value may be a list, a tuple, a set or an array."""
    if isinstance(value, list | tuple):
        value = ["None" if item is None else item for item in value]
    plain = _plain(name, "None" if value is None else value)
    items = plain if isinstance(plain, list) else [plain]
    if any(isinstance(item, list | dict) for item in items):
        raise ValueError(f"{name} is {value!r}, but must be a value or a list of values")
    return f"{name}=" + ",".join(item if isinstance(item, str) else json.dumps(item) for item in items)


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
        merged = dict(base or {})
    elif isinstance(base, str) and base.lstrip().startswith("{"):
        merged = json.loads(base)
    else:
        merged = ask("read_contract", name=os.fspath(base)).result
    merged = _plain("the contract", merged)
    _replace(merged, _plain("the contract", sections))
    return merged


def contract_text(given: ContractLike | None) -> str:
    """Empty if there is none."""
    return "" if given is None else json.dumps(contract(given))
