"""tvd: one pass each way. Forward leaves a byte for each sign, so that backward reads neither p nor q."""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call
from opdock.simt.common.launch import Launch, Profile
from opdock.simt.common.rows import dense_tiles, own_tile

_TILE = 4096
_SIZES = ["rows", "ignore_index"]


@triton.jit
def _tile(
    LABELS: tl.tensor, KEPT: tl.tensor, rows: tl.tensor, ignore_index: tl.tensor, factor: tl.tensor,
    WIDTH: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The rows and columns, which are inside, which of those count, and the factor over the rows that KEPT counted."""
    row, column, inside = own_tile(rows, WIDTH, COLUMN_TILES, ROWS, BLOCK)
    counts = inside
    if LABELS is not None:
        counts = inside & (tl.load(LABELS + row, row < rows, other=0).to(tl.int64) != ignore_index)
    if KEPT is not None:
        factor = factor / tl.maximum(tl.load(KEPT), 1).to(tl.float32)
    return row, column, inside, counts, factor


@triton.jit(do_not_specialize=_SIZES)
def tvd_forward(
    P: tl.tensor, Q: tl.tensor, LABELS: tl.tensor, KEPT: tl.tensor, OUT: tl.tensor, SIGNS: tl.tensor,
    rows: tl.tensor, ignore_index: tl.tensor, factor: tl.tensor,
    p0: tl.tensor, p1: tl.tensor, q0: tl.tensor, q1: tl.tensor,
    EACH: tl.constexpr, WIDTH: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """OUT has each element's loss, or each program's."""
    row, column, inside, counts, factor = _tile(
        LABELS, KEPT, rows, ignore_index, factor, WIDTH, COLUMN_TILES, ROWS, BLOCK
    )
    p = tl.load(P + row * p0 + column * p1, counts, other=0).to(tl.float32)
    gap = p - tl.load(Q + row * q0 + column * q1, counts, other=0).to(tl.float32)
    if SIGNS is not None:
        tl.store(SIGNS + row * WIDTH + column, tl.where(gap > 0, 1, tl.where(gap < 0, -1, 0)).to(tl.int8), inside)
    if EACH:
        tl.store(OUT + row * WIDTH + column, tl.abs(gap) * factor, inside)
    else:
        tl.store(OUT + tl.program_id(0), tl.sum(tl.sum(tl.abs(gap), 1), 0) * factor)


@triton.jit(do_not_specialize=_SIZES)
def tvd_gradient(
    GRAD: tl.tensor, SIGNS: tl.tensor, LABELS: tl.tensor, KEPT: tl.tensor, GRAD_P: tl.tensor,
    rows: tl.tensor, ignore_index: tl.tensor, factor: tl.tensor, g0: tl.tensor, g1: tl.tensor,
    EACH: tl.constexpr, WIDTH: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside, counts, factor = _tile(
        LABELS, KEPT, rows, ignore_index, factor, WIDTH, COLUMN_TILES, ROWS, BLOCK
    )
    grad = tl.load(GRAD + row * g0 + column * g1, counts, other=0) if EACH else tl.load(GRAD)
    signs = tl.load(SIGNS + row * WIDTH + column, counts, other=0).to(tl.float32)
    tl.store(GRAD_P + row * WIDTH + column, tl.where(counts, signs * (grad * factor), 0.0), inside)


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: Launch | None = field(repr=False)
    mean_ignores: int | None = field(repr=False)  # for a mean, the label of the rows that it leaves out


def _launch(kernel: object, call: Call, profile: Profile, *strides: int) -> Launch:
    (rows, width), reduction = call["p"].shape, call["reduction"]
    by_rows = rows if reduction in ("mean", "batchmean") and call["labels"] is None else 1
    factor = 0.5 / by_rows / (width if reduction == "mean" else 1)
    grid, tiles = dense_tiles(rows, width, _TILE)
    constants = {"EACH": reduction == "none", **tiles}
    scalars = rows, call["ignore_index"], factor, *strides
    return profile.launch(kernel, grid, scalars, constants, profile.warps(_TILE, 32))


def plan(call: Call, profile: Profile) -> Plan:
    forward = _launch(tvd_forward, call, profile, *call["p"].strides, *call["q"].strides)
    backward = None
    if call.needs_grad:
        backward = _launch(tvd_gradient, call, profile, *call.backward_strides["grad_loss"] or (0, 0))
    return Plan(forward, backward, call["ignore_index"] if call["reduction"] in ("mean", "batchmean") else None)


def _labels_and_count(plan: Plan, labels: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if labels is None:
        return None, None
    return labels.contiguous(), None if plan.mean_ignores is None else (labels.long() != plan.mean_ignores).sum()


def tvd(
    plan: Plan, p: Tensor, q: Tensor, labels: Tensor | None, reduction: str, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    out = p.new_empty(p.shape if reduction == "none" else plan.forward.grid[:1], dtype=torch.float32)
    signs = p.new_empty(p.shape, dtype=torch.int8) if plan.backward else None
    plan.forward(p, q, *_labels_and_count(plan, labels), out, signs)
    return out if reduction == "none" else out.sum(), signs


def tvd_backward(
    plan: Plan, grad_loss: Tensor, p: Tensor, q: Tensor, labels: Tensor | None, signs: Tensor
) -> tuple[Tensor]:
    assert plan.backward
    grad_p = p.new_empty(p.shape)
    plan.backward(grad_loss, signs.contiguous(), *_labels_and_count(plan, labels), grad_p)
    return (grad_p,)
