"""End offsets, checked and expanded on the device, in int32."""

import torch
from torch import Tensor

MOST_POSITIONS = 2**31 - 1


def checked(bins: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The offsets in int32, or zeros if they decrease or pass `total`; and whether they do."""
    ends = bins.long()
    bad = ((ends < torch.cat([ends.new_zeros(1), ends[:-1]])) | (ends > total)).any()
    return ends.masked_fill(bad, 0).int(), bad


def counts(ids: Tensor, size: int) -> Tensor:
    """How many of the 1-D int32 `ids`, which must be in range, equal each of `size` values."""
    return ids.new_zeros(size).index_add_(0, ids, torch.ones_like(ids))


def owners(ends: Tensor, count: int) -> Tensor:
    """The bin of each of `count` positions, or the number of bins for one past them all."""
    return counts(ends.clamp(0, count), count + 1)[:count].cumsum(0, dtype=torch.int32)
