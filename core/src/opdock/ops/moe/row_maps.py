"""Moves rows between tokens and an expert-sorted buffer, in plain PyTorch. The references share these steps.

A map gives a row for each of its entries: a row's number, NONE or BAD.
"""

import torch
from torch import Tensor

from opdock.ops.floats import widen, working_dtype

NONE = -1  # padding, or a dropped assignment: it reads as zeros
BAD = -2  # an index was out of range: it reads as NaN


def take(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`. What the map does not name cannot leak, NaN included."""
    shape = (rows.shape[0], *[1] * (table.ndim - 1))
    filler = torch.where(rows == BAD, torch.nan, 0.0).to(table.dtype).view(shape)
    if table.shape[0] == 0:
        return filler + table.sum(0)  # zeros, which keep the table in the autograd graph
    return torch.where((rows >= 0).view(shape), table.index_select(0, rows.clamp(min=0).long()), filler)


def scattered(values: Tensor, targets: Tensor, size: int, default: int) -> Tensor:
    """A map with `values` at `targets`. Targets outside it are ignored."""
    places = torch.where((targets >= 0) & (targets < size), targets, size).long()
    return torch.full((size + 1,), default, dtype=values.dtype, device=values.device).scatter(0, places, values)[:size]


def tokens_of(assignments: Tensor, top_k: int) -> Tensor:
    return torch.where(assignments >= 0, assignments // max(top_k, 1), assignments)


def combine(buffer: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the weighted sum of its rows of `buffer`. `rows` and `weights` are [tokens, top_k]."""
    total = buffer.new_zeros(rows.shape[0], buffer.shape[1], dtype=working_dtype(buffer.dtype))
    for choice, own in enumerate(rows.unbind(1)):
        term = widen(take(buffer, own))
        if weights is not None:
            term = term * torch.where(own == NONE, 0, weights[:, choice]).to(term.dtype)[:, None]
        total = total + term
    return total.to(buffer.dtype)
