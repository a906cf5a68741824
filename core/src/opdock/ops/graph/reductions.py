"""Reduces messages at their destinations. spmm and segment_reduce share these steps and their two residuals.

`winners` is int32: with ties="first" the edge that gave each maximum or minimum, or -1; with "split" how many did.
`extremes`, for "split" alone, is the result before it is rounded.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from opdock.ops.floats import widen, working_dtype
from opdock.ops.graph.edge_chunks import EdgeChunks, Fold, Operand, along_rows
from opdock.ops.graph.messages import Message
from opdock.ops.indices import INT32_MAX
from opdock.plugin import Call, TensorMeta

Reduce = Literal["sum", "mean", "max", "min"]
Ties = Literal["first", "split"]


def residuals(out: Callable[[Call], TensorMeta]) -> dict[str, Callable[[Call], TensorMeta | None]]:
    def winners(call: Call) -> TensorMeta | None:
        return TensorMeta.contiguous(out(call).shape, torch.int32) if call["reduce"] in ("max", "min") else None

    def extremes(call: Call) -> TensorMeta | None:
        needed = winners(call) and call["ties"] == "split"
        return TensorMeta.contiguous(out(call).shape, working_dtype(call.dtype)) if needed else None

    return {"winners": winners, "extremes": extremes}


def reduced(
    walk: EdgeChunks, message: Message, reduce: Reduce, ties: Ties, trains: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The result and the residuals."""
    ndim = len(message.features) + 1
    if reduce in ("sum", "mean"):
        total = message.sums(walk)
        total = total / walk.degrees(ndim).clamp(min=1) if reduce == "mean" else total
        return walk.checked(total).to(message.dtype), None, None
    how: Fold = "max" if reduce == "max" else "min"
    has_edges = walk.degrees(ndim) > 0
    best = torch.where(has_edges, walk.fold(partial(message.values, walk), message.features, how), 0)
    out = walk.checked(best).to(message.dtype)
    if not trains:
        return out, None, None
    ties_with = partial(_ties_with, walk, message, best)
    if ties == "split":
        return out, walk.fold(lambda part: ties_with(part).int(), message.features, "sum"), best.clone()

    def candidates(part: slice) -> Tensor:
        return torch.where(ties_with(part), along_rows(walk.ids("e", part).int(), ndim), INT32_MAX)

    return out, torch.where(has_edges, walk.fold(candidates, message.features, "min"), -1), None


def differentiably(walk: EdgeChunks, message: Message, reduce: Reduce, ties: Ties) -> Tensor:
    """The result in the working dtype, for autograd: a maximum is the mean of the messages that won."""
    walk = walk.at_once()
    if reduce in ("sum", "mean"):
        return reduced(walk, message, reduce, ties, False)[0]
    lhs, rhs = (Operand(data.detach(), at) for data, at in message.operands)
    constant = Message(message.op, (lhs, rhs), message.features)
    _, winners, extremes = reduced(walk, constant, reduce, ties, True)
    won = winning(walk, constant, winners, extremes)
    assert winners is not None and won is not None
    total = walk.fold(lambda part: message.values(walk, part, won(part)), message.features, "sum")
    return walk.checked(total / winners.clamp(min=1) if ties == "split" else total)


def winning(
    walk: EdgeChunks, message: Message, winners: Tensor | None, extremes: Tensor | None
) -> Callable[[slice], Tensor] | None:
    """Which messages take a share of the gradient; None if all do."""
    if winners is None:
        return None
    if extremes is not None:
        return partial(_ties_with, walk, message, extremes)
    return lambda part: walk.read(Operand(winners, "v"), part) == along_rows(walk.ids("e", part), winners.ndim)


def shares(walk: EdgeChunks, grad: Tensor, reduce: Reduce, ties: Ties, winners: Tensor | None) -> Operand:
    """The gradient that each winning message gets. `walk` is by destination."""
    if reduce == "mean":
        grad = widen(grad) / walk.degrees(grad.ndim).clamp(min=1)
    elif winners is not None and ties == "split":
        grad = widen(grad) / winners.clamp(min=1)
    return Operand(grad, "v")


def _ties_with(walk: EdgeChunks, message: Message, best: Tensor, part: slice) -> Tensor:
    """A NaN message makes its destination NaN, so it always wins."""
    values = message.values(walk, part)
    return (values == walk.read(Operand(best, "v"), part)) | values.isnan()
