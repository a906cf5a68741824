"""embedding."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import FLOATS, widen
from opdock.ops.graph.csr import DST, Grouping, group
from opdock.ops.graph.edge_chunks import EdgeChunks
from opdock.ops.graph.messages import Message
from opdock.ops.indices import INT32_MAX, INTEGERS, below, check_countable, check_shape
from opdock.ops.moe.row_maps import BAD, take
from opdock.plugin import Call, RowAccess, TensorMeta
from opdock.runtime.define import define_op


def _check(call: Call) -> None:
    check_countable(call, "indices")
    check_shape(call, "weight", "rows", "width")
    rows, padding = call["weight"].shape[0], call["padding_idx"]
    if isinstance(rows, int) and rows >= INT32_MAX:
        raise call.error("weight", f"has {rows} rows", f"at most {INT32_MAX - 1}")
    if padding is not None and not -rows <= padding < rows:
        raise call.error("padding_idx", f"is {padding}", f"None, or {-rows} to {rows - 1}")


def _describe(call: Call) -> list[RowAccess]:
    return [RowAccess("gather", call["weight"].shape[0], call["weight"].shape[1], call["indices"].numel, call.dtype)]


def _rows(indices: Tensor, weight: Tensor) -> Tensor:
    flat = indices.flatten().long()
    if weight.device.type == "cpu":
        found = weight.index_select(0, flat)
    else:
        found = take(weight, torch.where((flat >= 0) & (flat < weight.shape[0]), flat, BAD))
    return found.view(*indices.shape, weight.shape[1])


def _positions_by_row(indices: Tensor, rows: int) -> Grouping:
    """Each position is an edge into its row, so that the graph ops can sum a row's gradients in a fixed order."""
    ids = indices.flatten()
    return group((ids.clamp(-1, rows) if ids.dtype == torch.int64 else ids).int().expand(2, -1), DST, rows)


def _backward(call: Call, grad_out: Tensor, indices: Tensor) -> tuple[Tensor]:
    rows, width = call["weight"].shape
    walk, grad = (
        EdgeChunks.grouped(*_positions_by_row(indices, rows), "v"),
        widen(grad_out).reshape(indices.numel(), width),
    )
    if call["padding_idx"] is not None:
        grad = grad.masked_fill((indices.flatten().long() == call["padding_idx"] % rows)[:, None], 0)
    total = Message.of("copy_rhs", None, "u", grad, "e").sums(walk.at_once() if torch.is_grad_enabled() else walk)
    return (walk.checked(total).to(grad_out.dtype),)


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def sample(shape: tuple[int, ...], rows: int, width: int, dtype: torch.dtype = torch.int64) -> dict[str, Any]:
        return {"indices": make(*shape, dtype=dtype, high=rows - 1), "weight": make(rows, width)}

    yield "batch", sample((2, 7), 9, 40)
    yield "padding", sample((11,), 4, 37, torch.int32) | {"padding_idx": -3}
    yield "frequent rows", sample((300,), 3, 16, torch.int16)
    yield "one id", sample((), 5, 2050)
    yield "no ids", sample((2, 0), 5, 8)


@define_op(
    "llm.embedding",
    argument_dtypes={"indices": INTEGERS, "weight": FLOATS},
    check=_check,
    index_rules=lambda args: [below("indices", args["indices"].flatten(), args["weight"].shape[0])],
    outputs={"out": lambda call: TensorMeta.contiguous((*call["indices"].shape, call["weight"].shape[1]), call.dtype)},
    describe=_describe,
    forward=lambda call, indices, weight, padding_idx: (_rows(indices, weight),),
    backward=_backward,
    differentiable=["weight"],
    saves=["indices"],
    differentiable_backward=True,
    samples=_samples,
    workload=lambda make, rows, width=4096: {
        "indices": make(rows, dtype=torch.int64, high=rows),
        "weight": make(rows, width),
    },
)
def embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[indices]`. The row `padding_idx` is read like any other, but gets no gradient."""
    out = _rows(indices, widen(weight))
    if padding_idx is not None:
        out = torch.where((indices.long() == padding_idx % weight.shape[0]).unsqueeze(-1), out.detach(), out)
    return out.to(weight.dtype)
