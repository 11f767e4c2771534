"""`assert_sdpa` and `assert_flash_attn`, which take PyTorch's and FlashAttention's own arguments."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from attncheck._contracts import ContractLike
from attncheck._dense_call import DenseCall
from attncheck._tensors import Bits, Tensor, dtype_name

_FLOATS = ("f32", "f16", "bf16")
_FP8 = ("e4m3fn", "e4m3fnuz", "e5m2")

# The bits of +inf. A NaN has more, whatever its sign.
_INFINITY = {"f32": 0x7F800000, "f16": 0x7C00, "bf16": 0x7F80}

# The judge's message about a NaN or an infinity, which it names by its index in the packed tensor.
_READS_NON_FINITE = re.compile(r"\] is (NaN|\+?inf\w*), and")

# FlashAttention 2 gives an empty row the LSE +inf, and 3 gives it -inf. Only 2 has ALiBi.
_FLASH_CONTRACT = {"conventions": {"empty_lse": "any", "alibi_lse": "key_position"}}


def _shape(bits: Bits) -> str:
    return f"[{','.join(map(str, bits.array.shape))}]"


def _read(name: str, tensor: Tensor, dtypes: Sequence[str]) -> Bits:
    if not hasattr(tensor, "dtype"):
        given = "missing" if tensor is None else f"a {type(tensor).__name__}"
        raise TypeError(f"{name} is {given}, but must be a torch tensor or a NumPy array")
    if getattr(tensor, "is_nested", False):
        raise ValueError(f"{name} is a nested tensor; check each of its entries, or use assert_correct")
    dtype = dtype_name(tensor.dtype)
    if dtype not in dtypes:
        why = ": the reference is in float64, and so cannot judge that type" if dtype == "f64" else ""
        raise ValueError(f"{name} is {dtype or tensor.dtype}, but must be {' or '.join(dtypes)}{why}")
    return Bits.strided(name, tensor)


def _read_narrowed(name: str, tensor: Tensor, dtypes: Sequence[str]) -> Bits:
    """NumPy makes masks and slopes in float64 unasked. They are taken if fp32 holds the same numbers."""
    if isinstance(tensor, np.ndarray) and tensor.dtype == np.float64:
        with np.errstate(over="ignore"):
            narrow = tensor.astype(np.float32)
        if not np.array_equal(narrow, tensor, equal_nan=True):
            raise ValueError(f"{name} has float64 numbers that fp32 lacks; give it in the kernel's type")
        tensor = narrow
    return _read(name, tensor, dtypes)


def _read_operands(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Bits]:
    given = {"q": _read("q", q, _FLOATS + _FP8)}
    dtype = given["q"].dtype
    given |= {name: _read(name, x, _FLOATS + _FP8) for name, x in (("k", k), ("v", v))}
    given["out"] = _read("out", out, _FLOATS)
    out_dtypes = _FLOATS if dtype in _FP8 else (dtype, "f32")
    for name, bits in given.items():
        if bits.dtype not in (out_dtypes if name == "out" else (dtype,)):
            raise ValueError(
                f"{name} is {bits.dtype}, but q is {dtype}. If autocast changed the inputs' type, "
                "give them, and a float mask, in the type that the kernel got"
            )
    return given


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}, but must be 0: an output with dropout is random")


def _broadcast(bits: Bits, shape: Sequence[int]) -> Bits:
    return Bits(bits.dtype, np.broadcast_to(bits.array, shape))


def _expect_output(name: str, bits: Bits, shape: Sequence[int], axes: str) -> None:
    if bits.array.shape != tuple(shape):
        wanted = ",".join(map(str, shape))
        raise AssertionError(f"{name} has shape {_shape(bits)}, but must be {axes} = [{wanted}]")


def _summary(tensors: Mapping[str, Bits], options: Mapping[str, Any]) -> str:
    operands = ", ".join(f"{name} {_shape(tensors[name])}" for name in "qkv")
    others = [f"{name} {_shape(x)} {x.dtype}" for name, x in tensors.items() if name not in (*"qkv", "out")]
    given = [name if value is True else f"{name} {value}" for name, value in options.items() if value]
    return "; ".join([f"{operands} {tensors['q'].dtype}", *others, *given])


def _not_finite(tensors: Mapping[str, Bits]) -> str | None:
    """Names the first such number among the inputs, by the caller's index. A mask may hold -inf."""
    for name, bits in tensors.items():
        if name == "out" or bits.dtype not in _INFINITY:
            continue
        stored = bits.array[tuple(slice(None if stride else 1) for stride in bits.array.strides)]
        excess = (stored & np.iinfo(stored.dtype).max) - _INFINITY[bits.dtype]
        bad = (excess > 0) | ((excess == 0) & ((stored > 0) | (name != "attn_mask")))
        if count := np.count_nonzero(bad):
            index = np.unravel_index(bad.argmax(), bad.shape)
            what = "NaN" if excess[index] > 0 else "infinite"
            more = f", and {count - 1} more of its entries are not finite" if count > 1 else ""
            return f"{name}[{','.join(map(str, index))}] is {what}{more}, so the call has no right answer"
    return None


def _assert_correct(call: DenseCall, tensors: Mapping[str, Bits], contract: ContractLike | None) -> None:
    __tracebackhide__ = True
    try:
        call.assert_correct(contract)
    except ValueError as error:
        if not _READS_NON_FINITE.search(str(error)) or (reason := _not_finite(tensors)) is None:
            raise
        raise ValueError(reason) from error


def _sdpa_leading_axes(tensors: Mapping[str, Bits], enable_gqa: bool) -> tuple[int, ...]:
    """The output's axes before Lq."""
    q, k, v = (tensors[name].array.shape for name in "qkv")
    shapes = ", ".join(f"{name} is {_shape(tensors[name])}" for name in "qkv")
    least = 3 if enable_gqa else 2
    if min(map(len, (q, k, v))) < least:
        raise ValueError(f"q, k and v must each be [...,{'H,' * enable_gqa}L,D], but {shapes}")
    if q[-1] != k[-1] or k[-2] != v[-2]:
        raise ValueError(f"q, k and v must be [...,Lq,D], [...,Lk,D] and [...,Lk,Dv], but {shapes}")
    if enable_gqa and any(x[-3] != q[-3] and (x[-3] == 0 or q[-3] % x[-3]) for x in (k, v)):
        raise ValueError(f"q's heads must be a multiple of k's and of v's, but {shapes}")
    try:
        return np.broadcast_shapes(*(x[:-least] for x in (q, k, v))) + q[-least:-2]
    except ValueError:
        hint = "" if enable_gqa else ". If k and v have fewer heads than q, give enable_gqa=True"
        raise ValueError(f"the axes before L do not broadcast: {shapes}{hint}") from None


def assert_sdpa(
    out: Tensor,
    q: Tensor = None,
    k: Tensor = None,
    v: Tensor = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    contract: ContractLike | None = None,
    *,
    query: Tensor = None,
    key: Tensor = None,
    value: Tensor = None,
) -> None:
    """Raises AssertionError unless `out` is right for `scaled_dot_product_attention` with these arguments.

    If a wrong output could have passed too, the error is Undecided. Bad arguments raise ValueError.
    `query`, `key` and `value` are PyTorch's names for `q`, `k` and `v`.
    """
    __tracebackhide__ = True  # for pytest
    pairs = ((q, query), (k, key), (v, value))
    if any(short is not None and long is not None for short, long in pairs):
        raise TypeError("give each of q, k and v once: query, key and value are other names for them")
    q, k, v = (long if short is None else short for short, long in pairs)
    _assert_correct(*sdpa_call(out, q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa), contract)


def sdpa_call(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[DenseCall, dict[str, Bits]]:
    """The call, and its tensors as they were given."""
    _refuse_dropout(dropout_p)
    tensors = _read_operands(out, query, key, value)
    leading = _sdpa_leading_axes(tensors, bool(enable_gqa))
    lq, (lk, head_dim_v) = tensors["q"].array.shape[-2], tensors["v"].array.shape[-2:]
    _expect_output("out", tensors["out"], (*leading, lq, head_dim_v), "[...,Lq,Dv]")
    *batch, heads = (1,) * (2 - len(leading)) + leading

    options: dict[str, Any] = {"is_causal": bool(is_causal), "scale": scale, "enable_gqa": bool(enable_gqa)}
    top_left = causal = bool(is_causal)
    mask = None
    if type(attn_mask).__name__ == "CausalBias":  # from torch.nn.attention.bias; it has no entries
        rule: Any = attn_mask
        if is_causal or (rule.seq_len_q, rule.seq_len_kv) != (lq, lk):
            raise ValueError(
                f"a CausalBias must be for {lq} queries and {lk} keys, and come without is_causal"
            )
        top_left, causal = rule.variant.name == "UPPER_LEFT", True
        options["attn_mask"] = f"causal, {rule.variant.name}"
    elif attn_mask is not None:
        mask = tensors["attn_mask"] = _read_narrowed("attn_mask", attn_mask, ("bool", *_FLOATS))
        try:
            mask = _broadcast(_broadcast(mask, (*leading, lq, lk)), (*batch, heads, lq, lk))
        except ValueError:
            given, wanted = _shape(tensors["attn_mask"]), ",".join(map(str, (*leading, lq, lk)))
            raise ValueError(
                f"attn_mask has shape {given}, but must broadcast to [...,Lq,Lk] = [{wanted}]"
            ) from None
    # A custom_mask replaces `causal`, while a window applies on top of it.
    params = (
        {"window_right": 0} if causal and mask is not None and mask.dtype == "bool" else {"causal": causal}
    )
    if top_left and lq != lk:
        params["top_left"] = True

    def spread(name: str) -> Bits:
        own = (1, *tensors[name].array.shape)[-3:]
        return _broadcast(tensors[name], (*batch, own[0] if name in "kv" else heads, *own[1:]))

    call = DenseCall(
        "scaled_dot_product_attention",
        _summary(tensors, options),
        "bhi"[max(0, 2 - len(leading)) :],
        out=spread("out"),
        q=spread("q"),
        k=spread("k"),
        v=spread("v"),
        params={**params, "scale": scale},
        mask=mask,
    )
    return call, tensors


def _check_flash_shapes(tensors: Mapping[str, Bits]) -> None:
    q, k, v = (tensors[name].array.shape for name in "qkv")
    shapes = ", ".join(f"{name} is {_shape(tensors[name])}" for name in "qkv")
    if {len(q), len(k), len(v)} != {4} or (q[0], q[3]) != (k[0], k[3]) or k[:3] != v[:3]:
        raise ValueError(f"q, k and v must be [B,Lq,H,D], [B,Lk,Hk,D] and [B,Lk,Hk,Dv], but {shapes}")
    if k[2] == 0 or q[2] % k[2]:
        raise ValueError(f"q's heads must be a multiple of k's in [B,L,H,D], but {shapes}")
    _expect_output("out", tensors["out"], (*q[:3], v[3]), "[B,Lq,H,Dv]")


def assert_flash_attn(
    out: Tensor | tuple[Tensor, ...],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    lse: Tensor | None = None,
    contract: ContractLike | None = None,
) -> None:
    """Raises AssertionError unless `out` is right for `flash_attn_func` with these arguments.

    `lse` is [B,H,Lq]. `out` may also be the tuple that begins with both. `deterministic` and
    `return_attn_probs` change neither. The other errors are those of `assert_sdpa`.
    """
    __tracebackhide__ = True  # for pytest
    _refuse_dropout(dropout_p)
    if isinstance(out, tuple):
        if len(out) < 2 or lse is not None:
            raise ValueError("a tuple must begin with out and lse, and come without the keyword lse")
        out, lse = out[:2]
    tensors = _read_operands(out, q, k, v)
    _check_flash_shapes(tensors)
    batch, lq, heads, _ = tensors["q"].array.shape
    try:
        left, right = map(operator.index, window_size)
    except (TypeError, ValueError):
        raise ValueError(f"window_size is {window_size!r}, but must be two integers: (left, right)") from None
    slopes = None
    if alibi_slopes is not None:
        slopes = tensors["alibi_slopes"] = _read_narrowed("alibi_slopes", alibi_slopes, _FLOATS)
        if slopes.array.shape not in ((heads,), (batch, heads)):
            raise ValueError(
                f"alibi_slopes has shape {_shape(slopes)}, but must be [{heads}] or [{batch},{heads}]"
            )
        slopes = _broadcast(slopes, (batch, heads))
    lse_bits = None if lse is None else _read("lse", lse, ["f32"])
    if lse_bits is not None:
        _expect_output("lse", lse_bits, (batch, heads, lq), "[B,H,Lq]")

    def heads_first(name: str) -> Bits:
        return Bits(tensors[name].dtype, tensors[name].array.swapaxes(1, 2))

    window = (left, right) if max(left, right) >= 0 else None
    options = {
        "softmax_scale": softmax_scale,
        "causal": bool(causal),
        "window_size": window,
        "softcap": softcap,
    }
    params = {"scale": softmax_scale, "causal": bool(causal), "softcap": max(softcap or 0.0, 0.0)}
    call = DenseCall(
        "flash_attn_func",
        _summary(tensors, options),
        "bih",
        out=heads_first("out"),
        q=heads_first("q"),
        k=heads_first("k"),
        v=heads_first("v"),
        params={**params, "window_left": left, "window_right": right},
        alibi_slopes=slopes,
        lse=lse_bits,
    )
    _assert_correct(call, tensors, _FLASH_CONTRACT if contract is None else contract)
