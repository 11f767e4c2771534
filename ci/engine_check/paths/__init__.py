"""Real kernels of current models' paths. Each module whose name ends in `_checks` lists some in CHECKS."""

from __future__ import annotations

from importlib import import_module
from pkgutil import iter_modules

from engine_check.check import Check

CHECKS: dict[str, Check] = {
    name: check
    for found in iter_modules(__path__)
    if found.name.endswith("_checks")
    for name, check in import_module(f"{__name__}.{found.name}").CHECKS.items()
}
