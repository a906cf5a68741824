"""tvd: one pass each way. Forward leaves two bits for each sign, so that backward reads neither p nor q.

A program owns a tile of the packed signs, and visits the same columns of each quarter of its rows. So the four signs
of a byte are in one thread.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.ops.llm.tvd import quarter
from opdock.plugin import Call
from opdock.simt.common.launch import Launch, Profile, common_factor
from opdock.simt.common.rows import dense_tiles, own_tile

_TILE = 1024  # bytes of signs
_PER_THREAD = 8  # one 16-byte access of half-precision data in each quarter
_SIZES = ["rows", "ignore_index"]


@triton.jit
def _tile(
    LABELS: tl.tensor, KEPT: tl.tensor, rows: tl.tensor, ignore_index: tl.tensor, factor: tl.tensor,
    QUARTER: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The signs' rows and bytes, which are inside, which of those count, and the factor over the rows in KEPT."""
    row, byte, inside = own_tile(rows, QUARTER, COLUMN_TILES, ROWS, BLOCK)
    counts = inside
    if LABELS is not None:
        counts = inside & (tl.load(LABELS + row, row < rows, other=0).to(tl.int64) != ignore_index)
    if KEPT is not None:
        factor = factor / tl.maximum(tl.load(KEPT), 1).to(tl.float32)
    return row, byte, inside, counts, factor


@triton.jit
def _offsets(row: tl.tensor, byte: tl.tensor, QUARTER: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Of the signs. Were a thread to take more of them at once than of the data, Triton would lay the two out apart."""
    return tl.max_contiguous(row * QUARTER + byte, [1, RUN])


@triton.jit(do_not_specialize=_SIZES)
def tvd_forward(
    P: tl.tensor, Q: tl.tensor, LABELS: tl.tensor, KEPT: tl.tensor, OUT: tl.tensor, SIGNS: tl.tensor,
    rows: tl.tensor, ignore_index: tl.tensor, factor: tl.tensor,
    p0: tl.tensor, p1: tl.tensor, q0: tl.tensor, q1: tl.tensor,
    EACH: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
    QUARTER: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """OUT has each element's loss, or each program's."""
    row, byte, inside, counts, factor = _tile(
        LABELS, KEPT, rows, ignore_index, factor, QUARTER, COLUMN_TILES, ROWS, BLOCK
    )
    signs, total = tl.zeros([ROWS, BLOCK], tl.int32), tl.zeros([ROWS, BLOCK], tl.float32)
    for k in tl.static_range(4):
        column = byte + k * QUARTER
        in_row = column < WIDTH
        p = tl.load(P + row * p0 + column * p1, counts & in_row, other=0).to(tl.float32)
        gap = p - tl.load(Q + row * q0 + column * q1, counts & in_row, other=0).to(tl.float32)
        signs += tl.where(gap > 0, 1 << 2 * k, tl.where(gap < 0, -(1 << 2 * k), 0))
        if EACH:
            tl.store(OUT + row * WIDTH + column, tl.abs(gap) * factor, inside & in_row)
        else:
            total += tl.abs(gap)
    if SIGNS is not None:
        tl.store(SIGNS + _offsets(row, byte, QUARTER, RUN), signs.to(tl.int8), inside)
    if not EACH:
        tl.store(OUT + tl.program_id(0), tl.sum(tl.sum(total, 1), 0) * factor)


@triton.jit(do_not_specialize=_SIZES)
def tvd_gradient(
    GRAD: tl.tensor, SIGNS: tl.tensor, LABELS: tl.tensor, KEPT: tl.tensor, GRAD_P: tl.tensor,
    rows: tl.tensor, ignore_index: tl.tensor, factor: tl.tensor, g0: tl.tensor, g1: tl.tensor,
    EACH: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
    QUARTER: tl.constexpr, COLUMN_TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, byte, inside, counts, factor = _tile(
        LABELS, KEPT, rows, ignore_index, factor, QUARTER, COLUMN_TILES, ROWS, BLOCK
    )
    packed = tl.load(SIGNS + _offsets(row, byte, QUARTER, RUN), counts, other=0)
    pairs = packed.to(tl.int32) + 0b01010101  # each pair of bits is its sign + 1
    if not EACH:
        grad = tl.load(GRAD)
    for k in tl.static_range(4):
        column = byte + k * QUARTER
        in_row = column < WIDTH
        if EACH:
            grad = tl.load(GRAD + row * g0 + column * g1, counts & in_row, other=0)
        signs = (((pairs >> 2 * k) & 3) - 1).to(tl.float32)
        tl.store(GRAD_P + row * WIDTH + column, tl.where(counts, signs * (grad * factor), 0.0), inside & in_row)


@dataclass(frozen=True)
class Plan:
    forward: Launch
    backward: Launch | None = field(repr=False)
    mean_ignores: int | None = field(repr=False)  # for a mean, the label of the rows that it leaves out


def _launch(kernel: object, call: Call, profile: Profile, *strides: int) -> Launch:
    (rows, width), reduction = call["p"].shape, call["reduction"]
    by_rows = rows if reduction in ("mean", "batchmean") and call["labels"] is None else 1
    factor = 0.5 / by_rows / (width if reduction == "mean" else 1)
    grid, tiles = dense_tiles(rows, quarter(width), _TILE)
    run = common_factor(16 // call.dtype.itemsize, width)
    constants = {"EACH": reduction == "none", "WIDTH": width, "RUN": run, "QUARTER": tiles.pop("WIDTH"), **tiles}
    scalars = rows, call["ignore_index"], factor, *strides
    return profile.launch(kernel, grid, scalars, constants, profile.warps(_TILE, _PER_THREAD))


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
    signs = p.new_empty((p.shape[0], quarter(p.shape[1])), dtype=torch.int8) if plan.backward else None
    plan.forward(p, q, *_labels_and_count(plan, labels), out, signs)
    return out if reduction == "none" else out.sum(), signs


def tvd_backward(
    plan: Plan, grad_loss: Tensor, p: Tensor, q: Tensor, labels: Tensor | None, signs: Tensor
) -> tuple[Tensor]:
    assert plan.backward
    grad_p = p.new_empty(p.shape)
    plan.backward(grad_loss, signs.contiguous(), *_labels_and_count(plan, labels), grad_p)
    return (grad_p,)
