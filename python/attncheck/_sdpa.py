"""A function with the signature of PyTorch's `scaled_dot_product_attention`, as a kernel of `attention`."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from attncheck._contracts import ContractLike, contract
from attncheck._native import Unsupported
from attncheck._tensors import Tensor

SDPA = "sdpa"  # stands in place of an operation's name, and names the contract

# For each keyword, the settings with which it is never passed.
_WITHOUT: dict[str, dict[str, Any]] = {
    "attn_mask": {"custom_mask": False, "head_mask": False, "bias": False, "head_bias": False},
    "is_causal": {"causal": False},
    "scale": {"custom_scale": False, "negative_scale": False},
    "enable_gqa": {"group": 1},
}

# Other libraries' names for them. A function with one of these has a feature that would go untested.
_OTHER_NAMES = {
    "attn_mask": ("mask", "bias", "attn_bias", "attention_mask"),
    "is_causal": ("causal",),
    "scale": ("softmax_scale", "sm_scale", "scaling"),
    "enable_gqa": (),
}

# What the signature cannot express stays as contracts/sdpa.json has it, whatever another contract says.
_FIXED = (
    *("dense", "top_left", "form", "padding", "omits", "other_out_dtype", "mask_dtype"),
    *("window_left", "window_right", "softcap", "alibi", "sinks", "positions", "num_splits"),
)

_MASK_PADDING = 16  # entries, which leaves a row's alignment to 16 bytes as it was


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # an extension module's function
        return None


def _name(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def looks_like_sdpa(function: Callable[..., Any]) -> bool:
    """By the names of its first three parameters, or else by its own."""
    if (signature := _signature(function)) is None:
        return _name(function) == "scaled_dot_product_attention"
    return [name.lower() for name in signature.parameters][:3] in (["q", "k", "v"], ["query", "key", "value"])


def may_be_sdpa(function: Callable[..., Any]) -> bool:
    """Whether it takes three tensors, and has none of the names of `(inputs, params, outputs)`."""
    if (signature := _signature(function)) is None:
        return True
    try:
        signature.bind(*range(3))
    except TypeError:
        return False
    return not {"inputs", "params", "outputs"} & set(signature.parameters)


def _keywords_lacked(function: Callable[..., Any]) -> list[str]:
    signature = _signature(function)
    if signature is None or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        return []
    return [name for name in _WITHOUT if name not in signature.parameters]


def sdpa_contract(function: Callable[..., Any], given: ContractLike | None) -> dict[str, Any]:
    """The contract `sdpa` with the fields of `given`, and without the keywords that the function lacks."""
    own = contract(given)
    supports = own.get("supports")
    lacked = _keywords_lacked(function)
    for keyword in _WITHOUT:
        if isinstance(supports, dict) and keyword in supports:
            if supports.pop(keyword) is not False:
                raise ValueError(f"under supports, {keyword} can only be False, which leaves it out")
            lacked.append(keyword)
    usual = contract(SDPA)
    fixed = {name: usual["supports"][name] for name in _FIXED}
    for keyword in lacked:
        fixed |= _WITHOUT[keyword]
    return contract(contract(usual, **own), supports=fixed, conventions={"causal": "bottom_right"})


def _is_compact(x: Tensor) -> bool:
    return bool(x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous())


def _compact(x: Tensor) -> Tensor:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()


def _mask_of(rows: Tensor, batch: int, lq: int, lk: int) -> Tensor:
    """[B or 1, H or 1, Lq or 1, Lk]. It is broadcast over the batch and the queries wherever it can be."""
    mask = rows.reshape(-1, batch, lq, lk).swapaxes(0, 1)
    if (mask == mask[:1]).all():
        mask = mask[:1]
    if (mask == mask[:, :, :1]).all():
        mask = mask[:, :, :1]
    return _compact(mask)


def _strided_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As models make it: a slice of a mask for more keys, expanded to `shape` with strides of 0."""
    lk = mask.shape[-1]
    wider = _compact(mask[..., [j % lk for j in range(lk + _MASK_PADDING)]])[..., :lk]
    return np.broadcast_to(wider, shape) if isinstance(wider, np.ndarray) else wider.expand(shape)


class SdpaCaller:
    """Takes `(inputs, params)`, and passes the function only the keywords that are not at their defaults."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._required: dict[str, Any] = {}  # keywords that have no default, or another than PyTorch's
        if (signature := _signature(function)) is None:
            return
        defaults = {
            "attn_mask": None,
            "dropout_p": 0.0,
            "is_causal": False,
            "scale": None,
            "enable_gqa": False,
        }
        for name, parameter in signature.parameters.items():
            if name in defaults and parameter.default != defaults[name]:
                self._required[name] = defaults[name]
        try:
            signature.bind(*range(3), **self._required)
        except TypeError:
            usual, own = ", ".join(defaults), ", ".join(signature.parameters)
            raise TypeError(
                f"an SDPA kernel takes q, k, v and any of the keywords {usual}, "
                f"but {_name(function)} takes ({own})"
            ) from None
        for keyword in _keywords_lacked(function):
            for other in (name for name in _OTHER_NAMES[keyword] if name in signature.parameters):
                message = f"{other} of {_name(function)} is not tested, since SDPA's name for it is {keyword}"
                warnings.warn(message, stacklevel=2)

    def __call__(self, inputs: Mapping[str, Tensor], params: Mapping[str, Any]) -> Tensor:
        if "axes" not in params:
            raise Unsupported("the case is not a dense batch; an SDPA kernel's contract must build on 'sdpa'")
        if params.get("mask_stride"):
            raise Unsupported(
                "SDPA has no mask_stride; under `strided`, its attn_mask has strides of its own"
            )
        batch = len(inputs["cu_seqlens_q"]) - 1
        lq, lk = (int(inputs[name][-1]) // max(batch, 1) for name in ("cu_seqlens_q", "cu_seqlens_k"))
        rule = inputs.get("custom_mask", inputs.get("bias"))
        if lq * lk == 0 or (params["causal"] and lq != lk and not params.get("top_left")):
            raise Unsupported("the case is empty, or its causal mask is not aligned top-left")
        q, k, v = (
            inputs[name][: batch * length].reshape(batch, length, *inputs[name].shape[1:]).swapaxes(1, 2)
            for name, length in (("q", lq), ("k", lk), ("v", lk))
        )
        is_strided = not all(_is_compact(inputs[name]) for name in "qkv")
        if not is_strided:
            q, k, v = map(_compact, (q, k, v))

        keywords = dict(self._required)
        if rule is not None:
            mask = _mask_of(rule, batch, lq, lk)
            keywords["attn_mask"] = _strided_mask(mask, (*q.shape[:3], lk)) if is_strided else mask
        if params["causal"] and "custom_mask" not in inputs:
            keywords["is_causal"] = True
        if "scale" in keywords or not math.isclose(params["scale"], q.shape[-1] ** -0.5, rel_tol=1e-12):
            keywords["scale"] = params["scale"]
        if q.shape[1] != k.shape[1]:
            keywords["enable_gqa"] = True
        out = self._function(q, k, v, **keywords)

        shape = [*q.shape[:3], v.shape[3]]
        if not hasattr(out, "swapaxes") or list(out.shape) != shape:
            given = f"shape {list(out.shape)}" if hasattr(out, "shape") else f"a {type(out).__name__}"
            raise ValueError(
                f"the kernel returned {given}, but must return a tensor of [B,H,Lq,Dv] = {shape}"
            )
        return out.swapaxes(1, 2).reshape(batch * lq, *shape[1::2])
