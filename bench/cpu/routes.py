"""The operations of bench/workloads.h in PyTorch.

The route "kernel" rounds as a right kernel does, and gives the verdict its input. The others are float64.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, scaled_dot_product_attention

Tensors = dict[str, Tensor]
FP8 = torch.float8_e4m3fn


@dataclass
class Case:
    inputs: Tensors
    params: dict[str, Any]

    def requests(self, page_size: int) -> Iterator[tuple[slice, int, Tensor]]:
        """Each request's tokens, its number of keys, and its pages."""
        starts = self.inputs["cu_seqlens_q"].tolist()
        for b, keys in enumerate(self.inputs["seq_lens"].tolist()):
            pages = self.inputs["block_table"][b, : math.ceil(keys / page_size)]
            yield slice(starts[b], starts[b + 1]), keys, pages


def future(queries: int, keys: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).triu_(keys - queries + 1)


def attend(case: Case, one: Callable[..., Tensors], dtype: torch.dtype = torch.float64) -> Tensors:
    """Gathers each request's keys as [Hk,Lk,D], into buffers that all requests share, and calls `one`."""
    q = case.inputs["q"]
    latent_dim = case.params.get("latent_dim")
    caches = (
        [case.inputs["kv_cache"][:, :, None]] if latent_dim else [case.inputs[f"{x}_cache"] for x in "kv"]
    )
    _, page_size, kv_heads, head_dim = caches[0].shape
    buffers = torch.empty(len(caches), kv_heads, int(case.inputs["seq_lens"].max()), head_dim, dtype=dtype)
    results = []
    for tokens, keys, pages in case.requests(page_size):
        for buffer, cache in zip(buffers, caches, strict=True):
            buffer[:, :keys].copy_(cache.index_select(0, pages).flatten(0, 1)[:keys].transpose(0, 1))
        k, v = buffers[0, :, :keys], buffers[-1, :, :keys, :latent_dim]
        results.append(
            one(q[tokens].transpose(0, 1).to(dtype), k, v, case.params.get("scale", head_dim**-0.5))
        )
    return {name: torch.cat([result[name].transpose(0, 1) for result in results]) for name in results[0]}


def plain(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensors:
    """As test suites do it: every query head gets a copy of its keys, unless all have the same."""
    if len(k) > 1:
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    logits = (q @ k.mT * scale).masked_fill(future(q.shape[1], k.shape[1]), -math.inf)
    return {"out": logits.softmax(-1) @ v}


def folded(q: Tensor, kv_heads: int) -> Tensor:
    """The heads of a group as rows of one head, so that their keys are read once."""
    return q.reshape(kv_heads, -1, q.shape[2])


def fused(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensors:
    heads, queries, _ = q.shape
    kv_heads, keys, head_dim = k.shape
    width = v.shape[2]
    if width < head_dim:  # the flash kernel wants values as wide as the keys, and MLA's are their prefix
        v = k
    if queries == keys:  # only then can it skip masked tiles
        out = scaled_dot_product_attention(
            q[None], k[None], v[None], is_causal=True, scale=scale, enable_gqa=True
        )
    else:
        mask = ~future(queries, keys).repeat(heads // kv_heads, 1) if queries > 1 else None
        out = scaled_dot_product_attention(folded(q, kv_heads)[None], k[None], v[None], mask, scale=scale)
    return {"out": out.reshape(heads, queries, -1)[..., :width]}


def folded_logits(q: Tensor, k: Tensor, scale: float) -> Tensor:
    heads, queries, _ = q.shape
    logits = (folded(q * scale, len(k)) @ k.mT).view(heads, queries, -1)
    logits[..., -queries:].masked_fill_(future(queries, queries), -math.inf)
    return logits


def matmul(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensors:
    return {"out": (folded(folded_logits(q, k, scale).softmax(-1), len(v)) @ v).view(*q.shape[:2], -1)}


def bf16_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensors:
    logits = folded_logits(q, k, scale)
    top = logits.amax(-1, keepdim=True)
    weights = logits.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    out = (folded(weights.copy_(weights.bfloat16()), len(v)) @ v).view(*q.shape[:2], -1) / total
    return {"out": out.bfloat16(), "lse": (top + total.log())[..., 0]}


def v4_entries(cache: Tensor, slots: Tensor, numbers: Tensor) -> Tensor:
    """The entries in these slots of a "v4" cache, as [k,512]. `numbers` has each FP8 code's value."""
    page_size = cache.shape[1]
    fronts, scales = cache.flatten(1).tensor_split([576 * page_size], 1)
    places = (slots // page_size, slots % page_size)
    front = fronts.unflatten(1, (page_size, 576))[places]
    exponents = scales.unflatten(1, (page_size, 8))[places][:, :7, None].to(numbers.dtype) - 127
    codes = numbers.index_select(0, front[:, :448].flatten().int()).view(-1, 7, 64)
    tail = front[:, 448:].view(torch.bfloat16).to(numbers.dtype)
    return torch.cat([codes.mul_(exponents.exp2_()).flatten(1), tail], 1)


def sparse_mla(case: Case, one: Callable[..., Tensors], dtype: torch.dtype = torch.float64) -> Tensors:
    x = case.inputs
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).to(dtype)
    lists = [(x["kv_cache"], x["indices"]), (x["extra_cache"], x["extra_indices"])]
    results = []
    for token, q in enumerate(x["q"]):
        k = torch.cat([v4_entries(cache, slots[token], numbers) for cache, slots in lists])[None]
        results.append(one(q[:, None].to(dtype), k, k, case.params["scale"]))
    return {name: torch.stack([result[name][:, 0] for result in results]) for name in results[0]}


def index_cache(cache: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Views of the codes' bytes, [pages,P,d], and of the scales, [pages,P]."""
    split = cache.shape[1] // (head_dim + 4) * head_dim
    return cache[:, :split].unflatten(1, (-1, head_dim)), cache[:, split:].view(torch.float32)


def index_logits(case: Case, dtype: torch.dtype) -> Tensors:
    q, weights = case.inputs["q"].to(dtype), case.inputs["weights"].to(dtype)
    codes, scales = index_cache(case.inputs["cache"], q.shape[2])
    page_size = codes.shape[1]
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).to(dtype)  # a table is quicker than the cast
    logits = torch.full((len(q), case.inputs["block_table"].shape[1] * page_size), -math.inf, dtype=dtype)
    for tokens, keys, pages in case.requests(page_size):
        k = numbers.index_select(0, codes.index_select(0, pages).flatten().int()).view(-1, q.shape[2])[:keys]
        row = (weights[tokens, None] @ (q[tokens] @ k.T).relu_())[:, 0] * scales[pages].flatten()[:keys]
        logits[tokens, :keys] = row.masked_fill_(future(*row.shape), -math.inf)
    return {"logits": logits}


def top_places(logits: Tensor, k: int) -> Tensor:
    """Every row must have k scores."""
    return logits.topk(k, sorted=False).indices.int()


def topk(case: Case) -> Tensors:
    """Comparing is exact in any type, so the scores stay as they are."""
    return {"indices": top_places(case.inputs["logits"], case.params["k"])}


def rotate(x: Tensor, positions: Tensor, rope_dim: int) -> Tensor:
    """RoPE on [T,H,d], and the Hadamard transform."""
    angles = positions[:, None, None] * 10000 ** (torch.arange(0, rope_dim, 2, dtype=x.dtype) / -rope_dim)
    a, b, rest = x.tensor_split([rope_dim // 2, rope_dim], -1)
    turned = torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)
    hadamard = torch.ones(1, 1, dtype=x.dtype)
    while len(hadamard) < x.shape[2]:
        hadamard = torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=x.dtype), hadamard)
    return turned @ hadamard / math.sqrt(len(hadamard))


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    mantissa, exponent = x.frexp()  # a cast to bf16 would round twice, by way of fp32
    rounded = torch.ldexp((mantissa * 256).round() / 256, exponent).float()
    scales = rounded.abs().amax(-1).clamp(min=1e-4) * (1 / 448)
    return (rounded / scales[..., None]).to(FP8), scales


def indexer(case: Case, dtype: torch.dtype) -> Tensors:
    x = {name: tensor.to(dtype) for name, tensor in case.inputs.items() if tensor.is_floating_point()}
    heads, head_dim = len(x["w_gate"]), len(x["wk"])
    q = (x["q_latent"] @ x["wq"].T).unflatten(1, (heads, head_dim))
    k = layer_norm(x["hidden"] @ x["wk"].T, [head_dim], x["k_norm_weight"], x["k_norm_bias"], 1e-6)[:, None]
    (q_codes, q_scales), (k_codes, k_scales) = (
        quantize(rotate(y, case.inputs["positions"], case.params["rope_dim"])) for y in (q, k)
    )
    weights = x["hidden"] @ x["w_gate"].T / math.sqrt(heads * head_dim) * q_scales
    cache = case.inputs["cache"].clone()
    codes, scales = index_cache(cache, head_dim)
    slots = torch.unravel_index(case.inputs["slot_mapping"], scales.shape)
    codes[slots], scales[slots] = k_codes[:, 0].view(torch.uint8), k_scales[:, 0]
    stages = {"weights": weights, "cache": cache}
    stages |= index_logits(Case(case.inputs | stages | {"q": q_codes}, {}), dtype)
    indices = top_places(stages["logits"], case.params["k"])
    return stages | {"q_codes": q_codes, "q_scales": q_scales, "indices": indices}


ATTENTION: dict[str, Callable[[Case], Tensors]] = {
    "plain": partial(attend, one=plain),
    "fused": partial(attend, one=fused),
    "matmul": partial(attend, one=matmul),
    "kernel": partial(attend, one=bf16_kernel, dtype=torch.float32),
}
TYPES = {"plain": torch.float64, "kernel": torch.float32}
ROUTES: dict[str, dict[str, Callable[[Case], Tensors]]] = {
    "attention": ATTENTION,
    "mla_decode": ATTENTION,
    "sparse_mla": {
        "matmul": partial(sparse_mla, one=matmul),
        "kernel": partial(sparse_mla, one=bf16_kernel, dtype=torch.float32),
    },
    "index_logits": {route: partial(index_logits, dtype=dtype) for route, dtype in TYPES.items()},
    "indexer": {route: partial(indexer, dtype=dtype) for route, dtype in TYPES.items()},
    "topk": dict.fromkeys(TYPES, topk),
}
