"""Tensors between the library, NumPy and torch. They travel as integers, so no bit changes on the way."""

from __future__ import annotations

import importlib.util
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck._native import Reply, Unsupported

Tensor = Any  # a torch tensor or a NumPy array
View = Mapping[str, Any]  # the library's description of a tensor in its memory

# Our name for each type: the name that NumPy and torch share, and its width.
_TYPES = {
    "f64": ("float64", 8),
    "f32": ("float32", 4),
    "f16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "e4m3fn": ("float8_e4m3fn", 1),
    "e4m3fnuz": ("float8_e4m3fnuz", 1),
    "e5m2": ("float8_e5m2", 1),
    "i32": ("int32", 4),
    "i64": ("int64", 8),
    "u8": ("uint8", 1),
    "bool": ("bool", 1),
    "i8": ("int8", 1),
}
_OUR_NAMES = {theirs: ours for ours, (theirs, _) in _TYPES.items()}
_INTEGER_NAMES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_ILLEGAL_ADDRESS = 700  # cudaErrorIllegalAddress and hipErrorIllegalAddress


def dtype_name(dtype: Any) -> str | None:
    """Our name for a torch or NumPy type."""
    return _OUR_NAMES.get(getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch."))


def plain_value(name: str, value: Any) -> bool | int | float | str:
    """A parameter, a setting or a contract's field may be a scalar or a type of NumPy or torch."""
    if not isinstance(value, type) and getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} is {value}, but must be finite")
    if isinstance(value, bool | int | float | str):
        return value
    if dtype := dtype_name(value):
        return dtype
    raise ValueError(f"{name} is {value!r}, but must be a flag, a number, a string or a tensor type")


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


@dataclass(frozen=True)
class Bits:
    """A user's tensor on the host: integers that are as wide as its elements."""

    dtype: str
    array: NDArray[Any]

    @staticmethod
    def of(name: str, tensor: Tensor) -> Bits:
        """Compact, as the library needs them."""
        bits = tensor if isinstance(tensor, Bits) else Bits.strided(name, tensor)
        return Bits(bits.dtype, np.asarray(bits.array, order="C"))

    @staticmethod
    def strided(name: str, tensor: Tensor) -> Bits:
        """With no copy on the host. Of a tensor on a device, an expanded axis is copied only once."""
        if not _is_torch(tensor):
            typed = hasattr(tensor, "dtype")
            tensor = np.asarray(tensor)
            if not typed and tensor.dtype == np.float64:  # Python's own numbers
                tensor = tensor.astype(np.float32)
        dtype = dtype_name(tensor.dtype)
        if dtype is None:
            raise ValueError(f"{name} has type {tensor.dtype}, but must be one of {', '.join(_OUR_NAMES)}")
        integer = _INTEGER_NAMES[_TYPES[dtype][1]]
        if not _is_torch(tensor):
            return Bits(dtype, tensor.view(integer))
        stored = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        array = stored.view(getattr(sys.modules["torch"], integer)).cpu().numpy()
        return Bits(dtype, array if stored.shape == tensor.shape else np.broadcast_to(array, tensor.shape))

    def as_output(self, name: str, dtype: str, shape: Iterable[int]) -> Bits:
        """Checks an output. Indices may be int64 and flags bool, as torch makes them."""
        if list(self.array.shape) != list(shape):
            raise AssertionError(f"{name} has shape {list(self.array.shape)}, but must be {list(shape)}")
        if (self.dtype, dtype) in {(dtype, dtype), ("bool", "u8")}:
            return Bits(dtype, self.array)
        if (self.dtype, dtype) != ("i64", "i32"):
            raise AssertionError(
                f"{name} is {self.dtype}, but the case's types and parameters make it {dtype}"
            )
        narrow = self.array.astype(np.int32)
        if not np.array_equal(narrow, self.array):
            raise AssertionError(f"{name} holds a number that does not fit in i32")
        return Bits(dtype, narrow)

    def message(self) -> dict[str, Any]:
        """Valid as long as this object is."""
        return {"dtype": self.dtype, "shape": self.array.shape, "address": self.array.ctypes.data}


class _Allocation:
    """Ties arrays to the reply that owns their memory, so a kernel may keep its tensors."""

    def __init__(self, view: View, reply: Reply) -> None:
        self.reply = reply
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (view["bytes"],),
            "data": (view["address"], False),
        }


def memory_of(view: View, reply: Reply) -> NDArray[np.uint8]:
    return np.asarray(_Allocation(view, reply)) if view["bytes"] else np.empty(0, np.uint8)


def bits_in(memory: NDArray[np.uint8], view: View) -> NDArray[Any]:
    width = _TYPES[view["dtype"]][1]
    strides = [stride * width for stride in view["strides"]]
    return np.ndarray(view["shape"], _INTEGER_NAMES[width], memory, view["offset"] * width, strides)


class Framework:
    """NumPy, whose tensors are the host's memory itself. Torch overrides what differs."""

    name = "numpy"
    device: Any = "cpu"
    on_host = True

    def processor(self) -> str:
        """The kind of device, as a baseline records it. Empty for the host."""
        return ""

    def upload(self, host: NDArray[np.uint8], ranges: list[list[int]]) -> Tensor:
        """The bytes on the device. Only the ranges are copied, so a far offset costs no traffic."""
        return host

    def download(self, memory: Tensor, host: NDArray[np.uint8], ranges: list[list[int]]) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def is_invalid_access(self, error: Exception | None) -> bool:
        """Whether the device reports with this error that a kernel used an illegal address."""
        return False

    def tensor_in(self, memory: Tensor, view: View) -> Tensor:
        name = _TYPES[view["dtype"]][0]
        if name == "bool" or hasattr(np, name):
            return bits_in(memory, view).view(name)
        try:
            import ml_dtypes
        except ImportError:
            raise Unsupported(f"NumPy needs the ml_dtypes package for {view['dtype']}") from None
        return bits_in(memory, view).view(getattr(ml_dtypes, name))

    def tensors_of(self, views: Mapping[str, View], reply: Reply) -> dict[str, Tensor]:
        return {
            name: self.tensor_in(self.upload(memory_of(view, reply), [[0, view["bytes"]]]), view)
            for name, view in views.items()
        }


class Torch(Framework):
    name = "torch"

    def __init__(self, device: Any) -> None:
        import torch

        self._torch: Any = torch
        self.device = torch.device(device)
        self.on_host = self.device.type == "cpu"
        try:
            torch.empty(1, device=self.device)
        except (AssertionError, RuntimeError, ImportError) as error:
            raise Unsupported(
                f"torch cannot use the device '{device}': {str(error).splitlines()[0]}"
            ) from None

    def processor(self) -> str:
        if self.on_host:
            return ""
        name_of = getattr(getattr(self._torch, self.device.type, None), "get_device_name", None)
        return str(name_of(self.device) if name_of else self.device.type)

    def upload(self, host: NDArray[np.uint8], ranges: list[list[int]]) -> Tensor:
        source = self._torch.from_numpy(host)
        if self.on_host:
            return source
        try:
            memory = self._torch.empty_like(source, device=self.device)
        except RuntimeError:  # not every device has a type of its own for this
            self.synchronize()  # raises if the device is lost, rather than full
            raise Unsupported("the device has too little memory for the case") from None
        for begin, end in ranges:
            memory[begin:end].copy_(source[begin:end])
        return memory

    def download(self, memory: Tensor, host: NDArray[np.uint8], ranges: list[list[int]]) -> None:
        for begin, end in [] if self.on_host else ranges:
            self._torch.from_numpy(host[begin:end]).copy_(memory[begin:end])

    def synchronize(self) -> None:
        if self.device.type == "mps":  # the one whose function takes no device
            self._torch.mps.synchronize()
        elif not self.on_host:
            getattr(self._torch, self.device.type).synchronize(self.device)

    def is_invalid_access(self, error: Exception | None) -> bool:
        typed = isinstance(error, getattr(self._torch, "AcceleratorError", ()))  # since torch 2.8
        return typed and getattr(error, "error_code", None) == _ILLEGAL_ADDRESS

    def tensor_in(self, memory: Tensor, view: View) -> Tensor:
        dtype = getattr(self._torch, _TYPES[view["dtype"]][0], None)
        if dtype is None:
            raise Unsupported(f"this release of torch has no {view['dtype']}")
        if view["bytes"] == 0:
            return self._torch.empty(view["shape"], dtype=dtype, device=self.device)
        return memory.view(dtype).as_strided(view["shape"], view["strides"], view["offset"])


def framework_named(name: str | None, device: Any = None) -> Framework:
    """By default torch, if it is installed."""
    if name == "torch" or (name is None and importlib.util.find_spec("torch")):
        return Torch("cpu" if device is None else device)
    if name not in (None, "numpy"):
        raise ValueError(f"framework is {name!r}, but must be 'torch' or 'numpy'")
    if device not in (None, "cpu"):
        raise ValueError(f"device is {device!r}, but NumPy has only 'cpu'")
    return Framework()


def framework_of(tensors: Mapping[str, Tensor], *, on_host: bool) -> Framework:
    devices = [tensor.device for tensor in tensors.values() if _is_torch(tensor)]
    if not devices:
        return Framework()
    return Torch(next((device for device in devices if device.type != "cpu" and not on_host), "cpu"))
