"""python -m attncheck._worker FILE_OR_MODULE FUNCTION[,OPTION...] EMULATION

Only the attncheck program starts it.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import signal
import sys
from pathlib import Path
from types import ModuleType

from attncheck._contracts import contract_text
from attncheck._emulation import Card, emulated
from attncheck._kernel import Kernel, describe, resolve_check, run_kernel
from attncheck._native import Unsupported, ask
from attncheck._sdpa import SDPA
from attncheck._tensors import Framework

_SOCKET = 3


class _BadName(Exception):
    """--backend names something that is not there."""


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve()
    if not path.is_file():
        raise _BadName(f"there is no file {source}")
    sys.path.insert(0, str(path.parent))  # as for a script
    name = path.stem if path.stem not in sys.modules else f"_attncheck_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _open(source: str, text: str, card: Card | None) -> tuple[Kernel, Framework]:
    name, *pairs = text.split(",")
    if not name:
        raise _BadName(f"name the function, as in {source}:my_kernel")
    options = dict(pair.partition("=")[::2] for pair in pairs)
    for unknown in options.keys() - {"framework", "device", "signature"}:
        raise _BadName(
            f"unknown option '{unknown}'; expected framework=NAME, device=NAME or signature={SDPA}"
        )
    if options.get("signature", SDPA) != SDPA:
        raise _BadName(f"signature is '{options['signature']}', but can only be {SDPA}")
    module = _import(source)
    if not hasattr(module, name):
        raise _BadName(f"{source} has no '{name}'")
    function = getattr(module, name)
    _, kernel, _ = resolve_check(options.get("signature", "attention"), function, None)
    return kernel, kernel.open_framework(options.get("framework"), options.get("device"), card)


def main(source: str, text: str, emulation: str) -> None:
    os.set_inheritable(_SOCKET, False)  # or a compiler that outlives a crash would hide it
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.argv = [source]
    with contextlib.ExitStack() as stack:
        _serve(source, text, emulation, stack)


def _serve(source: str, text: str, emulation: str, stack: contextlib.ExitStack) -> None:
    try:
        card = stack.enter_context(emulated(emulation or None))  # a module may ask about it as it is imported
        kernel, framework = _open(source, text, card)
        contract = contract_text(kernel.whole_contract()) or "{}"
    except Unsupported as error:
        ask("refuse", no_device=True, message=str(error))
    except _BadName as error:
        ask("refuse", no_device=False, message=str(error))
    except Exception as error:
        ask("refuse", no_device=False, message=describe(error, str(Path(source).resolve())))
    else:
        run_kernel(
            "serve", kernel, framework, card, op=kernel.op or "", contract=contract, on_host=framework.on_host
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
