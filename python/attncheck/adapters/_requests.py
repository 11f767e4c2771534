"""What a kernel that works row by row needs to know of a paged batch."""

from __future__ import annotations

import torch

from attncheck._tensors import Tensor
from attncheck.adapters._shared import Tensors


def requests_and_positions(inputs: Tensors) -> tuple[Tensor, Tensor]:
    """Of each row of q, in int32. A row that sees no key has request 0 if it is padding, and position -1."""
    ends, lengths = inputs["cu_seqlens_q"][1:].long(), inputs["seq_lens"].long()
    rows = torch.arange(len(inputs["q"]), device=ends.device)
    is_padding = rows >= ends[-1]
    requests = torch.searchsorted(ends, rows, right=True).masked_fill(is_padding, 0)
    positions = (lengths[requests] - ends[requests] + rows).masked_fill(is_padding, -1).clamp(min=-1)
    return requests.int(), positions.int()
