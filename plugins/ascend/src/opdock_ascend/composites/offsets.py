"""End offsets, checked and searched on the device, in int32."""

import torch
from torch import Tensor

MOST_POSITIONS = 2**31 - 1


def checked(bins: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The offsets in int32, or zeros if they decrease or pass `total`; and whether they do."""
    ends = bins.long()
    bad = ((ends < torch.cat([ends.new_zeros(1), ends[:-1]])) | (ends > total)).any()
    return ends.masked_fill(bad, 0).int(), bad


def owners(ends: Tensor, count: int) -> Tensor:
    """The bin of each of `count` positions, or the number of bins for one past them all."""
    positions = torch.arange(count, dtype=torch.int32, device=ends.device)
    return torch.searchsorted(ends.contiguous(), positions, right=True, out_int32=True)
