"""The six gathers and scatters. A small kernel maps rows to assignments or back, and the others follow that map."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.plugin import Call, Chip, RowAccess
from opdock_ascend.composites.offsets import owners
from opdock_ascend.kernels.device import gather_scatter as device
from opdock_ascend.kernels.launch import Launch, Tiling
from opdock_ascend.kernels.layouts import as_floats, as_ids, as_table, unused

_BLOCKS = (16, 128, 1024)
MAP = Tiling(device.map_positions, (512,), 384)
TAKE = Tiling(device.take_rows, _BLOCKS, 48, indexes=True)
COMBINE = Tiling(device.combine_rows, _BLOCKS, 48, indexes=True)
DOTS = Tiling(device.dot_rows, _BLOCKS, 48, indexes=True)
_Bins = tuple[Tensor, Tensor | None, Tensor, Tensor | None]  # indices, bin_ids, bins and padded_bins
_Gradients = tuple[Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Plan:
    map: Launch
    take: Launch
    combine: Launch
    dots: Launch
    buffer: tuple[int, ...]  # its shape
    tokens: int
    top_k: int
    needs_grad: frozenset[str]

    @property
    def size(self) -> int:
        return math.prod(self.buffer[:-1])


def plan(call: Call, chip: Chip) -> Plan:
    (access,) = call.accesses
    tokens, width, count = access.rows, access.width, access.count
    buffer = (call.outputs[0] if access.kind == "gather" else call["x"]).shape
    size = math.prod(buffer[:-1])
    # Each direction is the other's backward, and both are gathers here: a token collects its own rows.
    of_tokens: RowAccess = replace(access, kind="gather", count=size)
    of_buffer = replace(of_tokens, rows=size, count=count)
    return Plan(
        MAP.by_tiles(chip, 1, count),
        TAKE.by_tiles(chip, size, width, [of_tokens]),
        COMBINE.by_tiles(chip, tokens, width, [of_buffer]),
        DOTS.launch(chip, count, DOTS.block_for(chip, width, [of_buffer])),
        buffer,
        tokens,
        call["top_k"],
        call.needs_grad,
    )


def _map(plan: Plan, given: _Bins, *, inverse: bool) -> Tensor:
    indices, bin_ids, bins, padded_bins = given
    count, experts, size = indices.shape[0], bins.shape[0], plan.size
    kind = device.BINNED if bin_ids is None else device.PLAIN if padded_bins is None else device.PADDED
    ids = starts = rooms = as_ids(indices, count)
    if kind is not device.PLAIN:
        starts = F.pad(bins.long().clamp(-1, count + 1).int(), (1, 0))
    if padded_bins is not None:
        rooms = F.pad(padded_bins.long().clamp(-1, size + 1).int(), (1, 0))
    if bin_ids is None:
        bin_ids = owners(starts[1:], count)
    found = ids.new_full(
        ((count if inverse else size) + plan.map.programs,), (device.BAD if inverse else device.NONE).value
    )
    sizes = count, experts, size, plan.buffer[-2]
    plan.map(ids, as_ids(bin_ids, experts), starts, rooms, found, *sizes, kind.value, int(inverse))
    return found


def _weights(weights: Tensor | None, like: Tensor) -> Tensor:
    return unused(like) if weights is None else as_floats(weights)


def _take(plan: Plan, x: Tensor, weights: Tensor | None, given: _Bins) -> Tensor:
    out, width = x.new_empty(plan.buffer), plan.buffer[-1]
    inputs = *as_table(x, width, plan.take.block), _map(plan, given, inverse=False), _weights(weights, x)
    plan.take(*inputs, out, plan.size, width, plan.tokens * plan.top_k, plan.top_k, int(weights is not None), 1)
    return out


def _combine(plan: Plan, buffer: Tensor, weights: Tensor | None, given: _Bins) -> tuple[Tensor]:
    width = plan.buffer[-1]
    out = buffer.new_empty(plan.tokens, width)
    inputs = *as_table(buffer, width, plan.combine.block), _map(plan, given, inverse=True), _weights(weights, buffer)
    plan.combine(*inputs, out, plan.tokens, width, plan.size, plan.top_k, int(weights is not None))
    return (out,)


def _combine_backward(plan: Plan, grad: Tensor, buffer: Tensor, weights: Tensor | None, given: _Bins) -> _Gradients:
    grad_buffer = _take(plan, grad, weights, given) if "x" in plan.needs_grad else None
    if weights is None or "weights" not in plan.needs_grad:
        return grad_buffer, None
    width, block, dots = plan.buffer[-1], plan.dots.block, weights.new_empty(weights.shape, dtype=torch.float32)
    inputs = *as_table(buffer, width, block), _map(plan, given, inverse=True), *as_table(grad, width, block)
    plan.dots(*inputs, dots, dots.shape[0], width, plan.size, plan.top_k)
    return grad_buffer, dots.to(weights.dtype)


def gather(plan: Plan, x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> tuple[Tensor]:
    return (_take(plan, x, None, (indices, bin_ids, bins, None)),)


def gather_backward(plan: Plan, grad_out: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor) -> tuple[Tensor]:
    return _combine(plan, grad_out, None, (indices, bin_ids, bins, None))


def padded_gather(
    plan: Plan, x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int, rows: int
) -> tuple[Tensor]:
    return (_take(plan, x, None, (indices, bin_ids, bins, padded_bins)),)


def padded_gather_backward(
    plan: Plan, grad_out: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor
) -> tuple[Tensor]:
    return _combine(plan, grad_out, None, (indices, bin_ids, bins, padded_bins))


def binned_gather(plan: Plan, x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> tuple[Tensor]:
    return (_take(plan, x, None, (indices, None, bins, None)),)


def binned_gather_backward(plan: Plan, grad_out: Tensor, indices: Tensor, bins: Tensor) -> tuple[Tensor]:
    return _combine(plan, grad_out, None, (indices, None, bins, None))


def scatter(
    plan: Plan, x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> tuple[Tensor]:
    return _combine(plan, x, weights, (indices, bin_ids, bins, None))


def scatter_backward(
    plan: Plan, grad_out: Tensor, x: Tensor, weights: Tensor | None, indices: Tensor, bin_ids: Tensor, bins: Tensor
) -> _Gradients:
    return _combine_backward(plan, grad_out, x, weights, (indices, bin_ids, bins, None))


def padded_scatter(
    plan: Plan,
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
) -> tuple[Tensor]:
    return _combine(plan, x, weights, (indices, bin_ids, bins, padded_bins))


def padded_scatter_backward(
    plan: Plan,
    grad_out: Tensor,
    x: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
    padded_bins: Tensor,
) -> _Gradients:
    return _combine_backward(plan, grad_out, x, weights, (indices, bin_ids, bins, padded_bins))


def binned_scatter(
    plan: Plan, x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> tuple[Tensor]:
    return _combine(plan, x, weights, (indices, None, bins, None))


def binned_scatter_backward(
    plan: Plan, grad_out: Tensor, x: Tensor, weights: Tensor | None, indices: Tensor, bins: Tensor
) -> _Gradients:
    return _combine_backward(plan, grad_out, x, weights, (indices, None, bins, None))
