"""Makes Triton's interpreter fit to check with: mends what is easily mended, and tests the rest."""

from __future__ import annotations

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter


def mend() -> None:
    """The interpreter leaves floats untyped, rounds wrongly to FP8, and under NumPy 2.4 cannot loop."""
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about NaN and overflow
    convert_argument, convert_float = interpreter._implicit_cvt, interpreter._convert_float
    patch_tensor = interpreter._patch_lang_tensor

    def typed_argument(value: Any) -> Any:
        if not isinstance(value, float):
            return convert_argument(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    def rounded_float(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert_float(data, source, target, rounding)
        return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._implicit_cvt, interpreter._convert_float = typed_argument, rounded_float
    interpreter._patch_lang_tensor = patch_with_index


def hasten() -> None:
    """Drops overflow checks whose result is never read, and the patching of Triton on every nested call."""
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    patch_language = interpreter._patch_lang
    scopes: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return SimpleNamespace(restore=lambda: None)  # this process only ever interprets

    interpreter._patch_lang = patch_once


def _product(a: Any, b: Any, out: Any) -> None:
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + square, tl.dot(tl.load(a + square), tl.load(b + square)))


def _scale(x: Any, factor: Any, out: Any) -> None:
    tl.store(out + tl.arange(0, 256), tl.load(x + tl.arange(0, 256)) * factor)


def _square(n: tl.int64, out: Any) -> None:
    tl.store(out, n * n)


def _run(function: Any, *arguments: Any, out: torch.Tensor) -> torch.Tensor:
    triton.jit(function)[(1,)](*arguments, out)
    return out


def _computes(dtype: torch.dtype) -> bool:
    """A product of small whole numbers, which is exact, then rounded. And a scaling, which is in fp32."""
    a, b = torch.randint(-40, 40, (2, 16, 16), generator=torch.Generator().manual_seed(1)).to(dtype)
    product = _run(_product, a, b, out=torch.empty(16, 16, dtype=dtype))
    scaled = _run(_scale, a, 0.1, out=torch.empty(16, 16))
    return bool(
        torch.equal(product, (a.double() @ b.double()).to(dtype)) and torch.equal(scaled, a.float() * 0.1)
    )


def _rounds_to_fp8() -> bool:
    """Halfway between each two codes lies a tie, which goes to the even one."""
    codes = torch.arange(127, dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).float()
    x, wanted = torch.zeros(256), torch.zeros(256, dtype=torch.uint8)
    x[:253] = torch.cat([values, (values[:-1] + values[1:]) / 2])
    wanted[:253] = torch.cat([codes, codes[:-1] + codes[:-1] % 2])
    got = _run(_scale, x, 1.0, out=torch.empty(256, dtype=torch.float8_e4m3fn))
    return bool(torch.equal(got.view(torch.uint8), wanted))


def self_test() -> dict[str, bool]:
    """What the interpreter gets right."""
    return {
        "f32": _computes(torch.float32),
        "f16": _computes(torch.float16),
        "bf16": _computes(torch.bfloat16),
        "casts to e4m3fn": _rounds_to_fp8(),
        "int64 arguments": int(_run(_square, 2**20, out=torch.zeros(1, dtype=torch.int64))) == 2**40,
    }
