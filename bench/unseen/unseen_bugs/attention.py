"""Right attention over ragged keys, one request at a time, with a hook where each bug goes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .arrays import Array, Model, Params, Tensors, causal_mask, softmax, wide


@dataclass(frozen=True)
class Request:
    """One call of a dense kernel. q, k and v are views of the case's tensors, with their strides."""

    q: Array  # [Lq,H,D]
    k: Array  # [Lk,Hk,D]
    v: Array  # [Lk,Hk,Dv]
    visible: Array  # [Lq,Lk]
    bias: Array | None  # [1 or H,Lq,Lk]
    sinks: Array | None  # [H]
    causal: bool  # false if a mask replaces it
    has_mask: bool
    scale: float
    softcap: float
    num_splits: int

    @property
    def lq(self) -> int:
        return len(self.q)

    @property
    def lk(self) -> int:
        return len(self.k)

    @property
    def head_dim(self) -> int:
        return int(self.q.shape[2])

    @property
    def group(self) -> int:
        return int(self.q.shape[1] // self.k.shape[1])


def requests_of(inputs: Tensors, params: Params) -> Iterator[tuple[slice, Request]]:
    """Each request, with its rows of the output."""
    cu_q, cu_k = inputs["cu_seqlens_q"].tolist(), inputs["cu_seqlens_k"].tolist()
    mask, bias = inputs.get("custom_mask"), inputs.get("bias")
    causal = bool(params["causal"]) and mask is None
    entries = slice(0, 0)  # of the mask and the bias
    for b in range(len(cu_q) - 1):
        rows, keys = slice(cu_q[b], cu_q[b + 1]), slice(cu_k[b], cu_k[b + 1])
        lq, lk = rows.stop - rows.start, keys.stop - keys.start
        entries = slice(entries.stop, entries.stop + lq * lk)
        if mask is not None:
            visible = mask[entries].reshape(lq, lk) != 0
        else:
            visible = causal_mask(lq, lk) if causal else np.ones((lq, lk), bool)
        yield (
            rows,
            Request(
                q=inputs["q"][rows],
                k=inputs["k"][keys],
                v=inputs["v"][keys],
                visible=visible,
                bias=None if bias is None else wide(bias[:, entries]).reshape(len(bias), lq, lk),
                sinks=inputs.get("sinks"),
                causal=causal,
                has_mask=mask is not None,
                scale=params["scale"],
                softcap=params["softcap"],
                num_splits=params["num_splits"],
            ),
        )


def scaled_products(request: Request) -> Array:
    """[H,Lq,Lk]"""
    kv_heads = request.k.shape[1]
    q = wide(request.q).transpose(1, 0, 2).reshape(kv_heads, -1, request.head_dim)
    products = q @ wide(request.k).transpose(1, 2, 0)
    return np.asarray(request.scale * products.reshape(-1, request.lq, request.lk))


def capped(request: Request, logits: Array) -> Array:
    return request.softcap * np.tanh(logits / request.softcap) if request.softcap else logits


def masked(request: Request, logits: Array) -> Array:
    return np.where(request.visible, logits if request.bias is None else logits + request.bias, -np.inf)


def weighted_values(request: Request, logits: Array) -> Array:
    """[Lq,H,Dv]"""
    weights = softmax(logits, -np.inf if request.sinks is None else wide(request.sinks)[:, None, None])
    values = weights.reshape(request.v.shape[1], -1, request.lk) @ wide(request.v).transpose(1, 0, 2)
    return np.asarray(values.reshape(len(logits), request.lq, -1).transpose(1, 0, 2))


def attend(request: Request) -> Array:
    return weighted_values(request, masked(request, capped(request, scaled_products(request))))


def attention_model(attend_wrongly: Callable[[Request], Array]) -> Model:
    """The model that uses `attend_wrongly` in place of `attend` when its bug is on."""

    def model(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
        for rows, request in requests_of(inputs, params):
            outputs["out"][rows] = attend_wrongly(request) if faulty else attend(request)

    return model
