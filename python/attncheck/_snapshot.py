"""A call's inputs as they were before it ran: copies on the host, with only the cache pages in use."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncheck._tensors import _INTEGER_NAMES, Bits, Tensor, _is_torch

_CACHES = ("k_cache", "v_cache", "k_scale_cache", "v_scale_cache", "kv_cache", "cache")
_READ_BY_TABLE = (
    "attention",
    "cascade_attention",
    "dcp_attention",
    "mla_decode",
    "mla_prefill",
    "index_logits",
    "block_scores",
)
_CACHE_WRITES = ("write_kv_cache", "write_mla_cache", "write_index_cache")
_TOKEN_AXES = {"HND": 2, "striped": 3, "shuffled": 3}  # of k_cache, by layout
_SCALE_BYTES = 4  # for each key in the indexer's cache

Indices = NDArray[np.int64]


def _as_integers(tensor: Tensor) -> Tensor:
    """torch indexes and compares FP8 only in some releases, and NaN must equal itself."""
    if not _is_torch(tensor):
        return tensor.view(_INTEGER_NAMES[tensor.itemsize])
    return tensor.detach().view(getattr(sys.modules["torch"], _INTEGER_NAMES[tensor.element_size()]))


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True) if _is_torch(tensor) else copy.deepcopy(tensor)


def _take(cache: Tensor, pages: Indices, axis: int = 0) -> Tensor:
    """Gathers on the cache's own device, so that no other page travels."""
    if not _is_torch(cache):
        return np.take(cache, pages, axis)
    index = sys.modules["torch"].from_numpy(pages).to(cache.device)
    return _as_integers(cache).index_select(axis, index).cpu().view(cache.dtype)


def _changed_pages(before: Tensor, after: Tensor) -> Indices:
    differs = (_as_integers(before) != _as_integers(after)).reshape(len(before), -1).any(1)
    return np.flatnonzero(differs.cpu().numpy() if _is_torch(differs) else differs)


class Snapshot:
    def __init__(self, op: str, inputs: Mapping[str, Tensor], params: Mapping[str, Any]) -> None:
        self._op = op
        self.params = {name: host_copy(value) for name, value in params.items()}
        self.live = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        is_paged = op in (*_READ_BY_TABLE, *_CACHE_WRITES, "sparse_mla")
        self._caches = [name for name in _CACHES if is_paged and name in self.live]
        self.in_place = self._caches if op in _CACHE_WRITES else []
        paged = (*self._caches, "extra_cache")
        self.inputs = {name: host_copy(x) for name, x in self.live.items() if name not in paged}
        if not self._caches:
            return
        if op in _CACHE_WRITES:  # a stray write may land in any page
            for name in self._caches:
                cache = self.live[name]
                self.inputs[name] = cache.detach().clone() if _is_torch(cache) else cache.copy()
        elif op == "sparse_mla":
            self._keep_listed_slots("indices", "topk_length")
            if "extra_cache" in self.live:  # which has pages of its own
                self._caches = ["extra_cache"]
                self._keep_listed_slots("extra_indices", "extra_length")
        else:
            self._keep_pages_in_table()

    def written_caches(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """After a cache write, cuts its caches down to the pages that it should have changed, or did."""
        if self._op not in _CACHE_WRITES:
            return {}
        after = {name: outputs.get(name, self.live[name]) for name in self._caches}
        changed = [_changed_pages(self.inputs[name], after[name]) for name in self._caches]
        slots = self._indices("slot_mapping")
        pages = self._renumber("slot_mapping", slots >= 0, self._page_size(), np.concatenate(changed))
        for name in self._caches:
            self.inputs[name] = _take(self.inputs[name], pages)
        return {name: _take(cache, pages) for name, cache in after.items()}

    @property
    def _page_axis(self) -> int:
        return 1 if self._op == "dcp_attention" else 0

    def _index_key_bytes(self) -> int:
        width = int(self.live["k" if self._op in _CACHE_WRITES else "q"].shape[-1])
        if "q_scale" in self.live:
            return width + int(self.live["q_scale"].shape[-1])
        return width // 2 + width // 32 if self.params.get("format") == "mxfp4" else width + _SCALE_BYTES

    def _page_size(self) -> int:
        """The tokens that one entry of a table stands for."""
        shape = self.live[self._caches[0]].shape
        if self._op == "dcp_attention":
            return int(shape[0] * shape[2])
        if self._caches == ["cache"]:
            return int(shape[1] if len(shape) == 3 else shape[1] // self._index_key_bytes())
        return int(shape[_TOKEN_AXES.get(self.params.get("layout", "NHD"), 1)])

    def _indices(self, name: str) -> Indices:
        if name not in self.inputs:
            raise ValueError(f"{self._op} needs the input '{name}'")
        bits = Bits.of(name, self.inputs[name])
        if bits.dtype not in ("i32", "i64"):
            raise ValueError(f"{name} is {bits.dtype}, but must be i32 or i64")
        return bits.array.astype(np.int64)

    def _renumber(self, name: str, used: NDArray[np.bool_], slots_in_page: int, extra: Any = ()) -> Indices:
        """Points the used entries of a table into the pages that are kept, and returns those pages."""
        table, dtype = self._indices(name), Bits.of(name, self.inputs[name]).array.dtype
        named, offsets = np.divmod(table[used], slots_in_page)
        count = min(self.live[cache].shape[self._page_axis] for cache in self._caches)
        if (outside := named[(named < 0) | (named >= count)]).size:  # which would be fatal on a GPU
            raise ValueError(f"{name} names page {outside[0]}, but {self._caches[0]} has {count} pages")
        pages = np.union1d(named, np.asarray(extra, np.int64))
        if pages.size == 0:
            pages = np.arange(min(count, 1))  # for the unused entries to name
        table = np.minimum(table, 0)
        table[used] = np.searchsorted(pages, named) * slots_in_page + offsets
        self.inputs[name] = table.astype(dtype)
        return pages

    def _keep(self, pages: Indices) -> None:
        for name in self._caches:
            self.inputs[name] = _take(self.live[name], pages, self._page_axis)

    def _keep_listed_slots(self, lists: str, lengths: str) -> None:
        slots = self._indices(lists)
        used = slots >= 0
        if lengths in self.inputs:
            used &= np.arange(slots.shape[1]) < self._indices(lengths)[:, None]
        self._keep(self._renumber(lists, used, self._page_size()))

    def _keep_pages_in_table(self) -> None:
        if "kv_indptr" in self.inputs:
            name, ends = "kv_indices", self._indices("kv_indptr")
            entries = np.arange(len(self._indices(name)))
            used = (entries >= ends[0]) & (entries < ends[-1])
        else:
            name = "block_table"
            lengths = self._indices("context_lens" if self._op == "dcp_attention" else "seq_lens")
            if self._op == "index_logits":
                lengths = lengths // self.params.get("ratio", 1)
            used = np.arange(self._indices(name).shape[1]) * self._page_size() < lengths[:, None]
        self._keep(self._renumber(name, used, 1))
