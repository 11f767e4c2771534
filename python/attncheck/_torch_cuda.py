"""Lets torch code that was written for a GPU run on the host's tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from attncheck._emulation import Card
from attncheck._native import Unsupported


def _on_host(argument: Any) -> Any:
    names_cuda = isinstance(argument, str | torch.device) and str(argument).partition(":")[0] == "cuda"
    return "cpu" if names_cuda or type(argument) is int else argument


def _pinned(tensor: Any) -> Any:
    tensor.attncheck_pinned = True
    return tensor


def _is_pinned(tensor: Any) -> bool:
    """Only these tensors say that they are the host's."""
    return hasattr(tensor, "attncheck_pinned")


class _CudaIsTheHost(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card = card

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.is_pinned:
            return _is_pinned(args[0])
        if function == torch.Tensor.is_cuda.__get__:
            return not _is_pinned(args[0])
        if function == torch.Tensor.is_cpu.__get__:
            return _is_pinned(args[0])
        if function == torch.Tensor.device.__get__:  # launchers choose their kernels by its type
            return torch.device("cpu" if _is_pinned(args[0]) else "cuda:0")
        if function is torch.Tensor.get_device:
            return -1 if _is_pinned(args[0]) else 0
        if function is torch.Tensor.data_ptr:
            self._card.exposed.add(args[0].untyped_storage())
        if function is torch.Tensor.pin_memory:
            return _pinned(args[0].clone())
        if function is torch.Tensor.cuda:
            return args[0].clone() if _is_pinned(args[0]) else args[0]
        if function is torch.Tensor.to:
            args = (args[0], *map(_on_host, args[1:2]), *args[2:])
            if _is_pinned(args[0]):
                args = (args[0].clone(), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if kwargs.pop("pin_memory", False):
            return _pinned(function(*args, **kwargs))
        return function(*args, **kwargs)


class _AnyGenerator(type):
    """Makes torch.Generator give the host's generator for any device."""

    _usual = torch.Generator

    def __call__(cls, device: Any = "cpu") -> Any:
        return cls._usual(_on_host(device))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls._usual)


class _NotEmulated(Unsupported, AttributeError):
    """Skips the case, unless the launcher has a default for the attribute."""


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise _NotEmulated(f"the emulated GPU has no property '{name}'")


def _needs_a_card() -> None:
    raise Unsupported("the function uses a part of torch.cuda that is not emulated")


class _Device(contextlib.nullcontext[None]):
    """torch.cuda.device, which annotations also use as a type."""


class _Finished:
    """A stream or an event. Work runs as it is issued, so there is never any to wait for."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = synchronize = wait = wait_event = wait_stream = __init__

    def query(self) -> bool:
        return True


@contextlib.contextmanager
def cuda_on_host(card: Card) -> Iterator[None]:
    major, minor = divmod(card.capability, 10)
    properties = _Properties(
        name=card.name,
        major=major,
        minor=minor,
        warp_size=32,
        total_memory=80 << 30,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048 if card.capability == 80 else 1536,
        multi_processor_count=card.multiprocessors,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes + 1024,  # what the driver keeps of each block's
    )
    queries = mock.patch.multiple(
        torch.cuda,
        Event=_Finished,
        MemPool=object,
        _lazy_init=_needs_a_card,
        current_device=lambda: 0,
        current_stream=_Finished,
        device=_Device,
        get_device_capability=lambda device=None: (major, minor),
        get_device_name=lambda device=None: card.name,
        get_device_properties=lambda device=None: properties,
        is_current_stream_capturing=lambda: False,
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
        use_mem_pool=lambda pool, device=None: contextlib.nullcontext(),
    )
    natives = mock.patch.multiple(
        torch._C, create=True, _cuda_getCurrentRawStream=lambda index: 0, _cuda_init=_needs_a_card
    )
    generator = mock.patch.object(torch, "Generator", _AnyGenerator("Generator", (), {}))
    with queries, natives, generator, _CudaIsTheHost(card):
        yield
