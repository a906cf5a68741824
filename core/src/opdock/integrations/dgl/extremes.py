"""A maximum or minimum as DGL's kernels take it: from an infinity, which only a better message replaces.

So a NaN is skipped. Where nothing replaces the infinity, DGL's record of the winner stays as it began: row 0 for spmm,
which then gets the gradient, and no row for a segment.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opdock.ops import graph
from opdock.ops.graph.edge_chunks import along_rows
from opdock.ops.graph.messages import Binary, used
from opdock.ops.graph.reductions import Reduce

START = {"max": -math.inf, "min": math.inf}


def spmm(g: graph.Graph, op: Binary, reduce: Reduce, rows: Tensor) -> Tensor:
    """`op` is a copy of `rows`, and `g` has an edge."""
    numbers, start = _WithoutNan.apply(rows, START[reduce])
    out = graph.spmm(g, op, reduce, *used(op, numbers, numbers))
    return torch.where(_has_no_winner(out, g.in_degrees(), reduce), start, out)


def segment_reduce(lengths: Tensor, rows: Tensor, reduce: Reduce) -> Tensor:
    numbers, _ = _WithoutNan.apply(rows, START[reduce])
    out = graph.segment_reduce(lengths, numbers, reduce)
    return out.masked_fill(_has_no_winner(out, lengths, reduce), START[reduce])


def _has_no_winner(out: Tensor, counts: Tensor, reduce: Reduce) -> Tensor:
    return (out == START[reduce]) | along_rows(counts == 0, out.ndim)


class _WithoutNan(torch.autograd.Function):
    """The rows with `start` for each NaN, and one row of `start` whose gradient goes to the first of them.

    Backward needs no mask: a replaced NaN is the result only where there is no winner, and those get no gradient.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, start: float) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return rows.nan_to_num(start, math.inf, -math.inf), rows.new_full((1, *rows.shape[1:]), start)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_start: Tensor | None) -> tuple[Tensor, None]:
        if grad_start is not None:
            grad = torch.cat([grad[:1] + grad_start, grad[1:]])
        return grad, None
