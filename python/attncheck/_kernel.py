"""A Python function as a kernel, and how it is run on the library's calls."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

from attncheck._contracts import ContractLike
from attncheck._emulation import Card
from attncheck._native import Reply, Unsupported, ask, ask_with_callback
from attncheck._sdpa import SDPA, SdpaCaller, looks_like_sdpa, may_be_sdpa, sdpa_contract
from attncheck._tensors import Bits, Framework, Tensor, View, bits_in, framework_named, memory_of

Function = Callable[..., Any]
_LONGEST_MESSAGE = 1000


class Kernel:
    """A function, with what it says of itself. Calling this calls the function."""

    def __init__(
        self,
        function: Function,
        op: str | None = None,
        contract: ContractLike | None = None,
        framework: str | None = None,
        device: Any = None,
        address: str | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"a kernel must be a function, but this is a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.is_sdpa = op == SDPA
        self.run: Function = SdpaCaller(function) if self.is_sdpa else function  # on a case's tensors
        self.takes_outputs = not self.is_sdpa and self._takes_outputs()
        self.op = "attention" if self.is_sdpa else op
        self.contract = contract
        self.framework = framework
        self.device = device
        self.address = address or _address_of(function)  # its name on the command line, if it has one

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def whole_contract(self, given: ContractLike | None = None) -> ContractLike | None:
        """`given`, or else its own. For an SDPA kernel, those say only where it differs from PyTorch's."""
        given = self.contract if given is None else given
        return sdpa_contract(self.function, given) if self.is_sdpa else given

    def _takes_outputs(self) -> bool:
        try:
            signature = inspect.signature(self.function)
        except ValueError:  # an extension module's function
            return False
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        named = [p for p in signature.parameters.values() if p.kind in kinds]
        takes = len(named) > 2 and (named[2].default is named[2].empty or named[2].name == "outputs")
        try:
            signature.bind(*range(3 if takes else 2))
        except TypeError:
            usual, own = "(inputs, params) or (inputs, params, outputs)", ", ".join(signature.parameters)
            raise TypeError(f"a kernel takes {usual}, but {self.name} takes ({own})") from None
        return takes

    def open_framework(self, framework: str | None, device: Any, card: Card | None) -> Framework:
        """An emulated card's memory is the host's."""
        name = framework or self.framework
        if card is None:
            return framework_named(name, self.device if device is None else device)
        if name not in (None, "torch"):
            raise ValueError(f"framework is {name!r}, but an emulated kernel takes torch's tensors")
        return framework_named("torch")


def kernel(
    op: str, *, contract: ContractLike | None = None, framework: str | None = None, device: Any = None
) -> Callable[[Function], Kernel]:
    """Marks a function with its operation and its defaults, for `check` and for `--backend FILE.py:NAME`.

    The operation "sdpa" marks a function with the signature of PyTorch's `scaled_dot_product_attention`.
    """
    if not isinstance(op, str):
        raise TypeError('name the operation, as in @attncheck.kernel("attention")')
    return lambda function: Kernel(function, op, contract, framework, device)


def as_kernel(function: Function) -> Kernel:
    return function if isinstance(function, Kernel) else Kernel(function)


def resolve_check(
    op: str, function: Function, contract: ContractLike | None
) -> tuple[str, Kernel, ContractLike | None]:
    """The operation, kernel and contract to run. They differ from those given only for an SDPA kernel."""
    if not isinstance(function, Kernel) and (op == SDPA or (op == "attention" and looks_like_sdpa(function))):
        marked = Kernel(function, SDPA)
        if marked.address is not None and not looks_like_sdpa(function):
            marked.address += f",signature={SDPA}"
    else:
        marked = as_kernel(function)
    if not marked.is_sdpa:
        return op, marked, contract
    return "attention" if op == SDPA else op, marked, marked.whole_contract(contract)


def resolve_replay(
    path: str, function: Function, contract: ContractLike | None
) -> tuple[Kernel, ContractLike | None]:
    """Likewise for a saved case. If that is dense, any function of three tensors is an SDPA kernel."""
    is_sdpa = (
        not isinstance(function, Kernel)
        and may_be_sdpa(function)
        and "axes" in ask("load", path=path).result["params"]
    )
    marked = Kernel(function, SDPA) if is_sdpa else as_kernel(function)
    if not marked.is_sdpa or (contract is None and marked.contract is None):
        return marked, contract
    return marked, marked.whole_contract(contract)


def _address_of(function: Function) -> str | None:
    name = getattr(function, "__qualname__", "")
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if not name.isidentifier() or module is None or not file or not file.endswith(".py"):
        return None
    return f"{module.__name__ if '.' in module.__name__ else os.path.relpath(file)}:{name}"


def describe(error: Exception, file: str | None) -> str:
    """One line: the exception, and the last place in `file` that it passed, or else where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if frame.filename == file), frames[-1])
    text = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_MESSAGE].removesuffix(":")
    return _as_unicode(f"{text} ({os.path.basename(frame.filename)}, line {frame.lineno})")


def _as_unicode(text: str) -> str:
    """A message may quote a file name or a compiler's output that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


class _Placed:
    """One allocation of a call, with its guard bands. An output may lie in that of an input."""

    def __init__(self, view: View, reply: Reply, framework: Framework) -> None:
        self.ranges = view["ranges"]
        self.host = memory_of(view, reply)
        self.memory = framework.upload(self.host, self.ranges)


class _Call:
    def __init__(self, reply: Reply, framework: Framework) -> None:
        self._framework = framework
        self._params = reply.result["params"]
        self._optional = reply.result["optional"]
        self._views: dict[str, View] = reply.result["tensors"]
        self._placed = {
            name: _Placed(view, reply, framework)
            for name, view in self._views.items()
            if view["holder"] == name
        }
        tensors = {
            name: framework.tensor_in(self._placed[view["holder"]].memory, view)
            for name, view in self._views.items()
        }
        self._outputs = {name: tensor for name, tensor in tensors.items() if self._views[name]["output"]}
        self._inputs = {name: tensor for name, tensor in tensors.items() if self._views[name]["input"]}

    def run(self, kernel: Kernel) -> dict[str, Any]:
        """Returns how the call ended, for the library."""
        arguments = [dict(self._inputs), self._params, dict(self._outputs)]
        self._framework.synchronize()
        start = time.perf_counter()
        returned = kernel.run(*arguments[: 3 if kernel.takes_outputs else 2])
        self._framework.synchronize()
        seconds = time.perf_counter() - start
        for placed in self._placed.values():
            self._framework.download(placed.memory, placed.host, placed.ranges)
        try:
            return {"seconds": seconds, "omitted": self._keep(returned, kernel.takes_outputs)}
        except (AssertionError, ValueError) as error:
            return {"error": f"of what the kernel returned, {error}"}

    def _keep(self, returned: Any, takes_outputs: bool) -> list[str]:
        """Copies what the kernel returned to the outputs, and lists the optional ones that it left out."""
        # If it returns nothing, it has written the outputs that lie in its inputs.
        fresh = [
            name
            for name in self._outputs
            if name not in self._inputs and (name in self._placed or returned is not None)
        ]
        if takes_outputs and not isinstance(returned, Mapping):
            return []
        needed = [name for name in self._outputs if name not in self._optional]
        written = [name for name in self._outputs if takes_outputs or name not in fresh]
        given = named_outputs(returned, list(self._outputs), needed, written)
        for name, tensor in given.items():
            if tensor is not self._outputs[name]:
                view = self._views[name]
                bits = Bits.of(name, tensor).as_output(name, view["dtype"], view["shape"])
                bits_in(self._placed[view["holder"]].host, view)[...] = bits.array
        return [] if takes_outputs else [name for name in fresh if name not in given]


def named_outputs(
    returned: Any, known: list[str], required: list[str], written: Collection[str] = ()
) -> dict[str, Tensor]:
    """If one output is required, a bare tensor is that one. Those `written` in place may be absent."""
    if not isinstance(returned, Mapping):
        if returned is not None and (len(required) != 1 or not hasattr(returned, "dtype")):
            raise ValueError(f"the outputs must be a dict with {required}, not a {type(returned).__name__}")
        returned = {} if returned is None else {required[0]: returned}
    given = {name: tensor for name, tensor in returned.items() if tensor is not None}
    for name in given:
        if name not in known:
            raise ValueError(f"{name!r} is not among the outputs, {known}")
    for name in required:
        if name not in given and name not in written:
            raise ValueError(f"the output {name!r} is missing")
    return given


def _device_error(framework: Framework) -> RuntimeError | None:
    """After an illegal address, a GPU fails every call that the process makes."""
    try:
        framework.synchronize()
    except RuntimeError as error:
        return error
    return None


def run_kernel(
    action: str, kernel: Kernel, framework: Framework, card: Card | None, /, **request: Any
) -> Any:
    """Asks the library for an action, runs the kernel on each call that it makes, and returns its result."""
    file = getattr(getattr(inspect.unwrap(kernel.function), "__code__", None), "co_filename", None)

    def answer(pending: int) -> None:
        call = Reply("take_call", {}, pending)
        if card:
            card.case_seed = call.result["case_seed"]
        try:
            ending = _Call(call, framework).run(kernel)
        except Unsupported as reason:
            ending = {"unsupported": _as_unicode(str(reason)) or "the kernel gave no reason"}
        except Exception as error:
            lasting = _device_error(framework)
            ending = {
                "error": describe(error, file),
                "device_lost": lasting is not None,
                "invalid_access": any(map(framework.is_invalid_access, (error, lasting))),
            }
        Reply("end_call", ending, pending)

    device = card.name if card else f"{framework.name} on {framework.device}"
    return ask_with_callback(
        action, answer, device=device, processor=framework.processor(), emulate=card and card.text, **request
    )
