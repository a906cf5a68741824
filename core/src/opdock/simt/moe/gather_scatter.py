"""The six gathers and scatters. A gather's backward is a scatter without weights, and a scatter's a weighted gather."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Call, Refusal
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.common.rows import Strides, packed, row_layout
from opdock.simt.moe import gather_scatter_kernels as kernels

_LOCATE_BLOCK = 256
_Indices = Sequence[Tensor]  # indices, bin_ids, bins and padded_bins, with None for what an op lacks


class Tile(NamedTuple):
    elements: int
    columns: int  # at most
    per_thread: int


# Measured on an H100 with 131072 rows of 2048.
TAKE_TILE, COMBINE_TILE, DOTS_TILE = Tile(4096, 128, 32), Tile(2048, 2048, 16), Tile(4096, 2048, 32)


def _tile(tile: Tile, width: int, profile: Profile) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    block = min(tile.columns, power_of_two(width))
    return tile.elements // block, block, profile.warps(tile.elements, tile.per_thread)


def plan_combine(
    shape: Sequence[int], strides: Strides, tokens: int, top_k: int, profile: Profile, *, checks: bool = False
) -> Launch:
    """For `launch(buffer, map, weights, out)`, with a buffer of this shape."""
    layout = row_layout(shape, [strides])
    rows, block, warps = _tile(COMBINE_TILE, layout.width, profile)
    unroll = next(count for count in range(8, 0, -1) if top_k % count == 0)
    return profile.launch(
        kernels.combine,
        (ceil_div(tokens, rows) * ceil_div(layout.width, block), 1, 1),
        (tokens, *layout.scalars),
        {"TOP_K": top_k, "UNROLL": unroll, "WIDTH": layout.width, "UNIT": layout.unit, "ROWS": rows, "BLOCK": block},
        warps,
        options=profile.asserting if checks else {},
    )


@dataclass(frozen=True)
class _Sizes:
    """What a call's launches are planned from."""

    tokens: int
    top_k: int
    experts: int
    buffer: tuple[int, ...]
    profile: Profile

    @property
    def scalars(self) -> tuple[int, int, int]:
        """The assignments, the buffer's rows, and an expert's capacity in a binned buffer."""
        return self.tokens * self.top_k, math.prod(self.buffer[:-1]), self.buffer[1] if len(self.buffer) == 3 else 0

    @property
    def search(self) -> dict[str, int]:
        return {"EXPERTS": self.experts, "STEPS": self.experts.bit_length()}

    def locate(self) -> Launch:
        grid, warps = (ceil_div(self.scalars[0], _LOCATE_BLOCK), 1, 1), self.profile.warps(_LOCATE_BLOCK, 1)
        return self.profile.launch(kernels.locate, grid, self.scalars, self.search | {"BLOCK": _LOCATE_BLOCK}, warps)

    def take(self, strides: Strides) -> Launch:
        width = self.buffer[-1]
        layout = row_layout((self.tokens, width), [strides])
        rows, block, warps = _tile(TAKE_TILE, width, self.profile)
        row_tiles, options = ceil_div(self.scalars[1], rows), self.profile.asserting
        tile = {"UNIT": layout.unit, "ROWS": rows, "BLOCK": block, "ASSERTS": bool(options)}
        return self.profile.launch(
            kernels.take,
            (row_tiles * ceil_div(width, block), 1, 1),
            (*self.scalars, row_tiles, *layout.scalars),
            self.search | {"TOP_K": self.top_k, "WIDTH": width} | tile,
            warps,
            options=options,
        )

    def combine(self, strides: Strides) -> Launch:
        return plan_combine(self.buffer, strides, self.tokens, self.top_k, self.profile, checks=True)

    def dots(self, strides: Strides, grad_strides: Strides) -> Launch:
        count, width = self.scalars[0], self.buffer[-1]
        own, grad = row_layout(self.buffer, [strides]), row_layout((self.tokens, width), [grad_strides])
        rows, block, warps = _tile(DOTS_TILE, width, self.profile)
        return self.profile.launch(
            kernels.dots,
            (ceil_div(count, rows), 1, 1),
            (count, *own.scalars, *grad.scalars),
            {
                "TOP_K": self.top_k,
                "WIDTH": width,
                "UNIT": own.unit,
                "GRAD_UNIT": grad.unit,
                "ROWS": rows,
                "BLOCK": block,
            },
            warps,
            options=self.profile.asserting,
        )


@dataclass(frozen=True)
class GatherScatterPlan:
    launch: Launch
    locate: Launch = field(repr=False)
    out_shape: tuple[int, ...] = field(repr=False)
    x_shape: tuple[int, ...] = field(repr=False)
    backward: Launch | None = field(repr=False)  # for the gradient of x
    dots: Launch | None = field(repr=False)  # for that of the weights


def plan(call: Call, profile: Profile) -> GatherScatterPlan | Refusal:
    x, out, gathers = call["x"], call.outputs[0], call.op.endswith("gather")
    tokens, buffer = (x, out) if gathers else (out, x)
    sizes = _Sizes(tokens.shape[0], call["top_k"], call["bins"].shape[0], buffer.shape, profile)
    if sizes.scalars[1] >= 2**31:
        return Refusal("the buffer has more rows than int32 can count")
    forward, backward = (sizes.take, sizes.combine) if gathers else (sizes.combine, sizes.take)
    strides = call.backward_strides
    return GatherScatterPlan(
        forward(x.strides),
        sizes.locate(),
        out.shape,
        x.shape,
        backward(strides["grad_out"]) if "x" in call.needs_grad else None,
        sizes.dots(strides["x"], strides["grad_out"]) if "weights" in call.needs_grad else None,
    )


def _rows(plan: GatherScatterPlan, indices: _Indices) -> Tensor:
    rows = torch.full_like(indices[0], kernels.BAD.value, dtype=torch.int32)
    plan.locate(*indices, rows)
    return rows


def _gather(plan: GatherScatterPlan, x: Tensor, indices: _Indices) -> tuple[Tensor]:
    out = x.new_empty(plan.out_shape)
    if out.numel():  # a capacity may be 0
        plan.launch(x, *indices, None, out)
    return (out,)


def _gather_backward(plan: GatherScatterPlan, grad_out: Tensor, indices: _Indices) -> tuple[Tensor]:
    grad_x = grad_out.new_empty(plan.x_shape)
    assert plan.backward
    plan.backward(grad_out, _rows(plan, indices), None, grad_x)
    return (grad_x,)


def _scatter(plan: GatherScatterPlan, x: Tensor, weights: Tensor | None, indices: _Indices) -> tuple[Tensor]:
    rows, out = _rows(plan, indices), x.new_empty(plan.out_shape)
    plan.launch(x, rows, *packed(weights), out)
    return (out,)


def _scatter_backward(
    plan: GatherScatterPlan, grad_out: Tensor, x: Tensor, weights: Tensor | None, indices: _Indices
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = grad_weights = None
    if plan.backward:
        grad_x = x.new_empty(plan.x_shape)
        plan.backward(grad_out, *indices, *packed(weights), grad_x)
    if weights is not None and plan.dots:
        grad_weights = weights.new_empty(weights.shape)
        plan.dots(x, grad_out, _rows(plan, indices), grad_weights)
    return grad_x, grad_weights


def gather(
    plan: GatherScatterPlan, x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int
) -> tuple[Tensor]:
    return _gather(plan, x, packed(indices, bin_ids, bins, None))


def padded_gather(
    plan: GatherScatterPlan,
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
    rows: int,
) -> tuple[Tensor]:
    return _gather(plan, x, packed(indices, bin_ids, bins, padded_bins))


def binned_gather(
    plan: GatherScatterPlan, x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int
) -> tuple[Tensor]:
    return _gather(plan, x, packed(indices, None, bins, None))


def scatter(
    plan: GatherScatterPlan,
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    top_k: int,
) -> tuple[Tensor]:
    return _scatter(plan, x, weights, packed(indices, bin_ids, bins, None))


def padded_scatter(
    plan: GatherScatterPlan,
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
) -> tuple[Tensor]:
    return _scatter(plan, x, weights, packed(indices, bin_ids, bins, padded_bins))


def binned_scatter(
    plan: GatherScatterPlan, x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> tuple[Tensor]:
    return _scatter(plan, x, weights, packed(indices, None, bins, None))


def gather_backward(
    plan: GatherScatterPlan, grad_out: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor
) -> tuple[Tensor]:
    return _gather_backward(plan, grad_out, packed(indices, bin_ids, bins, None))


def padded_gather_backward(
    plan: GatherScatterPlan, grad_out: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor
) -> tuple[Tensor]:
    return _gather_backward(plan, grad_out, packed(indices, bin_ids, bins, padded_bins))


def binned_gather_backward(plan: GatherScatterPlan, grad_out: Tensor, indices: Tensor, bins: Tensor) -> tuple[Tensor]:
    return _gather_backward(plan, grad_out, packed(indices, None, bins, None))


def scatter_backward(
    plan: GatherScatterPlan,
    grad_out: Tensor,
    x: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
) -> tuple[Tensor | None, Tensor | None]:
    return _scatter_backward(plan, grad_out, x, weights, packed(indices, bin_ids, bins, None))


def padded_scatter_backward(
    plan: GatherScatterPlan,
    grad_out: Tensor,
    x: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
    padded_bins: Tensor,
) -> tuple[Tensor | None, Tensor | None]:
    return _scatter_backward(plan, grad_out, x, weights, packed(indices, bin_ids, bins, padded_bins))


def binned_scatter_backward(
    plan: GatherScatterPlan, grad_out: Tensor, x: Tensor, weights: Tensor | None, indices: Tensor, bins: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    return _scatter_backward(plan, grad_out, x, weights, packed(indices, None, bins, None))
