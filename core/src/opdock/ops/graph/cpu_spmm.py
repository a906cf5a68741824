"""Sums of weighted rows on the CPU, where `embedding_bag` gathers and adds in one pass and outruns torch.sparse."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import widen
from opdock.ops.graph.edge_chunks import EdgeChunks, Operand
from opdock.runtime.base import torch_private

_PIECE = 64  # terms that are added one after another. A longer sum is cut up, so its error grows with its logarithm
_LEAST_PER_HEAD = 4  # each head costs a pass over the edges


def sum_of_products(walk: EdgeChunks, *factors: Operand) -> Tensor | None:
    """For each owner, the sum of one operand or of the product of two. None where this route does not apply."""
    if walk.device.type != "cpu" or not walk.in_parts or not walk.count:
        return None
    if not all(torch_private.is_plain(data) and data.numel() for data, _ in factors) or torch_private.tracing():
        return None
    table, *weights = sorted(factors, key=lambda factor: -math.prod(factor.data.shape[1:]))
    heads = _heads(table.data, weights[0].data) if weights else 1
    would_copy = heads != 1 or not table.data.is_contiguous() or table.data.element_size() < 4
    if heads is None or (table.at == "e" and would_copy):
        return None
    assert walk.offsets is not None
    everything = slice(0, walk.count)
    index, rows = walk.ids(table.at, everything), table.data.detach().reshape(table.data.shape[0], heads, -1)
    sums = []
    for head in range(heads):
        scale = None
        if weights:
            data, at = weights[0]
            scale = walk.read(Operand(data.detach().reshape(-1, heads)[:, head], at), everything).contiguous()
        sums.append(_bags(widen(rows[:, head]).contiguous(), index, walk.offsets.to(index.dtype), scale))
    return (sums[0] if heads == 1 else torch.stack(sums, 1)).view(-1, *table.data.shape[1:])


def _heads(table: Tensor, weights: Tensor) -> int | None:
    """How many weights a row has, if each covers a run of its features."""
    last = max((dim for dim in range(1, weights.ndim) if weights.shape[dim] != 1), default=0) + 1
    heads = math.prod(weights.shape[1:last])
    fits = weights.shape[1:last] == table.shape[1:last]
    return heads if fits and (heads == 1 or math.prod(table.shape[last:]) >= _LEAST_PER_HEAD) else None


def _bags(table: Tensor, index: Tensor, offsets: Tensor, scale: Tensor | None) -> Tensor:
    def sums(cuts: Tensor) -> Tensor:
        return F.embedding_bag(index, table, cuts, mode="sum", per_sample_weights=scale, include_last_offset=True)

    if int(offsets.diff().max()) <= _PIECE:
        return sums(offsets)
    cuts = torch.cat([offsets, torch.arange(0, index.shape[0], _PIECE, dtype=offsets.dtype, device="cpu")]).unique()
    pieces = sums(cuts)
    return _bags(pieces, torch.arange(pieces.shape[0], device="cpu"), torch.searchsorted(cuts, offsets), None)
