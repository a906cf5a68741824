"""gated_rms_norm: one pass forward and one backward, in rms_norm's tiles of whole rows.

A result that nobody needs is None.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call, Refusal
from opdock.simt.common.launch import Launch, Profile, ceil_div
from opdock.simt.common.partial_sums import plan_sum
from opdock.simt.common.rows import RowLayout, addresses, packed, row_layout
from opdock.simt.llm.glu import sigmoid_and_growth
from opdock.simt.llm.rms_norm import Tile, backward_tile, forward_tile
from opdock.simt.llm.rms_norm_kernels import load_scale

_CONTIGUOUS = torch.contiguous_format
_MAX_WIDTH = 8192  # backward holds three rows, the weight and its gradient in one program's registers


@triton.jit
def _activate(gate: tl.tensor, SILU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative."""
    a = gate.to(tl.float32)
    activated, growth = sigmoid_and_growth(a, False)
    if SILU:
        slope = activated + a * activated * growth
        activated *= a
    else:
        slope = activated * growth
    return activated, slope


@triton.jit
def _rounded(value: tl.tensor, like: tl.tensor, ROUND: tl.constexpr) -> tl.tensor:
    if ROUND:
        value = value.to(like.dtype).to(tl.float32)
    return value


@triton.jit(do_not_specialize=["rows"])
def gated_norm_forward(
    X: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, Y: tl.tensor, RSTD: tl.tensor,
    rows: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, a3: tl.tensor,
    weight_stride: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr, SILU: tl.constexpr,
    ROUND_NORMED: tl.constexpr, ROUND_WEIGHTED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per ROWS rows."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(addresses(X, row, column, size1, size2, x0, x1, x2, x3, UNIT), mask, other=0.0)
    gate = tl.load(addresses(GATE, row, column, size1, size2, a0, a1, a2, a3, UNIT), mask, other=0.0)
    # Loaded as one row, the weight gets another layout, and Triton moves the whole tile to it through shared memory.
    scale = load_scale(WEIGHT, tl.broadcast_to(column, (ROWS, BLOCK)), weight_stride, 0.0, WIDTH)
    wide = x.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / WIDTH + eps)
    if RSTD is not None:
        tl.store(RSTD + row, rstd, row < rows)
    activated, _ = _activate(gate, SILU)
    weighted = _rounded(_rounded(wide * rstd, x, ROUND_NORMED) * scale, x, ROUND_WEIGHTED)
    tl.store(Y + row * WIDTH + column, (weighted * activated).to(x.dtype), mask)


@triton.jit(do_not_specialize=["rows"])
def gated_norm_backward(
    GRAD: tl.tensor, X: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, RSTD: tl.tensor,
    GRAD_X: tl.tensor, GRAD_GATE: tl.tensor, PARTIALS: tl.tensor,
    rows: tl.tensor, size1: tl.tensor, size2: tl.tensor,
    g0: tl.tensor, g1: tl.tensor, g2: tl.tensor, g3: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, a3: tl.tensor, weight_stride: tl.tensor,
    WIDTH: tl.constexpr, UNIT: tl.constexpr, SILU: tl.constexpr,
    ROUND_NORMED: tl.constexpr, ROUND_WEIGHTED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program strides over row tiles, keeping its share of the weight's gradient in registers."""
    column = tl.arange(0, BLOCK)[None, :]
    scale = load_scale(WEIGHT, column, weight_stride, 0.0, WIDTH)
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < WIDTH)
        grad = tl.load(addresses(GRAD, row, column, size1, size2, g0, g1, g2, g3, UNIT), mask, other=0.0).to(tl.float32)
        x = tl.load(addresses(X, row, column, size1, size2, x0, x1, x2, x3, UNIT), mask, other=0.0)
        gate = tl.load(addresses(GATE, row, column, size1, size2, a0, a1, a2, a3, UNIT), mask, other=0.0)
        rstd = tl.load(RSTD + row, row < rows, other=0.0)
        normed = x.to(tl.float32) * rstd
        rounded = _rounded(normed, x, ROUND_NORMED)
        activated, slope = _activate(gate, SILU)
        if GRAD_GATE is not None:
            grad_gate = grad * _rounded(rounded * scale, x, ROUND_WEIGHTED) * slope
            tl.store(GRAD_GATE + row * WIDTH + column, grad_gate.to(x.dtype), mask)
        grad *= activated
        if PARTIALS is not None:
            grad_weight += grad * rounded
        if GRAD_X is not None:
            grad *= scale
            grad_x = rstd * (grad - normed * (tl.sum(grad * normed, 1)[:, None] / WIDTH))
            tl.store(GRAD_X + row * WIDTH + column, grad_x.to(x.dtype), mask)
    if PARTIALS is not None:
        tl.store(
            PARTIALS + tl.program_id(0).to(tl.int64) * WIDTH + column, tl.sum(grad_weight, 0)[None, :], column < WIDTH
        )


@dataclass(frozen=True)
class _Backward:
    needs_copy: bool
    main: Launch
    total: Launch | None  # for the weight's gradient


@dataclass(frozen=True)
class GatedNormPlan:
    launch: Launch
    needs_copy: bool
    needs_grad: frozenset[str] = field(repr=False)
    backward: _Backward | None = field(repr=False)


def plan(call: Call, profile: Profile) -> GatedNormPlan | Refusal:
    layout = row_layout(call["x"].shape, [call["x"].strides, call["gate"].strides])
    if layout.width > _MAX_WIDTH:
        return Refusal(f"takes rows of at most {_MAX_WIDTH} elements")
    tile = forward_tile(layout.width, profile)
    grid = ceil_div(layout.rows, tile.rows), 1, 1
    scalars = layout.rows, *layout.scalars, *call["weight"].strides, call["eps"]
    launch = profile.launch(gated_norm_forward, grid, scalars, _constants(call, layout, tile), tile.warps)
    backward = _plan_backward(call, profile) if call.needs_grad else None
    return GatedNormPlan(launch, layout.needs_copy, call.needs_grad, backward)


def _constants(call: Call, layout: RowLayout, tile: Tile) -> dict[str, int]:
    rounds = call["casting"] == "llama" and call.dtype != torch.float32
    return {
        "WIDTH": layout.width,
        "UNIT": layout.unit,
        "SILU": call["activation"] == "silu",
        "ROUND_NORMED": rounds,
        "ROUND_WEIGHTED": rounds and call["weight"].dtype == call.dtype,  # two different dtypes promote to fp32 or more
        "ROWS": tile.rows,
        "BLOCK": tile.block,
    }


def _plan_backward(call: Call, profile: Profile) -> _Backward:
    strides = call.backward_strides
    layout = row_layout(call["x"].shape, [strides["grad_y"], strides["x"], strides["gate"]])
    tile = backward_tile(layout.width, 3 * call.dtype.itemsize, profile)
    programs = min(ceil_div(layout.rows, tile.rows), profile.cores * tile.programs_per_core)
    scalars = layout.rows, *layout.scalars, *strides["weight"]
    constants = _constants(call, layout, tile) | {"STAGES": tile.stages}
    main = profile.launch(gated_norm_backward, (programs, 1, 1), scalars, constants, tile.warps)
    total = plan_sum(programs, layout.width, profile) if "weight" in call.needs_grad else None
    return _Backward(layout.needs_copy, main, total)


def gated_rms_norm(
    plan: GatedNormPlan, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, casting: str
) -> tuple[Tensor, Tensor | None]:
    if plan.needs_copy:
        x, gate = packed(x, gate)
    y = torch.empty_like(x, memory_format=_CONTIGUOUS)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32) if plan.backward else None
    plan.launch(x, gate, weight, y, rstd)
    return y, rstd


def gated_rms_norm_backward(
    plan: GatedNormPlan, grad_y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    step = plan.backward
    assert step
    if step.needs_copy:
        grad_y, x, gate = packed(grad_y, x, gate)
    grad_x = torch.empty_like(x, memory_format=_CONTIGUOUS) if "x" in plan.needs_grad else None
    grad_gate = torch.empty_like(x, memory_format=_CONTIGUOUS) if "gate" in plan.needs_grad else None
    partials = rstd.new_empty((step.main.grid[0], x.shape[-1])) if step.total else None
    step.main(grad_y, x, gate, weight, rstd.contiguous(), grad_x, grad_gate, partials)
    grad_weight = None
    if step.total:
        grad_weight = torch.empty_like(weight, memory_format=_CONTIGUOUS)
        step.total(partials, grad_weight)
    return grad_x, grad_gate, grad_weight
