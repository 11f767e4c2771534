"""Models of the indexer's logits and of its top-k."""

import numpy as np

from .arrays import Array, Params, Tensors, wide


def pages_by_position(table: Array, b: int, lk: int, page_count: int) -> Array:
    """Entry j of the table's row b for key j, running on into the later rows.

    Where the real kernel would leave the table or the cache, this gives page 0.
    """
    entries = table[b:].ravel()[:lk]
    pages = np.pad(entries, (0, lk - len(entries)))
    return np.where((pages >= 0) & (pages < page_count), pages, 0)


def index_logits(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """The paged form. The bug: a key's position indexes the table, and its place in the page is lost."""
    q, cache, table, cu_q = inputs["q"], inputs["cache"], inputs["block_table"], inputs["cu_seqlens_q"]
    head_dim = q.shape[2]
    page_size = cache.shape[1] // (head_dim + 4)
    for b, lk in enumerate(inputs["seq_lens"].tolist()):
        if faulty and page_size > 1:
            page, place = pages_by_position(table, b, lk, len(cache)), np.zeros(lk, int)
        else:
            page, place = table[b, np.arange(lk) // page_size], np.arange(lk) % page_size
        page, place = page[:, None], place[:, None]
        keys = cache[page, place * head_dim + np.arange(head_dim)].view(q.dtype)  # [Lk,d]
        scales = cache[page, page_size * head_dim + place * 4 + np.arange(4)].view(np.float32)  # [Lk,1]
        rows = slice(cu_q[b], cu_q[b + 1])
        scores = np.maximum(wide(q[rows]) @ wide(keys).T, 0)  # [Lq,H,Lk]
        outputs["logits"][rows, :lk] = np.einsum("ih,ihj->ij", inputs["weights"][rows], scores) * scales.T


def topk(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """The bug: a row longer than k is read from column 0, wherever its window starts."""
    k, lengths = params["k"], inputs["lengths"]
    starts = inputs.get("starts", np.zeros_like(lengths))
    outputs["indices"][...] = -1
    for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        first = 0 if faulty and length > k else start
        columns = first + np.sort(np.argsort(inputs["logits"][row, first : first + length])[-k:])
        # The real kernel lists columns, which its caller turns into places.
        outputs["indices"][row, : len(columns)] = columns - start
