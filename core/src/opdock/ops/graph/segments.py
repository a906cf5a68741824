"""segment_reduce and segment_softmax: over consecutive runs of rows, given by their lengths."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from opdock.ops.floats import check_floating, widen
from opdock.ops.graph import reductions, samples
from opdock.ops.graph.edge_chunks import EdgeChunks
from opdock.ops.graph.edge_softmax import softmax, softmax_gradient
from opdock.ops.graph.messages import RHS, Message
from opdock.ops.graph.reductions import Reduce, Ties
from opdock.ops.indices import INT32_MAX, check_integer, check_shape
from opdock.plugin import Call, IndexRule, RowAccess, TensorMeta, like
from opdock.runtime.define import define_op


def _check(call: Call) -> None:
    check_integer(call, "lengths")
    check_shape(call, "lengths", "segments")
    check_floating(call, "values")
    shape = call["values"].shape
    if not shape:
        raise call.error("values", "has shape []", "[rows, ...]")
    if isinstance(shape[0], int) and shape[0] >= INT32_MAX:
        raise call.error("values", f"has {shape[0]} rows", f"at most {INT32_MAX - 1}, as positions are int32")


def _length_rules(args: Mapping[str, Any]) -> Iterator[IndexRule]:
    rows, wide = args["values"].shape[0], args["lengths"].long()
    yield IndexRule("lengths", wide, (wide >= 0) & (wide <= rows), f"lengths from 0 to {rows}, the rows of `values`")
    total = wide.sum()
    yield IndexRule("lengths", total, total == rows, f"a sum of {rows}, the rows of `values`", "adds up to")


def _out(call: Call) -> TensorMeta:
    return TensorMeta.contiguous((*call["lengths"].shape, *call["values"].shape[1:]), call.dtype)


def _describe(call: Call) -> list[RowAccess]:
    (count, *features), combine = call["values"].shape, call.args.get("reduce", "sum")
    return [RowAccess("scatter", call["lengths"].shape[0], math.prod(features), count, call.dtype, combine, "sorted")]


def _as_edges(lengths: Tensor, values: Tensor) -> tuple[EdgeChunks, Message]:
    return EdgeChunks.segments(lengths, values.shape[0]), Message.of("copy_rhs", None, "u", values, "e")


def _reduce_forward(call: Call, lengths: Tensor, values: Tensor, reduce: Reduce, ties: Ties) -> tuple[Any, ...]:
    return reductions.reduced(*_as_edges(lengths, values), reduce, ties, bool(call.needs_grad))


def _reduce_backward(
    call: Call, grad_out: Tensor, lengths: Tensor, values: Tensor, winners: Tensor | None, extremes: Tensor | None
) -> tuple[Tensor]:
    walk, message = _as_edges(lengths, values)
    shares = reductions.shares(walk, grad_out, call["reduce"], call["ties"], winners)
    return (message.gradient(walk, RHS, shares, values, reductions.winning(walk, message, winners, extremes)),)


@define_op(
    "graph.segment_reduce",
    check=_check,
    index_rules=_length_rules,
    outputs={"out": _out},
    residuals=reductions.residuals(_out),
    describe=_describe,
    forward=_reduce_forward,
    backward=_reduce_backward,
    differentiable=["values"],
    unread=lambda call: ["values"] if call["reduce"] in ("sum", "mean") else [],
    samples=samples.segment_reduce,
    workload=samples.segments_workload,
)
def segment_reduce(lengths: Tensor, values: Tensor, reduce: Reduce = "sum", *, ties: Ties = "first") -> Tensor:
    """[rows, ...] to [segments, ...]: `reduce` over each run of `lengths[i]` rows, and 0 for an empty one.

    The gradient of a maximum or minimum goes to the first row that reached it, or with "split" to all equally.
    """
    return reductions.differentiably(*_as_edges(lengths, widen(values)), reduce, ties).to(values.dtype)


def _softmax_backward(call: Call, grad_out: Tensor, out: Tensor, lengths: Tensor) -> tuple[Tensor]:
    return (softmax_gradient(EdgeChunks.segments(lengths, out.shape[0]), grad_out, out),)


@define_op(
    "graph.segment_softmax",
    check=_check,
    index_rules=_length_rules,
    outputs={"out": like("values")},
    describe=_describe,
    forward=lambda call, lengths, values: (softmax(EdgeChunks.segments(lengths, values.shape[0]), values),),
    backward=_softmax_backward,
    differentiable=["values"],
    saves=["out", "lengths"],
    differentiable_backward=True,
    samples=samples.segment_softmax,
    workload=samples.segments_workload,
)
def segment_softmax(lengths: Tensor, values: Tensor) -> Tensor:
    """A softmax of [rows, ...] within each run of `lengths[i]` rows, for each feature."""
    return softmax(EdgeChunks.segments(lengths, values.shape[0]).at_once(), widen(values)).to(values.dtype)
