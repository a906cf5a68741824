"""Expert parallelism: send each token to the ranks that hold its experts, and bring the results back.

Every rank of the group calls `dispatch`, `combine` and backward, in the same order, even if it has no tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opdock.ops import moe
from opdock.ops.floats import FLOATS
from opdock.ops.indices import INTEGERS
from opdock.runtime.base import environment
from opdock.runtime.dispatch.function import autocast_dtype
from opdock.runtime.execution import assertions
from opdock.runtime.schema.call import argument_error

__all__ = ["Dispatched", "combine", "dispatch"]

_DISPATCH, _COMBINE = "parallel.dispatch", "parallel.combine"
# What the ranks must agree on, and the values that a number stands for.
_AGREED: dict[str, Sequence[object] | None] = {
    "`num_experts`": None,
    "the width of `x`": None,
    "the dtype of `x`": FLOATS,
    "the dtype under autocast": FLOATS,
    "whether gradients are enabled": (False, True),
}


@dataclass(frozen=True)
class _Trip:
    """One exchange, as this rank sees it. Rows past those that travel are ignored going in and zero coming out."""

    group: Any
    sent: list[int]
    received: list[int]
    rows_in: int
    rows_out: int

    def reverse(self) -> _Trip:
        return _Trip(self.group, self.received, self.sent, self.rows_out, self.rows_in)

    def run(self, rows: Tensor) -> Tensor:
        out, arriving = rows.new_empty(self.rows_out, *rows.shape[1:]), sum(self.received)
        dist.all_to_all_single(
            out[:arriving], rows[: sum(self.sent)].contiguous(), self.received, self.sent, self.group
        )
        if arriving < self.rows_out:
            out[arriving:] = 0
        return out


class _Exchange(torch.autograd.Function):
    """An empty `tie` goes in and comes out. It puts the exchange in this rank's graph, whatever `rows` depends on."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tie: Tensor, trip: _Trip) -> tuple[Tensor, Tensor]:
        ctx.trip = trip
        return trip.run(rows), torch.empty_like(tie)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_tie: Tensor) -> tuple[Tensor, Tensor, None]:
        if torch.is_grad_enabled():  # `once_differentiable` would let `autograd.grad` return zeros
            raise RuntimeError(f"{_DISPATCH} and {_COMBINE} do not support create_graph")
        return ctx.trip.reverse().run(grad), grad_tie, None


@dataclass(frozen=True)
class _WayBack:
    trip: _Trip
    tie: Tensor
    routing: moe.Routing  # of this rank's tokens
    weights: Tensor
    local: moe.Routing | None  # of the rows that arrived, if they were moved
    dtype: torch.dtype
    checked: bool


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What `dispatch` brought to this rank's experts: one row for each choice of one of them, by any rank."""

    x: Tensor  # [rows, hidden]
    expert_ids: Tensor  # [rows, 1], int32, counted from this rank's first expert
    weights: Tensor  # [rows, 1], all ones: the router's weights stay with their tokens, and `combine` applies them
    bins: Tensor | None  # each local expert's end offset, or None without `sort`
    _way_back: _WayBack = field(repr=False)


def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    num_experts: int,
    group: dist.ProcessGroup | None = None,
    *,
    sort: bool = True,
) -> Dispatched:
    """Send `x` [tokens, hidden] to the experts that `expert_ids` and `weights`, both [tokens, top_k], chose.

    The group's ranks hold equal runs of the experts, in order. An id outside [0, num_experts) is sent nowhere. The host
    reads the device once. If one rank's arguments are bad, or the ranks disagree, every rank raises.

    Args:
        sort: order the rows by local expert, as `moe.grouped_mm` needs. `moe.experts` takes any order, so False saves
            it a pass over the rows each way.
    """
    if torch.compiler.is_dynamo_compiling():  # each rank would specialise on its own split sizes
        return torch.compiler.disable(dispatch)(x, expert_ids, weights, num_experts, group, sort=sort)  # type: ignore[no-any-return]
    ranks = _group_size(group)
    device = _device_for(group, x)
    try:
        _check_dispatch(x, expert_ids, weights, num_experts, sort, ranks, device)
        routing = moe.route(expert_ids, num_experts)
        rows = moe.gather(x, routing.indices, routing.bin_ids, routing.bins, expert_ids.shape[1])
    except Exception:
        _tell_ranks(_DISPATCH, group, [0] * (len(_AGREED) + 2), None, device)
        raise
    dtype = autocast_dtype(x) or x.dtype
    agreed = [num_experts, x.shape[1], FLOATS.index(x.dtype), FLOATS.index(dtype), torch.is_grad_enabled()]
    wishes = [rows.requires_grad, device.type == "cpu" or environment.DEBUG]
    sent, received, facts = _tell_ranks(
        _DISPATCH, group, agreed + wishes, routing.counts.view(ranks, -1).sum(1), device
    )
    for (what, meanings), values in zip(_AGREED.items(), facts, strict=False):
        _require_same(_DISPATCH, what, values, meanings)
    differentiated, checked = map(any, facts[len(_AGREED) :])

    own, trip = num_experts // ranks, _Trip(group, sent, received, rows.shape[0], sum(received))
    ids = trip.run(routing.bin_ids % own)
    rows, tie = _Exchange.apply(rows, x.new_empty(0).requires_grad_(differentiated), trip)
    local = moe.route(ids, own) if sort else None
    bins = None if local is None else local.bins
    if local is None or own == 1 or ranks == 1:  # each rank's rows arrive sorted
        local = None
    else:
        rows, ids = moe.gather(rows, local.indices, local.bin_ids, local.bins, 1), local.bin_ids
    way_back = _WayBack(trip.reverse(), tie, routing, weights, local, dtype, checked)
    return Dispatched(rows, ids[:, None], x.new_ones(ids.shape[0], 1), bins, way_back)


def combine(y: Tensor, sent: Dispatched) -> Tensor:
    """From `y`, which has a row for each of `sent.x`, the weighted sum for each of this rank's tokens: [tokens, width].

    The result has the dtype of `dispatch`'s `x`, or the autocast dtype if that ran under autocast. Ranks that differ
    in the width of `y` raise on the CPU. On an accelerator an assertion stops them, so that the host need not wait.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(combine)(y, sent)  # type: ignore[no-any-return]
    if not isinstance(sent, Dispatched):
        raise argument_error(_COMBINE, "sent", f"has type {type(sent).__name__}", "what `dispatch` returned", TypeError)
    back, device = sent._way_back, sent.x.device
    try:
        _check_matrix(_COMBINE, "y", y, FLOATS, device)
        if y.shape[0] != back.trip.rows_in:
            raise _shape_error(_COMBINE, "y", y, f"[{back.trip.rows_in}, width], a row for each of `sent.x`")
    except Exception:
        if back.checked:
            _tell_ranks(_COMBINE, back.trip.group, [0], None, device)
        raise
    if back.checked:
        unused = torch.zeros(len(back.trip.sent), dtype=torch.int64, device=device)
        (widths,) = _tell_ranks(_COMBINE, back.trip.group, [y.shape[1]], unused, device)[2]
        _require_same(_COMBINE, "the width of `y`", widths, None)
    elif len(back.trip.sent) > 1:  # the exchange itself would fill the result with whatever memory held
        own, others = torch.full((2, len(back.trip.sent)), y.shape[1], device=device)
        dist.all_to_all_single(others, own, group=back.trip.group)
        assertions.assert_all(others == own, f"{_COMBINE}: the ranks differ in the width of `y`")

    y, routing = y.to(back.dtype), back.routing  # a dtype that the ranks agreed on, as only bytes travel
    if back.local is not None:
        y = moe.scatter(y, back.local.indices, back.local.bin_ids, None, back.local.bins, 1)
    # Another rank's experts may need this rank's gradient, even if nothing here does.
    tie = back.tie if back.tie.requires_grad else y.new_empty(0).requires_grad_(torch.is_grad_enabled())
    y, _ = _Exchange.apply(y, tie, back.trip)
    return moe.scatter(y, routing.indices, routing.bin_ids, back.weights.flatten(), routing.bins, back.weights.shape[1])


def _group_size(group: Any) -> int:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{_DISPATCH}: torch.distributed is not initialised; call `init_process_group` first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        outside = group == dist.GroupMember.NON_GROUP_MEMBER
        found = "does not hold this rank" if outside else f"has type {type(group).__name__}"
        expected = "a process group that this rank is in, or None"
        raise argument_error(_DISPATCH, "group", found, expected, ValueError if outside else TypeError)
    return dist.get_world_size(group)


def _device_for(group: Any, x: object) -> torch.device:
    """x's device if the group serves it. Otherwise one on which this rank can still tell the others of its error."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return x.device if isinstance(x, Tensor) and x.device.type in served else torch.device(served[0])


def _tell_ranks(
    where: str, group: Any, facts: Sequence[int], sizes: Tensor | None, device: torch.device
) -> tuple[list[int], list[int], list[Sequence[int]]]:
    """`sizes` on the host, the size that each rank has for this one, and each fact's values by rank.

    No `sizes` says that this rank is about to raise. The message's length never depends on a user's arguments.
    """
    ranks = dist.get_world_size(group)
    told = torch.tensor([[-1, *facts]] * ranks, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    if sizes is not None:
        told[:, 0] = sizes
    heard = torch.empty_like(told)
    dist.all_to_all_single(heard, told, group=group)
    sent, received, *values = torch.cat([told[:, :1], heard], dim=1).T.tolist()
    if sizes is not None and min(received) < 0:
        raise RuntimeError(f"{where}: rank {received.index(-1)} of the group failed; its own error says why")
    return sent, received, values


def _require_same(where: str, what: str, values: Sequence[int], meanings: Sequence[object] | None) -> None:
    if len(set(values)) > 1:
        shown = [value if meanings is None else meanings[value] for value in values]
        raise ValueError(f"{where}: the ranks differ in {what}: {shown}; expected the same on all")


def _shape_error(where: str, name: str, tensor: Tensor, expected: str) -> Exception:
    return argument_error(where, name, f"has shape {list(tensor.shape)}", expected, ValueError)


def _check_matrix(where: str, name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if not isinstance(value, Tensor):
        raise argument_error(where, name, f"has type {type(value).__name__}", "a tensor", TypeError)
    if value.dtype not in dtypes:
        raise argument_error(where, name, f"has dtype {value.dtype}", " or ".join(map(str, dtypes)), TypeError)
    if value.device != device:
        raise argument_error(where, name, f"is on {value.device}", f"{device}, where the rows travel", ValueError)
    if value.ndim != 2:
        raise _shape_error(where, name, value, "2 dimensions")


def _check_dispatch(
    x: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: object, sort: object, ranks: int, device: torch.device
) -> None:
    _check_matrix(_DISPATCH, "x", x, FLOATS, device)
    _check_matrix(_DISPATCH, "expert_ids", expert_ids, INTEGERS, device)
    _check_matrix(_DISPATCH, "weights", weights, FLOATS, device)
    if expert_ids.shape[0] != x.shape[0] or expert_ids.shape[1] == 0:
        raise _shape_error(_DISPATCH, "expert_ids", expert_ids, f"[{x.shape[0]}, top_k], with a top_k of 1 or more")
    if weights.shape != expert_ids.shape:
        raise _shape_error(_DISPATCH, "weights", weights, f"{list(expert_ids.shape)}, as `expert_ids` has")
    if not isinstance(num_experts, int) or isinstance(num_experts, bool):
        raise argument_error(_DISPATCH, "num_experts", f"has type {type(num_experts).__name__}", "an int", TypeError)
    if num_experts < 1 or num_experts % ranks != 0:
        expected = f"a positive multiple of the group's size, {ranks}"
        raise argument_error(_DISPATCH, "num_experts", f"is {num_experts}", expected, ValueError)
    if not isinstance(sort, bool):
        raise argument_error(_DISPATCH, "sort", f"is {sort!r}", "True or False", TypeError)
