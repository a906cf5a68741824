"""replicate and topology. Each output finds its bin by bisection, so skewed bins cost nothing extra.

Every program first checks all the bins, and then loops over tiles, which bounds the cost of those checks.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call
from opdock.simt.common.launch import Launch, Profile, ceil_div
from opdock.simt.common.search import bins_before
from opdock.simt.moe.tiles import tile_for

_SIZES = ["rows", "length", "tiles", "column_tiles", "steps"]
_PROGRAMS_PER_CORE = 4
_CHECKED_AT_ONCE = tl.constexpr(2048)


@triton.jit
def _are_end_offsets(
    BINS: tl.tensor, b0: tl.tensor, experts: tl.tensor, total: tl.tensor, multiple: tl.tensor
) -> tl.tensor:
    bad = tl.zeros([_CHECKED_AT_ONCE], tl.int32)
    for first in range(0, experts, _CHECKED_AT_ONCE):
        expert = first + tl.arange(0, _CHECKED_AT_ONCE).to(tl.int64)
        end = tl.load(BINS + expert * b0, expert < experts, other=0)
        start = tl.load(BINS + (expert - 1) * b0, (expert > 0) & (expert < experts), other=0)
        bad |= ((end < start) | (end > total) | (end % multiple != 0)).to(tl.int32)
    return tl.max(bad) == 0


@triton.jit
def _place(
    tile: tl.tensor, column_tiles: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = (tile // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, (tile % column_tiles).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=_SIZES)
def replicate_forward(
    X: tl.tensor, BINS: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, length: tl.tensor, tiles: tl.tensor, column_tiles: tl.tensor, steps: tl.tensor,
    experts: tl.tensor, b0: tl.tensor, x0: tl.tensor, x1: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    good = _are_end_offsets(BINS, b0, experts, length, 1)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, column = _place(tile, column_tiles, ROWS, BLOCK)
        owner = bins_before(BINS, b0, experts, steps, column)[None, :]
        mask = (row[:, None] < rows) & (column[None, :] < length)
        x = tl.load(X + row[:, None] * x0 + owner * x1, mask & (owner < experts), other=0)
        x = tl.where(good, x, -1) if x.dtype.is_int() else tl.where(good, x.to(tl.float32), float("nan"))
        tl.store(OUT + row[:, None] * length + column[None, :], x, mask)
    tl.device_assert(good, "moe.replicate: `bins` decreases, or passes `num_outputs`")


@triton.jit(do_not_specialize=["sums", "length", "tiles"])
def replicate_gradient(
    GRAD: tl.tensor, BINS: tl.tensor, GRAD_X: tl.tensor,
    sums: tl.tensor, length: tl.tensor, tiles: tl.tensor, experts: tl.tensor, b0: tl.tensor,
    g0: tl.tensor, g1: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of a tile sums one bin of one row of the gradient."""
    good = _are_end_offsets(BINS, b0, experts, length, 1)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        index = tl.arange(0, ROWS) + tl.cast(tile, tl.int64) * ROWS
        row, expert, wanted = index // experts, index % experts, (index < sums) & good
        start = tl.load(BINS + (expert - 1) * b0, wanted & (expert > 0), other=0).to(tl.int64)
        size = tl.load(BINS + expert * b0, wanted, other=0) - start
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for first in range(0, tl.max(size), BLOCK):
            step = first + tl.arange(0, BLOCK).to(tl.int64)[None, :]
            grad = tl.load(GRAD + row[:, None] * g0 + (start[:, None] + step) * g1, step < size[:, None], other=0)
            total += grad.to(tl.float32)
        tl.store(GRAD_X + index, tl.where(good, tl.sum(total, 1), float("nan")), index < sums)


@triton.jit(do_not_specialize=_SIZES)
def topology_columns(
    BINS: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, length: tl.tensor, tiles: tl.tensor, column_tiles: tl.tensor, steps: tl.tensor,
    experts: tl.tensor, b0: tl.tensor, block_size: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    total = rows.to(tl.int64) * block_size
    last = tl.load(BINS + (tl.cast(experts, tl.int64) - 1) * b0)
    good = _are_end_offsets(BINS, b0, experts, total, block_size) & (last == total)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, column = _place(tile, column_tiles, ROWS, BLOCK)
        out = bins_before(BINS, b0, experts, steps, row * block_size)[:, None] * length + column[None, :]
        mask = (row[:, None] < rows) & (column[None, :] < length)
        tl.store(OUT + row[:, None] * length + column[None, :], tl.where(good, out, -1), mask)
    tl.device_assert(good, "moe.topology: `padded_bins` must rise in whole blocks to `output_block_rows` of them")


def _grid(tiles: int, profile: Profile) -> tuple[int, int, int]:
    return max(1, min(tiles, _PROGRAMS_PER_CORE * profile.cores)), 1, 1


def _spread(kernel: object, rows: int, length: int, experts: int, profile: Profile, *scalars: int) -> Launch:
    tile = tile_for(length, profile)
    column_tiles = ceil_div(length, tile.block)
    tiles = ceil_div(rows, tile.rows) * column_tiles
    sizes = rows, length, tiles, column_tiles, experts.bit_length(), experts
    grid = _grid(tiles, profile)
    return profile.launch(kernel, grid, (*sizes, *scalars), tile.constants, tile.warps, options=profile.asserting)


def _gradient(call: Call, profile: Profile) -> Launch:
    (rows, experts), length = call["x"].shape, call["num_outputs"]
    tile = tile_for(ceil_div(length, experts), profile)  # for the average bin
    tiles = ceil_div(rows * experts, tile.rows)
    scalars = rows * experts, length, tiles, experts, *call.backward_strides["bins"], *call.backward_strides["grad_out"]
    return profile.launch(replicate_gradient, _grid(tiles, profile), scalars, tile.constants, tile.warps)


@dataclass(frozen=True)
class ReplicatePlan:
    launch: Launch
    backward: Launch | None = field(repr=False)


def plan_replicate(call: Call, profile: Profile) -> ReplicatePlan:
    (rows, experts), strides = call["x"].shape, (*call["bins"].strides, *call["x"].strides)
    launch = _spread(replicate_forward, rows, call["num_outputs"], experts, profile, *strides)
    return ReplicatePlan(launch, _gradient(call, profile) if call.needs_grad else None)


def replicate(plan: ReplicatePlan, x: Tensor, bins: Tensor, num_outputs: int) -> tuple[Tensor]:
    out = x.new_empty(x.shape[0], num_outputs)
    plan.launch(x, bins, out)
    return (out,)


def replicate_backward(plan: ReplicatePlan, grad_out: Tensor, bins: Tensor) -> tuple[Tensor]:
    grad_x = grad_out.new_empty(grad_out.shape[0], bins.shape[0])
    assert plan.backward
    plan.backward(grad_out, bins, grad_x)
    return (grad_x,)


def plan_topology(call: Call, profile: Profile) -> Launch:
    bins, rows, columns = call["padded_bins"], call["output_block_rows"], call["output_block_columns"]
    return _spread(topology_columns, rows, columns, bins.shape[0], profile, *bins.strides, call["block_size"])


def topology(
    launch: Launch, padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int
) -> tuple[Tensor]:
    out = padded_bins.new_empty(output_block_rows * output_block_columns, dtype=torch.int16)
    launch(padded_bins, out)
    return (out,)
