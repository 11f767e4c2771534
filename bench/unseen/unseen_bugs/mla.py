"""Models of MLA decode, and of the merge of its splits."""

import numpy as np

from .arrays import Params, Tensors, causal_mask, softmax, wide


def mla_decode(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """Causal, in the CSR form. The bug: the kernel takes pages to hold one token."""
    cache, cu_q, indptr = inputs["kv_cache"], inputs["cu_seqlens_q"], inputs["kv_indptr"]
    page_size, latent_dim = cache.shape[1], outputs["out"].shape[2]
    for b in range(len(cu_q) - 1):
        pages = inputs["kv_indices"][indptr[b] : indptr[b + 1]].astype(np.int64)
        if faulty:
            slots = pages
        else:
            lk = (len(pages) - 1) * page_size + inputs["kv_last_page_len"][b]
            slots = (pages[:, None] * page_size + np.arange(page_size)).ravel()[:lk]
        entries = wide(cache[slots // page_size, slots % page_size])
        rows = slice(cu_q[b], cu_q[b + 1])
        logits = params["scale"] * (wide(inputs["q"][rows]) @ entries.T)  # [Lq,H,Lk]
        logits = np.where(causal_mask(len(logits), len(slots))[:, None], logits, -np.inf)
        outputs["out"][rows] = softmax(logits) @ entries[:, :latent_dim]


def merge_states(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """The bug: a lone state bypasses the merge, which alone writes the LSE."""
    lses = wide(inputs["lses"])
    weights = np.moveaxis(softmax(np.moveaxis(lses, 0, -1)), -1, 0)[..., None]
    outputs["out"][...] = np.where(weights > 0, weights * wide(inputs["outs"]), 0).sum(axis=0)
    if not (faulty and len(lses) == 1):
        outputs["lse"][...] = np.logaddexp.reduce(lses, axis=0)
