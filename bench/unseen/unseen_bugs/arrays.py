"""What the models share: their signature, a softmax, and addressing as a kernel does it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
Params = dict[str, Any]

# Takes inputs, parameters, the outputs to write, and the switch that turns its bug on.
Model = Callable[[Tensors, Params, Tensors, bool], None]


def wide(array: Array) -> Array:
    return array.astype(np.float64)


def bits(array: Array) -> Array:
    """The same memory as unsigned integers."""
    return array.view(f"u{array.itemsize}")


def softmax(logits: Array, sinks: Array | float = -np.inf) -> Array:
    """The weights along the last axis. A row with no finite logit gets zeros."""
    peak = np.maximum(logits.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    peak = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(logits - peak)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peak)
    return np.asarray(weights / np.where(total == 0, 1, total))


def causal_mask(queries: int, keys: int) -> Array:
    """[queries,keys], aligned so that the last query sees the last key."""
    return np.tri(queries, keys, keys - queries, dtype=bool)


def strides_of(array: Array) -> list[int]:
    """In elements."""
    return [stride // array.itemsize for stride in array.strides]


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]


def memory_of(array: Array) -> Array:
    """The bits from the array's first element to its last, with the gaps between its rows."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides_of(array), strict=True))
    return as_strided(bits(array), (span if array.size else 0,), (array.itemsize,))


def offsets_of(shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Each element's distance from the first."""
    steps = [np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)]
    return np.asarray(sum(np.ix_(*steps)))


def read_with_strides(array: Array, strides: Sequence[int]) -> Array:
    """What a kernel loads if it believes in these strides. Past the array's end it gets zeros."""
    memory, offsets = memory_of(array), offsets_of(array.shape, strides)
    loaded = np.zeros(array.shape, memory.dtype)
    inside = offsets < memory.size
    loaded[inside] = memory[offsets[inside]]
    return loaded.view(array.dtype)
