"""Saves the calls that a live model makes to a kernel, as case files."""

from __future__ import annotations

import abc
import functools
import logging
import os
import re
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from attncheck._cases import Params, Tensors, _Request, assert_correct, save
from attncheck._contracts import ContractLike, contract_text
from attncheck._dense import sdpa_call
from attncheck._kernel import Function, Kernel, describe, named_outputs
from attncheck._native import Undecided, Unsupported, ask
from attncheck._sdpa import SDPA
from attncheck._snapshot import Snapshot, host_copy
from attncheck._tensors import Tensor

InputsOf = Callable[..., "tuple[Tensors, Params | None] | None"]
OutputsOf = Callable[..., Any]

# Not `warnings`, which a program may have turned into exceptions.
_LOG = logging.getLogger("attncheck")
_MOST_ERRORS = 10


def _own_inputs(inputs: Tensors, params: Params | None = None, outputs: Any = None) -> tuple[Tensors, Any]:
    return inputs, params


def _own_outputs(result: Any, inputs: Tensors, params: Params | None = None, outputs: Any = None) -> Any:
    if outputs is None:
        return result
    return {**outputs, **result} if isinstance(result, Mapping) else outputs


def _returned(result: Any, /, *args: Any, **kwargs: Any) -> Any:
    return result


def _is_compiling() -> bool:
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return bool(getattr(compiler, "is_compiling", bool)())


def _is_capturing() -> bool:
    """A copy to the host would ruin the CUDA graph."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


class _Busy(threading.local):
    """A mapping may itself call the function that is wrapped."""

    now = False


class Recorder:
    """A decorator that saves a function's first `limit` calls, or the first that fail, in the folder `out`.

    `inputs(*args, **kwargs)` returns a call's `(inputs, params)`, or None to leave the call out.
    `outputs(result, *args, **kwargs)` returns its outputs. A kernel of `(inputs, params)` needs neither, nor
    does the operation "sdpa", which is a function with the signature of `scaled_dot_product_attention`.
    """

    def __init__(
        self,
        op: str,
        inputs: InputsOf | None = None,
        outputs: OutputsOf | None = None,
        *,
        out: str | os.PathLike[str] = "recorded",
        limit: int = 10,
        only_failures: bool = False,
        skip: int = 0,
        every: int = 1,
        contract: ContractLike | None = None,
    ) -> None:
        if not isinstance(op, str):
            raise TypeError('name the operation, as in @attncheck.record("attention")')
        for name, number, least in (("limit", limit, 0), ("skip", skip, 0), ("every", every, 1)):
            if not isinstance(number, int) or number < least:
                raise ValueError(f"{name} is {number!r}, but must be an integer of at least {least}")
        for name, function in (("inputs", inputs), ("outputs", outputs)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function of the call's arguments")
        if op == SDPA and (inputs or outputs):
            raise TypeError(f'the operation "{SDPA}" takes no mapping')
        self.paths: list[Path] = []
        self.counts: Counter[str] = Counter()
        self.errors: list[str] = []
        self.done = limit == 0
        self._op, self._folder = op, Path(out).absolute()
        self._inputs_of: InputsOf = inputs or _own_inputs
        self._outputs_of: OutputsOf = outputs or (_returned if inputs else _own_outputs)
        self._limit, self._only_failures, self._skip, self._every = limit, only_failures, skip, every
        self._contract = contract_text(contract) or None
        self._calls = 0
        self._saved = 0
        self._claimed = 0  # calls that are saved, or that some thread is about to save
        self._lock = threading.Lock()
        self._busy = _Busy()

    def __call__(self, function: Function) -> Function:
        """A plain function stays one, so it may be a method, and a model that holds it can be copied."""
        if isinstance(function, Kernel):
            wrapped = self._wrap(function.function, self._contract or function.contract)
            op = SDPA if function.is_sdpa else function.op
            return Kernel(
                wrapped, op, function.contract, function.framework, function.device, function.address
            )
        if not callable(function):
            raise TypeError(f"only a function can be recorded, but this is a {type(function).__name__}")
        return self._wrap(function, self._contract)

    def _wrap(self, function: Function, contract: ContractLike | None) -> Function:
        name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))[:100] or self._op
        kind: type[_RecordedCall] = _MappedCall
        if self._op == SDPA:
            kind = _TorchSdpaCall if getattr(function, "__module__", "") == "torch._C._nn" else _SdpaCall

        @functools.wraps(function, updated=())
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self.done or _is_compiling() or self._busy.now:
                return function(*args, **kwargs)
            number = self._next_call()
            if number is None:
                return function(*args, **kwargs)
            call = kind(self, f"{name}-call{number:04d}", contract)
            try:
                self._guarded(call, lambda: call.begin(args, kwargs))
                try:
                    result = function(*args, **kwargs)
                except Exception:
                    self._guarded(call, call.end_by_exception)
                    raise
                self._guarded(call, lambda: call.end(result, args, kwargs))
                return result
            finally:
                self._settle(call)

        return recorded

    def _next_call(self) -> int | None:
        """The call's number, from 1, if it is to be looked at."""
        with self._lock:
            self._calls += 1
            position = self._calls - 1 - self._skip
            is_wanted = position >= 0 and position % self._every == 0 and self._claimed < self._limit
            return self._calls if is_wanted else None

    def _claim(self, call: _RecordedCall) -> bool:
        """Whether the limit leaves room for this call."""
        with self._lock:
            if not call.has_claim and self._claimed < self._limit:
                self._claimed += 1
                call.has_claim = True
        return call.has_claim

    def _count(self, outcome: str) -> int:
        with self._lock:
            self.counts[outcome] += 1
            return self.counts[outcome]

    def _settle(self, call: _RecordedCall) -> None:
        with self._lock:
            if call.paths:
                self.paths += call.paths
                self._saved += 1
            elif call.has_claim:
                self._claimed -= 1
            self.done = self.done or self._saved >= self._limit

    def _guarded(self, call: _RecordedCall, step: Callable[[], None]) -> None:
        """The model goes on whatever goes wrong here."""
        self._busy.now = True
        try:
            step()
        except Exception as error:
            call.is_taken = False
            message = f"{call.name} was not recorded: {describe(error, None)}"
            with self._lock:
                self.errors.append(message)
                gives_up = len(self.errors) == _MOST_ERRORS
                self.done = self.done or gives_up
            _LOG.warning("attncheck: %s", message)
            if gives_up:
                _LOG.warning("attncheck: recording has stopped, after %d errors", _MOST_ERRORS)
        finally:
            self._busy.now = False


class _RecordedCall(abc.ABC):
    def __init__(self, recorder: Recorder, name: str, contract: ContractLike | None) -> None:
        self._recorder, self._contract = recorder, contract
        self.name = name
        self.is_taken = False  # its inputs have been copied
        self.has_claim = False
        self.paths: list[Path] = []

    @abc.abstractmethod
    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Copies the inputs, unless the call is left out."""

    @abc.abstractmethod
    def _finish(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def _save_inputs(self) -> None: ...

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not _is_capturing():
            self.is_taken = self._take(args, kwargs)
        elif self._recorder._count("captured") == 1:
            _LOG.warning("attncheck: calls in a CUDA graph, such as %s, are not recorded", self.name)

    def end(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_taken:
            self._finish(result, args, kwargs)

    def end_by_exception(self) -> None:
        if self.is_taken:
            self._recorder._count("raised")
            _LOG.warning("attncheck: %s raised an exception", self.name)
            self._save_inputs()

    def _has_room(self) -> bool:
        return self._recorder._only_failures or self._recorder._claim(self)

    def _is_to_be_saved(self, assertion: Callable[[], None]) -> bool:
        recorder = self._recorder
        if not recorder._only_failures:
            return True
        try:
            assertion()
            recorder._count("pass")
        except (Undecided, Unsupported) as reason:
            if recorder._count("weak" if isinstance(reason, Undecided) else "skip") == 1:
                _LOG.warning(
                    "attncheck: %s is undecided, and later such calls are only counted: %s", self.name, reason
                )
        except AssertionError as failure:
            recorder._count("fail")
            _LOG.warning("attncheck: %s failed\n%s", self.name, failure)
            return True
        return False

    def _save(
        self, op: str, cases: Iterable[tuple[Tensors, Params, Tensors | None]], contract: ContractLike | None
    ) -> None:
        if not self._recorder._claim(self):
            return
        for inputs, params, actual in cases:
            # Processes in different containers may share both the folder and their id.
            unique = f"{time.strftime('%Y%m%d-%H%M%S')}-pid{os.getpid()}-{self.name}-{secrets.token_hex(4)}"
            path = self._recorder._folder / f"{unique}{'-raised' if actual is None else ''}.safetensors"
            save(path, op, inputs, params, actual, contract=contract)
            self.paths.append(path)
            if self._recorder._only_failures or actual is None:
                _LOG.warning("attncheck: it is saved as %s", path)


class _MappedCall(_RecordedCall):
    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        mapped = self._recorder._inputs_of(*args, **kwargs)
        if mapped is None:
            return False
        if not (isinstance(mapped, tuple) and len(mapped) == 2 and isinstance(mapped[0], Mapping)):
            raise TypeError(
                "a call needs a dict of inputs and a dict of params; pass inputs= to map it to those"
            )
        if not self._has_room():
            return False
        self._snapshot = Snapshot(self._recorder._op, mapped[0], mapped[1] or {})
        return True

    def _save_inputs(self) -> None:
        self._snapshot.written_caches({})
        self._save(self._recorder._op, [(self._snapshot.inputs, self._snapshot.params, None)], self._contract)

    def _finish(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        op, snapshot = self._recorder._op, self._snapshot
        actual = self._named(snapshot, self._recorder._outputs_of(result, *args, **kwargs))
        case = snapshot.inputs, snapshot.params, actual
        if self._is_to_be_saved(lambda: assert_correct(op, *case, contract=self._contract)):
            self._save(op, [case], self._contract)

    def _named(self, snapshot: Snapshot, returned: Any) -> dict[str, Tensor]:
        """The outputs by name. One that has an input's name, and was not returned, is that input."""
        if isinstance(returned, tuple | list) and len(returned) == 2:
            returned = dict(zip(("out", "lse"), returned, strict=True))
        if not isinstance(returned, Mapping) and returned is not None and len(snapshot.in_place) == 1:
            returned = {snapshot.in_place[0]: returned}
        caches = snapshot.written_caches(returned if isinstance(returned, Mapping) else {})
        request = _Request(self._recorder._op, snapshot.inputs, snapshot.params, self._contract)
        wanted = ask("outputs", **request.fields).result
        in_place = {name: snapshot.live[name] for name in wanted if name in snapshot.live}
        required = [name for name, output in wanted.items() if not output["optional"]]
        actual = {**in_place, **named_outputs(returned, list(wanted), required, in_place), **caches}
        request.add_actual(actual)  # a wrong shape is the mapping's mistake, and must not count as a failure
        return actual


class _SdpaCall(_RecordedCall):
    def _copy(self, argument: Any) -> Any:
        return host_copy(argument)

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        def kept(argument: Any) -> Any:  # a CausalBias has no entries
            return argument if type(argument).__name__ == "CausalBias" else self._copy(argument)

        if not self._has_room():
            return False
        long_names = {"q": "query", "k": "key", "v": "value"}
        self._args = [kept(argument) for argument in args]
        self._kwargs = {long_names.get(name, name): kept(argument) for name, argument in kwargs.items()}
        return True

    def _save_inputs(self) -> None:
        """A dense call is packed together with its output, so there is no case without one."""

    def _finish(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call, _ = sdpa_call(result, *self._args, **self._kwargs)
        if self._is_to_be_saved(lambda: call.assert_correct(self._contract)):
            self._save("attention", call.cases(), call.terms(self._contract))


class _TorchSdpaCall(_SdpaCall):
    """PyTorch's own function. Autocast converts its float tensors, the mask too, for its kernels."""

    def _copy(self, argument: Any) -> Any:
        torch, copied = sys.modules["torch"], host_copy(argument)
        is_eligible = (
            torch.is_tensor(argument) and argument.is_floating_point() and argument.element_size() < 8
        )
        # Before torch 2.4, these functions took no device.
        if (
            is_eligible
            and hasattr(torch, "get_autocast_dtype")
            and torch.is_autocast_enabled(argument.device.type)
        ):
            return copied.to(torch.get_autocast_dtype(argument.device.type))
        return copied


record = Recorder  # reads better as a decorator
