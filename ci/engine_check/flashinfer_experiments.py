"""FlashInfer's prefill with one bug mended. A failure is blamed on that bug only if the case then passes."""

from __future__ import annotations

from typing import Any

import flashinfer.prefill
import torch

import attncheck
from attncheck.adapters.flashinfer import paged_prefill, paged_prefill_nvfp4

__all__ = ["paged_prefill", "paged_prefill_nvfp4", "unsplit_prefill"]


@attncheck.kernel("attention", contract=paged_prefill.contract, framework="torch", device="cuda")
def unsplit_prefill(inputs: Any, params: Any, outputs: Any) -> Any:
    return paged_prefill(inputs, params | {"num_splits": 1}, outputs)


def _mask_indptr(qo_indptr: Any, kv_indptr: Any, last_page_len: Any, page_size: int) -> Any:
    entries = qo_indptr.diff() * flashinfer.get_seq_lens(kv_indptr, last_page_len, page_size)
    return torch.nn.functional.pad(entries.cumsum(0), (1, 0)).to(qo_indptr.dtype)


flashinfer.prefill._compute_page_mask_indptr = _mask_indptr
