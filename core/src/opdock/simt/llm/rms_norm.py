"""Plans and launches for rms_norm and fused_add_rms_norm, whose kernels are in rms_norm_kernels.py."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Call, Refusal
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.common.partial_sums import plan_sum
from opdock.simt.common.rows import RowLayout, packed, row_layout
from opdock.simt.llm.rms_norm_kernels import norm_backward, norm_dots, norm_forward, norm_wide

_CONTIGUOUS = torch.contiguous_format
_MAX_COLUMN_TILES = 65535  # the limit of a grid's second axis

# Measured with benchmarks/tune.py on an H100 and an H200.
_MAX_ONE_PASS = 16384  # a wider row does not fit in a program's registers
_WIDE_BLOCK = 2048  # backward's share of such a row
_SHARED_ROW, _PARTS = 2**17, 32  # from this width, a few rows gain more from so many programs each than a launch costs
_SMALL_TILE, _LARGE_TILE = 2048, 8192  # elements
_PREFETCH = 56 * 1024  # bytes in flight per core: fewer leave the memory idle, and half as many again cost 10%
_SHARED_RESERVE = 24 * 1024  # bytes that reductions and layout changes take besides the prefetch buffers


class Tile(NamedTuple):
    rows: int
    block: int
    warps: int
    stages: int = 1
    programs_per_core: int = 1


def forward_tile(width: int, profile: Profile) -> Tile:
    if width > _MAX_ONE_PASS:
        return Tile(1, 2 * _WIDE_BLOCK, profile.warps(2 * _WIDE_BLOCK, 8))
    block = power_of_two(width)
    elements = max(block, _SMALL_TILE)
    # Masked lanes cost instructions and move no bytes, so a padded row takes fewer, fuller threads.
    return Tile(elements // block, block, profile.warps(elements, 16 if width == block else 32))


def backward_tile(width: int, bytes_per_column: int, profile: Profile) -> Tile:
    """`bytes_per_column` counts all the tensors that the kernel reads row by row."""
    if width > _MAX_ONE_PASS:
        return Tile(1, _WIDE_BLOCK, profile.warps(_WIDE_BLOCK, 8), 1, 4)
    block = power_of_two(width)
    elements = _SMALL_TILE if block <= _SMALL_TILE else max(block, _LARGE_TILE)
    rows, warps = elements // block, profile.warps(elements, 8 if block < 256 else 32)
    tile_bytes = rows * width * bytes_per_column
    ahead = 3 if 2 * tile_bytes < _PREFETCH else 2
    ahead = min(ahead, max(0, profile.shared_memory - _SHARED_RESERVE) // (elements * bytes_per_column))
    if block > _LARGE_TILE:
        ahead = 0  # no registers are left to prefetch with
    return Tile(rows, block, warps, ahead + 1, max(1, round(_PREFETCH / (max(ahead, 1) * tile_bytes))))


@dataclass(frozen=True)
class _Wide:
    squares: Launch | None  # where programs share a row
    main: Launch

    def __call__(self, x: Tensor, residual: Tensor | None, *rest: Tensor | None) -> None:
        squares = None
        if self.squares:
            squares = x.new_empty(self.squares.grid[:2], dtype=torch.float32)
            self.squares(x, residual, None, None, None, None, squares)
        self.main(x, residual, *rest, squares)


@dataclass(frozen=True)
class _Backward:
    needs_copy: bool
    dots: Launch | None  # for rows wider than a tile
    main: Launch
    total: Launch | None  # for the weight's gradient


@dataclass(frozen=True)
class NormPlan:
    launch: Launch | _Wide
    needs_copy: bool
    is_dense: bool = field(repr=False)  # x. Naming a memory format is a twentieth of a small call's time
    rstd_shape: tuple[int, ...] | None = field(repr=False)
    needs_grad_x: bool = field(repr=False)
    backward: _Backward | None = field(repr=False)


def plan(call: Call, profile: Profile) -> NormPlan | Refusal:
    x, residual, weight = call["x"], call.args.get("residual"), call["weight"]
    layout = row_layout(x.shape, [x.strides, residual and residual.strides])
    if layout.width > _MAX_COLUMN_TILES * _WIDE_BLOCK:
        return Refusal(f"takes rows of at most {_MAX_COLUMN_TILES * _WIDE_BLOCK} elements")
    tile = forward_tile(layout.width, profile)
    scalars = *layout.scalars, weight.strides[0] if weight else 0, call["offset"], call["eps"]
    launch: Launch | _Wide
    if layout.width > tile.block:
        parts = _parts(layout, profile)
        constants = _constants(call, layout.unit, PARTS=parts, BLOCK=tile.block)
        new = partial(profile.launch, norm_wide, (layout.rows, parts, 1), scalars, constants, tile.warps)
        launch = _Wide(new() if parts > 1 else None, new())
    else:
        grid = ceil_div(layout.rows, tile.rows), 1, 1
        constants = _constants(call, layout.unit, ROWS=tile.rows, BLOCK=tile.block)
        launch = profile.launch(norm_forward, grid, (layout.rows, *scalars), constants, tile.warps)
    rstd = call.residuals[0]
    backward = _plan_backward(call, profile) if call.needs_grad else None
    rstd_shape, needs_grad_x = rstd.shape if rstd else None, call.gradients[0] is not None
    return NormPlan(launch, layout.needs_copy, x == x.dense(), rstd_shape, needs_grad_x, backward)


def _parts(layout: RowLayout, profile: Profile) -> int:
    return _PARTS if layout.width >= _SHARED_ROW and layout.rows < profile.cores else 1


def _constants(call: Call, unit: int, **tile: int) -> dict[str, int]:
    rounds = call["casting"] == "llama" and call.dtype != torch.float32
    return {"WIDTH": call["x"].shape[-1], "UNIT": unit, "ROUND_FIRST": rounds, **tile}


def _plan_backward(call: Call, profile: Profile) -> _Backward:
    strides, is_fused = call.backward_strides, "residual" in call.args
    grad_total, (weight_stride,) = strides["grad_total"] if is_fused else None, strides["weight"] or (0,)
    layout = row_layout(call["x"].shape, [strides["grad_y"], strides["total" if is_fused else "x"], grad_total])
    rows, width = layout.rows, layout.width
    tile = backward_tile(width, call.dtype.itemsize * (2 if grad_total is None else 3), profile)
    column_tiles = ceil_div(width, tile.block)
    programs = min(ceil_div(rows, tile.rows), max(1, profile.cores * tile.programs_per_core // column_tiles))
    scale = weight_stride, call["offset"]
    constants = _constants(call, layout.unit, ROWS=tile.rows, BLOCK=tile.block, STAGES=tile.stages)
    main = profile.launch(
        norm_backward, (programs, column_tiles, 1), (rows, *layout.scalars, *scale), constants, tile.warps
    )
    dots = total = None
    if column_tiles > 1 and call.gradients[0]:
        constants = {"WIDTH": width, "UNIT": layout.unit, "BLOCK": tile.block}
        grid = rows, _parts(layout, profile), 1
        dots = profile.launch(norm_dots, grid, (*layout.scalars[:-4], *scale), constants, tile.warps)
    if call.gradients[1]:
        total = plan_sum(programs, width, profile)
    return _Backward(layout.needs_copy, dots, main, total)


def rms_norm(
    plan: NormPlan, x: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
) -> tuple[Tensor, Tensor | None]:
    y = torch.empty_like(x) if plan.is_dense else torch.empty_like(x, memory_format=_CONTIGUOUS)
    rstd = None if plan.rstd_shape is None else x.new_empty(size=plan.rstd_shape, dtype=torch.float32)
    plan.launch(x.contiguous() if plan.needs_copy else x, None, weight, y, None, rstd)
    return y, rstd


def fused_add_rms_norm(
    plan: NormPlan, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    if plan.needs_copy:
        x, residual = packed(x, residual)
    y, total = torch.empty_like(x, memory_format=_CONTIGUOUS), torch.empty_like(x, memory_format=_CONTIGUOUS)
    rstd = None if plan.rstd_shape is None else x.new_empty(size=plan.rstd_shape, dtype=torch.float32)
    plan.launch(x, residual, weight, y, total, rstd)
    return y, total, rstd


def rms_norm_backward(
    plan: NormPlan, grad_y: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    return fused_add_rms_norm_backward(plan, grad_y, None, x, weight, rstd)


def fused_add_rms_norm_backward(
    plan: NormPlan, grad_y: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor | None, rstd: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    step = plan.backward
    assert step
    if step.needs_copy:
        grad_y, total, grad_total = packed(grad_y, total, grad_total)
    rstd = rstd.contiguous()
    grad_x = torch.empty_like(total, memory_format=_CONTIGUOUS) if plan.needs_grad_x else None
    dots = partials = grad_weight = None
    if step.dots:
        dots = rstd.new_empty(step.dots.grid[:2])
        step.dots(grad_y, total, weight, rstd, dots)
        dots = dots.sum(1) if dots.shape[1] > 1 else dots
    if step.total:
        partials = rstd.new_empty(step.main.grid[0], total.shape[-1])
    step.main(grad_y, total, grad_total, weight, rstd, dots, grad_x, partials)
    if step.total and weight is not None:
        grad_weight = torch.empty_like(weight, memory_format=_CONTIGUOUS)
        step.total(partials, grad_weight)
    return grad_x, grad_weight
