"""Lets the kernels' own modules be imported from packages that were installed without their dependencies."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def module(name: str, **attributes: Any) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(attributes)


def unused(name: str, *attributes: str) -> None:
    """A module that a kernel's file imports for other work. Using one of its names is an error."""
    module(name, **{attribute: type(attribute, (), {"__new__": None}) for attribute in attributes})


def _root_of(engine: str) -> Path:
    if engine in sys.modules:
        return Path(sys.modules[engine].__path__[0])
    spec = importlib.util.find_spec(engine)
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(f"{engine} is not installed; ci/engines installs it")
    return Path(spec.submodule_search_locations[0])


def bare_packages(*names: str) -> None:
    """The packages and those above them, without their __init__.py, which import the whole engine."""
    engine = names[0].partition(".")[0]
    root = _root_of(engine)
    for parts in (name.split(".") for name in names):
        for depth in range(1, len(parts) + 1):
            if (package := ".".join(parts[:depth])) not in sys.modules:
                module(package, __path__=[str(root.joinpath(*parts[1:depth]))])
