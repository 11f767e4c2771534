"""Writes case files with the shapes, features and kinds of value of each kernel's own project's tests.

`subjects.py` names each test, and gives its tolerances.
The tests run the whole product of their parameters. Here a sample of it takes each value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

import attncheck
from engine_check.mutants.subjects import SUBJECTS

Tensor = Any
Inputs = dict[str, Tensor]
Cases = Iterator[tuple[str, Inputs, dict[str, Any]]]  # a file's name, its inputs and its parameters

_SEED = 0
_BF16, _F16, _F32, _FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def _ints(values: Any) -> Tensor:
    return torch.as_tensor(values).int()


def _offsets(lengths: Any) -> Tensor:
    return torch.nn.functional.pad(_ints(lengths).cumsum(0), (1, 0)).int()


def _normal(dtype: Any, *shape: int, mean: float = 0, deviation: float = 1) -> Tensor:
    return torch.normal(mean, deviation, shape).to(dtype)


def _dealt(count: int, *axes: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """`count` points of the axes' product. Each axis deals out its values in turn, in a random order."""
    orders = [torch.randperm(count).tolist() for _ in axes]
    for places in zip(*orders, strict=True):
        yield tuple(axis[place % len(axis)] for axis, place in zip(axes, places, strict=True))


# vLLM's two batches, as each request's (Lq, Lk).
_MIXED = ((1, 1328), (5, 18), (129, 463))
_DECODE = ((1, 523), (1, 37), (1, 2011))


def _vllm_batch(lengths: Sequence[tuple[int, int]], head_counts: Sequence[int], head_dim: int) -> Inputs:
    """Each entry of the table is a random page. vLLM has 2,048 or 32,768 pages, and this has 256."""
    pages, page_size = 256, 16
    heads, kv_heads = head_counts
    lq, lk = zip(*lengths, strict=True)
    return {
        "q": _normal(_BF16, sum(lq), heads, head_dim),
        "k_cache": _normal(_BF16, pages, page_size, kv_heads, head_dim),
        "v_cache": _normal(_BF16, pages, page_size, kv_heads, head_dim),
        "cu_seqlens_q": _offsets(lq),
        "seq_lens": _ints(lk),
        "block_table": _ints(torch.randint(pages, (len(lk), -(-max(lk) // page_size)))),
    }


def _vllm_params(window: int, softcap: float, num_splits: int = 0) -> dict[str, Any]:
    return {"causal": True, "window_left": window - 1, "softcap": softcap, "num_splits": num_splits}


def attention() -> Cases:
    features = product((0, 256), (0, 50))
    for lengths, head_dim, (window, softcap) in product((_MIXED, _DECODE), (40, 72, 80, 128, 256), features):
        heads = ((4, 4), (8, 2))[int(torch.randint(2, ()))]
        yield "paged", _vllm_batch(lengths, heads, head_dim), _vllm_params(window, softcap)
    for lengths, heads, head_dim, window, softcap in _dealt(
        6, (_MIXED, _DECODE), ((4, 4), (8, 2)), (80, 128, 256), (0, 256), (0, 50)
    ):
        inputs = _vllm_batch(lengths, heads, head_dim)
        for name, descale in (("q", "q_descale"), ("k_cache", "k_descale"), ("v_cache", "v_descale")):
            inputs |= {name: inputs[name].to(_FP8), descale: torch.ones(len(lengths), heads[1])}
        yield "fp8", inputs, _vllm_params(window, softcap)


def unified_attention() -> Cases:
    """A `num_splits` of 1 is vLLM's 2D kernel. With 0, a batch of decodes gets its 3D kernel."""
    for lengths, num_splits in ((_MIXED, 1), (_DECODE, 1), (_DECODE, 0)):
        for heads, head_dim, (window, softcap) in _dealt(
            8, ((8, 2), (5, 1), (4, 4)), (128, 256), list(product((0, 64, 128, 256), (0, 50)))
        ):
            yield "paged", _vllm_batch(lengths, heads, head_dim), _vllm_params(window, softcap, num_splits)


def _extend_batch(lengths: Sequence[tuple[int, int]], heads: int, kv_heads: int, head_dim: int) -> Inputs:
    """`lengths` has each request's prefix and new tokens. The slots are in order, and all in use."""
    lq, lk = [new for _, new in lengths], [prefix + new for prefix, new in lengths]
    values = {"mean": 0.1, "deviation": 0.2}
    return {
        "q": _normal(_BF16, sum(lq), heads, head_dim, **values),
        "k_cache": _normal(_BF16, sum(lk), 1, kv_heads, head_dim, **values),
        "v_cache": _normal(_BF16, sum(lk), 1, kv_heads, head_dim, **values),
        "cu_seqlens_q": _offsets(lq),
        "kv_indptr": _offsets(lk),
        "kv_indices": _ints(range(sum(lk))),
        "kv_last_page_len": _ints([1] * len(lk)),
    }


def extend_attention() -> Cases:
    """SGLang draws 19 prefixes and 19 numbers of new tokens, each up to 6,164, for 12 or 64 heads.

    One such batch is far past the emulator's budget. These have three requests: one with a long prefix, one
    with many new tokens, and a short one. They have SGLang's groups of 3 and 8 heads, on fewer KV heads.
    """

    def lengths() -> list[tuple[int, int]]:
        ranges = ((2000, 6165), (1, 300), (1, 300), (500, 1000), (1, 150), (1, 150))
        drawn = [int(torch.randint(low, high, ())) for low, high in ranges]
        return list(zip(drawn[::2], drawn[1::2], strict=True))

    for kv_heads, head_dim, has_mask in ((1, 128, False), (1, 96, False), (2, 80, False), (1, 80, True)):
        batch = lengths()
        inputs = _extend_batch(batch, 3 * kv_heads, kv_heads, head_dim)
        if has_mask:  # which is the causal one
            masks = (torch.ones(new, prefix + new, dtype=torch.bool).tril(prefix) for prefix, new in batch)
            inputs["custom_mask"] = torch.cat([mask.flatten() for mask in masks])
        yield "causal", inputs, {"causal": True}
    for window_left in (-1, 127):
        yield "window", _extend_batch(lengths(), 8, 1, 128), {"causal": True, "window_left": window_left}


def paged_decode() -> Cases:
    """Every request has the same length, and the pages are in order.

    FlashInfer compiles a module for each head size, so these keep to the sizes of ci/engines. Its tests have
    heads of 128 and 256, in FP8 too. The long requests come in smaller batches than there.
    """
    for batch, length, page_size, heads, kv_heads, head_dim, kv_dtype, window_left in (
        (12, 54, 8, 32, 4, 256, _F16, -1),
        (17, 97, 1, 4, 4, 256, _F16, -1),
        (128, 54, 16, 4, 4, 256, _F16, -1),
        (12, 512, 16, 4, 4, 256, _F16, -1),
        (17, 97, 16, 32, 4, 256, _F16, -1),
        (128, 97, 8, 4, 4, 256, _F16, -1),
        (2, 2048, 1, 32, 4, 256, _F16, -1),
        (1, 16_384, 8, 4, 4, 256, _F16, -1),
        (12, 97, 8, 32, 4, 64, _FP8, -1),
        (17, 512, 1, 4, 4, 64, _FP8, -1),
        (32, 1, 16, 4, 4, 256, _F16, 533),
        (13, 99, 1, 8, 1, 256, _F16, 33),
        (13, 3, 1, 8, 4, 256, _F16, 33),
        (3, 1999, 16, 4, 4, 256, _F16, 33),
        (3, 199, 16, 4, 1, 256, _F16, 33),
        (1, 1999, 1, 8, 4, 256, _F16, 533),
    ):
        pages = -(-length // page_size)
        inputs = {
            "q": _normal(_F16, batch, heads, head_dim),
            "k_cache": _normal(kv_dtype, batch * pages, page_size, kv_heads, head_dim),
            "v_cache": _normal(kv_dtype, batch * pages, page_size, kv_heads, head_dim),
            "cu_seqlens_q": _offsets([1] * batch),
            "kv_indptr": _offsets([pages] * batch),
            "kv_indices": _ints(range(batch * pages)),
            "kv_last_page_len": _ints([(length - 1) % page_size + 1] * batch),
        }
        yield "paged", inputs, {"window_left": window_left}


def _flashmla_batch(lq: int, lk: list[int], heads: int) -> Inputs:
    """As in FlashMLA, unused slots hold NaN, and unused entries of the table are far out of range."""
    page_size, width = 64, 4 * -(-max(lk) // 256)
    table = _ints(torch.randperm(len(lk) * width)).view(len(lk), width)
    cache = _normal(_BF16, table.numel(), page_size, 576, deviation=0.1)
    for pages, length in zip(table, lk, strict=True):
        unused = torch.arange(length, width * page_size)
        cache[pages[unused // page_size], unused % page_size] = torch.nan
        pages[-(-length // page_size) :] = 2_147_480_000
    return {
        "q": _normal(_BF16, len(lk) * lq, heads, 576, deviation=0.1),
        "kv_cache": cache,
        "cu_seqlens_q": _offsets([lq] * len(lk)),
        "seq_lens": _ints(lk),
        "block_table": table,
    }


def mla_decode() -> Cases:
    """Lengths are equal, or normal around their mean. The longest come in smaller batches."""

    def varied(batch: int, lq: int, mean: int) -> list[int]:
        return list(torch.normal(mean, mean / 2, (batch,)).clamp(min=lq).int().tolist())

    all_lq, all_heads, either = (1, 2, 4), (1, 3, 9, 63, 64, 126, 128), (False, True)
    points = [
        *_dealt(21, (1, 2, 6), all_lq, (20, 140), all_heads, either, either),
        *_dealt(2, (64,), all_lq, (20, 140), (3, 9), either, either),
        *_dealt(5, (1, 2), all_lq, (4096,), all_heads, either, either),
    ]
    batches = [
        (lq, varied(batch, lq, mean) if is_varied else [mean] * batch, heads, causal)
        for batch, lq, mean, heads, is_varied, causal in points
    ]
    batches += [(2, [0, *varied(2, 2, 4096), 0], heads, causal) for heads, causal in ((3, False), (9, True))]
    for lq, lk, heads, causal in batches:
        params = {"scale": 576**-0.5, "latent_dim": 512, "causal": causal}
        yield "dense", _flashmla_batch(lq, lk, heads), params


def topk() -> Cases:
    """All rows have the same length. SGLang has 1, 132, 256 or 4,096 rows, and most of these have 8."""
    forms = (None, False), (None, True), ("page_table", False), ("page_table", True), ("offsets", True)
    sizes = (8, 2048), (8, 4096), (8, 16_384), (1, 65_536)
    for (mapping, has_starts), (rows, length) in [*product(forms, sizes), (forms[1], (132, 4096))]:
        inputs = {"logits": _normal(_F32, rows, 131_072), "lengths": _ints([length] * rows)}
        if has_starts:
            inputs["starts"] = _ints(torch.randint(2048, (rows,)))
        if mapping == "offsets":
            inputs["offsets"] = _ints(torch.randint(1024, (rows,)))
        if mapping == "page_table":
            inputs["page_table"] = _ints(range(length)).repeat(rows, 1)
            inputs["cu_seqlens_q"] = _offsets([1] * rows)
        yield "mapped" if mapping else "plain", inputs, {"k": 2048}


def _trees() -> Inputs:
    """Two random trees of SGLang's size: 6 nodes, a root with two children, and a vocabulary of 20.

    As there, each node's logits favour one token. One tree is accepted to a depth of 3, and the other to 2.
    Both paths go through the root's second child. Nodes are numbered at random, so links may point down.
    """
    nodes, vocab = 6, 20
    candidates = torch.stack([torch.randperm(vocab - 1)[:nodes] for _ in range(2)])
    next_token, next_sibling = torch.full((2, 2, nodes), -1)
    favoured = torch.full((2, nodes), vocab - 1)  # which no draft has
    for tree, depth in enumerate((3, 2)):
        order = (1 + torch.randperm(nodes - 1)).tolist()
        rejected, accepted = order[depth:], order[:depth]
        for branch in (rejected, accepted):
            next_token[tree, branch[:-1]] = torch.tensor(branch[1:])
        next_token[tree, 0], next_sibling[tree, rejected[0]] = rejected[0], accepted[0]
        favoured[tree, [0, *accepted[:-1]]] = candidates[tree, accepted]
    return {
        "candidates": candidates,
        "retrieve_index": torch.arange(2 * nodes).view(2, nodes),
        "next_token": next_token,
        "next_sibling": next_sibling,
        "logits": torch.ones(2, nodes, vocab).scatter(2, favoured[..., None], 10),
    }


def verify_tree_greedy() -> Cases:
    yield "tree", _trees(), {"steps": 3}


def verify_sampling() -> Cases:
    """SGLang's temperature of 0.01 puts all of a node's probability on one token."""
    inputs = _trees()
    inputs["target_probs"] = (inputs.pop("logits") / 0.01).softmax(-1)
    for threshold in (1, 0):
        coins = {"coins": torch.rand(inputs["candidates"].shape), "final_coins": torch.rand(2)}
        yield "tree", inputs | coins, {"steps": 3, "threshold_single": threshold, "threshold_acc": threshold}


def reshape_and_cache() -> Cases:
    """vLLM has 512 or 5,000 pages, and this has 32. Its K and V are views of one tensor; these are not."""
    tokens, heads, pages = 21, 8, 32
    sizes = ((64, 8), (80, 16), (256, 32))
    for (head_dim, page_size), dtype, is_fp8 in product(sizes, (_BF16, _F32), (False, True)):
        inputs = {"slot_mapping": torch.randperm(pages * page_size)[:tokens]}
        for name in "kv":
            inputs[name] = _normal(dtype, tokens, heads, head_dim)
            cache = torch.empty(pages, page_size, heads, head_dim).uniform_(-1, 1) * head_dim**-0.5
            inputs[f"{name}_cache"] = cache.to(_FP8 if is_fp8 else dtype)
            if is_fp8:
                inputs[f"{name}_scale"] = (inputs[name].max() / 64).float().view(1)
        yield "fp8" if is_fp8 else "f32" if dtype == _F32 else "bf16", inputs, {}


_CASES: dict[str, Callable[[], Cases]] = {
    "attention": attention,
    "topk": topk,
    "vllm_unified": unified_attention,
    "sglang_greedy": verify_tree_greedy,
    "mla_decode": mla_decode,
    "verify_sampling": verify_sampling,
    "sglang_extend": extend_attention,
    "flashinfer_decode": paged_decode,
    "vllm_cache": reshape_and_cache,
}


def write(name: str, folder: Path) -> None:
    """Writes a subject's files as TEST-NUMBER.safetensors, where TEST is a key of its `tolerances`."""
    torch.manual_seed(_SEED)
    folder.mkdir(parents=True, exist_ok=True)
    for number, (test, inputs, params) in enumerate(_CASES[name]()):
        attncheck.save(folder / f"{test}-{number:02}.safetensors", SUBJECTS[name].op, inputs, params)
