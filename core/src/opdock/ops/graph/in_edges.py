"""in_edges, and the step that it shares with the other ops whose size depends on data."""

from typing import Any

import torch
from torch import Tensor

from opdock.ops.graph import samples
from opdock.ops.graph.csr import check_grouping, require_grouping
from opdock.ops.graph.ids import ID_DTYPES
from opdock.ops.indices import below, check_integer, check_shape, owners_of
from opdock.plugin import Call, TensorMeta
from opdock.runtime.define import define_op

Ranges = tuple[Tensor, Tensor]  # starts and lengths


def total_length(ranges: Ranges) -> int:
    total: Any = ranges[1].sum().item()
    torch._check(total >= 0)
    return total  # type: ignore[no-any-return]


def require_total(call: Call, ranges: Ranges) -> None:
    if (total := total_length(ranges)) != call["count"]:
        raise call.error("count", f"is {call['count']}", f"{total}, the entries that were asked for", IndexError)


def expanded(ranges: Ranges, count: int) -> tuple[Tensor, Tensor]:
    """The members of the ranges, one range after another: which range each is from, and its value."""
    starts, lengths = ranges
    ends = lengths.cumsum(0)
    which = owners_of(ends, count)
    return which, pick(starts - (ends - lengths), which) + torch.arange(count, device=starts.device)


def pick(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, and -1 for a place outside it."""
    size = values.shape[0]
    if size == 0:
        return values.new_full(places.shape, -1)
    return torch.where((places >= 0) & (places < size), values.index_select(0, places.clamp(0, size - 1)), -1)


def _ranges(dst_offsets: Tensor, nodes: Tensor) -> Ranges:
    offsets, places = dst_offsets.long(), nodes.long()
    return pick(offsets[:-1], places), pick(offsets.diff(), places).clamp(min=0)


def _check(call: Call) -> None:
    check_grouping(call, "by_dst", "dst_offsets", "edges", None, True)
    check_integer(call, "nodes")
    check_shape(call, "nodes", "nodes")


def _check_indices(call: Call, by_dst: Tensor, dst_offsets: Tensor, nodes: Tensor, count: int) -> None:
    require_grouping(call, "by_dst", by_dst, dst_offsets, None)
    require_total(call, _ranges(dst_offsets, nodes))


def _found(call: Call) -> TensorMeta:
    return TensorMeta.contiguous([call["count"]], torch.int32)


@define_op(
    "graph.in_edges",
    check=_check,
    index_rules=lambda args: [below("nodes", args["nodes"], args["dst_offsets"].shape[0] - 1)],
    check_indices=_check_indices,
    outputs={"src": _found, "dst": _found, "edge_ids": _found},
    from_data={"count": lambda by_dst, dst_offsets, nodes, count: total_length(_ranges(dst_offsets, nodes))},
    differentiable=(),
    dtypes=ID_DTYPES[:1],
    needs_kernel=False,
    samples=samples.in_edges,
)
def edges_into(
    by_dst: Tensor, dst_offsets: Tensor, nodes: Tensor, count: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` edges into each of `nodes` in turn."""
    assert count is not None
    _, places = expanded(_ranges(dst_offsets, nodes), count)
    return pick(by_dst[1], places), pick(by_dst[0], places), pick(by_dst[2], places)
