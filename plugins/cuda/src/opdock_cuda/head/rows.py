"""What both ops do around the products: order the rows, gather a chunk of x, and scatter its gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock import simt
from opdock.plugin import Call, Refusal
from opdock_cuda.head import schedule
from opdock_cuda.head.schedule import ELSEWHERE, IGNORED, TILE_COLUMNS, TILE_ROWS, Chunks, ceil_div, places

Step = Callable[..., None]
Finish = Literal["powers", "summary", "gradient"]

LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-256.0)  # 2 to this power is 0 in fp32, but unlike -inf it can be multiplied by 0
POWER_SCALE = tl.constexpr(2.0**-46)
PARTS_BYTES = 2**26  # of a chunk's statistics for each tile
softcapped = simt.softcapped
_ASSERTING = {"debug": True, "sanitize_overflow": False}
_MOST = 2**28  # rows, classes, tiles or boxes: small multiples of them are counted in int32
_VECTOR = 8  # elements in TMA's unit for strides
_GATHERED, _SCATTERED, _BLOCK = 4, 8, 1024


class Transform(NamedTuple):
    """A logit's `level` is the logit itself, or with a cap the scaled and capped one. `rate` times a difference of
    levels is the difference of their log-probabilities. It is taken in that order, so it is exact for close logits."""

    rate: float
    scale: float
    softcap: float
    is_capped: bool

    @staticmethod
    def of(call: Call) -> "Transform":
        scale, softcap, temperature = call["logit_scale"], call["softcap"], call.args.get("temperature", 1.0)
        return Transform((1.0 if softcap else scale) / temperature, float(scale), float(softcap or 1), bool(softcap))


class Products(Protocol):
    """A head's matrix products. `step` is a row of the schedule, and `x` the chunk's rows by place.

    `buffer` holds a chunk in boxes, as [height / 64, width / 64, 64, 64]. Its rows without a target are zeros.
    """

    def logits(self, chunks: Chunks, finish: Finish, transform: Transform, rows: int = schedule.ROWS.value) -> Step:
        """Takes `(x, weight, buffer, step, targets, given, parts, own)`, and multiplies `step[rows]` rows.

        `given` is [values, height], and `parts` [statistics, tiles across, height]. `own[0]` gets each target's logit.

        powers: `given` is a shift of the level. `parts` are the largest level and the sum of the powers
            exp(rate * (level - shift)). `buffer`, if any, gets each power times POWER_SCALE and the cap's slope.
        summary: `parts` are the largest logit and, with the others' log-probabilities less its own as b in bits, the
            sums of 2^b and of -b 2^b. `own[1]` gets the first largest class of the target's tile.
        gradient: `given` is top, log_total, and t, u, v, w. With `below` for rate * (level - top's level) and p for
            exp(below - log_total), `buffer` gets the cap's slope times p (u + w below), or t + p (v + w below) at
            the target.
        """

    def of_x(self, chunks: Chunks) -> Step:
        """Takes `(buffer, weight, slots, step)`, and adds to the fp32 slots after the first chunk of classes."""

    def of_weight(self, chunks: Chunks) -> Step:
        """Takes `(buffer, x, gradient, step)`, and adds to the gradient after the first chunk of rows."""


def refusal(call: Call) -> Refusal | None:
    (rows, hidden), classes = call["x"].shape, call["weight"].shape[0]
    if call["bias"] is not None or call.args.get("label_smoothing"):
        return Refusal("it takes no bias and no label smoothing")
    if hidden % _VECTOR or call["weight"].strides != (hidden, 1):
        return Refusal(f"TMA needs a contiguous weight whose width is a multiple of {_VECTOR}")
    if max(rows, classes, rows * hidden // 256, classes * hidden // 256) > _MOST:
        return Refusal(f"it takes at most {_MOST} rows or classes, and 256 times as many elements")
    return None


def by_rows(call: Call, cores: int, row_bytes: int, most_bytes: int) -> Chunks:
    """Chunks of about one height, with all the classes."""
    (rows, hidden), classes, tile = call["x"].shape, call["weight"].shape[0], TILE_ROWS.value
    tiles, most = ceil_div(rows, tile), max(most_bytes // (row_bytes * tile), 1)
    height = ceil_div(tiles, ceil_div(tiles, most)) * tile
    return Chunks(rows, hidden, classes, height, tiles_across(classes) * TILE_COLUMNS.value, cores)


def tiles_across(columns: int) -> int:
    return ceil_div(columns, TILE_COLUMNS.value)


@triton.jit
def level_of(logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        logits = softcapped(logits * scale, softcap, True)
    return logits


@triton.jit(do_not_specialize=["rows", "classes", "ignore_index"])
def gather_rows(
    X: tl.tensor, ORDER: tl.tensor, STEP: tl.tensor, FACTORS: tl.tensor, OUT: tl.tensor,
    TARGET: tl.tensor, TARGETS: tl.tensor, WEIGHT: tl.tensor, SHIFTS: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    CAPPED: tl.constexpr, HIDDEN: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """OUT gets the chunk's rows of X, times any FACTORS, and zeros to the end of a tile. TARGETS gets their classes,
    and SHIFTS the level of each one's logit, but for rounding."""
    if tl.program_id(0) * HEIGHT < tl.cdiv(tl.load(STEP + schedule.ROWS), TILE_ROWS) * TILE_ROWS:
        local, _, row, live = places(ORDER, STEP, tl.program_id(0), rows, HEIGHT)
        if TARGET is not None:
            target = tl.load(TARGET + row, live, other=0).to(tl.int64)
            kept = live & (target != ignore_index)
            good = kept & (target >= 0) & (target < classes)
            tl.store(TARGETS + local, tl.where(good, target, tl.where(kept, ELSEWHERE, IGNORED)).to(tl.int32))
        products = tl.zeros([HEIGHT, BLOCK], tl.float32)
        for first in range(0, HIDDEN, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            x = tl.load(X + row * HIDDEN + column, live & (column < HIDDEN), other=0).to(tl.float32)
            if FACTORS is not None:
                x *= tl.load(FACTORS + local, live, other=0)
            tl.store(OUT + local.to(tl.int64) * HIDDEN + column, x, column < HIDDEN)
            if SHIFTS is not None:
                products += x * tl.load(WEIGHT + target * HIDDEN + column, good & (column < HIDDEN), other=0)
        if SHIFTS is not None:
            logit = tl.sum(products, 1, keep_dims=True).to(X.dtype.element_ty).to(tl.float32)
            tl.store(SHIFTS + local, level_of(logit, scale, softcap, CAPPED))


@triton.jit(do_not_specialize=["rows"])
def scatter_rows(
    SLOTS: tl.tensor, ORDER: tl.tensor, STEP: tl.tensor, FACTORS: tl.tensor, OUT: tl.tensor, rows: tl.tensor,
    HIDDEN: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """Sums each place's parts, times any FACTORS, into its row of OUT. One that was left out takes the last's."""
    across: tl.constexpr = (HIDDEN + TILE_COLUMNS - 1) // TILE_COLUMNS
    local, exists, row, live = places(ORDER, STEP, tl.program_id(0) // across, rows, HEIGHT)
    held, whole, column = (
        tl.load(STEP + schedule.HELD),
        tl.load(STEP + schedule.WHOLE),
        tl.arange(0, TILE_COLUMNS)[None, :],
    )
    source = tl.where(live, local, held - 1)
    tile, split_tiles = (
        source // TILE_ROWS * across + tl.program_id(0) % across,
        tl.cdiv(held, TILE_ROWS) * across - whole,
    )
    total = tl.zeros([HEIGHT, TILE_COLUMNS], tl.float32)
    for part in range(tl.load(STEP + schedule.SPLITS)):
        line = (tile + part * split_tiles).to(tl.int64) * TILE_ROWS + source % TILE_ROWS
        total += tl.load(SLOTS + line * TILE_COLUMNS + column, exists & ((part == 0) | (tile >= whole)), other=0)
    if FACTORS is not None:
        total *= tl.load(FACTORS + local, live, other=0)
    column += tl.program_id(0) % across * TILE_COLUMNS
    tl.store(OUT + row * HIDDEN + column, total, exists & (column < HIDDEN))


@dataclass(frozen=True)
class Rows:
    chunks: Chunks
    mark: simt.Launch
    order: simt.Launch
    gather: simt.Launch
    gather_scaled: simt.Launch
    scatter: simt.Launch

    @staticmethod
    def plan(call: Call, chunks: Chunks, launch: type[simt.Launch]) -> "Rows":
        rows, hidden, classes, height, width, cores = chunks
        transform, across, checked = Transform.of(call), tiles_across(hidden), (rows, classes, call["ignore_index"])
        tile = {"HIDDEN": hidden, "HEIGHT": _GATHERED, "BLOCK": _BLOCK}
        sizes = rows, chunks.steps, classes, height, width, chunks.most_splits

        def gather() -> simt.Launch:
            scalars, constants = (*checked, transform.scale, transform.softcap), {"CAPPED": transform.is_capped, **tile}
            return launch(gather_rows, (height // _GATHERED, 1, 1), scalars, constants, 4)

        return Rows(
            chunks,
            launch(schedule.mark_rows, (ceil_div(rows, _GATHERED), 1, 1), checked, tile, 4, options=_ASSERTING),
            launch(schedule.order_rows, (1, 1, 1), sizes, {"CORES": cores, "ACROSS": across}, 8),
            gather(),
            gather(),
            launch(
                scatter_rows,
                (height // _SCATTERED * across, 1, 1),
                (rows,),
                {"HIDDEN": hidden, "HEIGHT": _SCATTERED},
                4,
            ),
        )

    def __repr__(self) -> str:
        return repr(self.chunks)

    @property
    def tiles(self) -> int:
        """Across a chunk."""
        return tiles_across(self.chunks.width)

    def ordered(self, x: Tensor, target: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The schedule's `order`, and its steps."""
        stays, order = (x.new_empty(self.chunks.rows, dtype=dtype) for dtype in (torch.int8, torch.int32))
        steps = order.new_empty(self.chunks.steps, schedule.STEP.value)
        self.mark(x, target, stays)
        self.order(stays, order, steps)
        return order, steps.unbind()

    def each_place(
        self, kernel: Any, launch: type[simt.Launch], scalars: tuple[float, ...], constants: Mapping[str, Any]
    ) -> simt.Launch:
        """For a kernel that takes `(rows, height, tiles, *scalars)`, and goes through the `parts` of HEIGHT places."""
        chunks, tile = self.chunks, {"HEIGHT": 32, "BLOCK": 64}
        sizes = chunks.rows, chunks.height, self.tiles
        return launch(kernel, (chunks.height // tile["HEIGHT"], 1, 1), (*sizes, *scalars), {**constants, **tile}, 4)

    def floats(self, like: Tensor, *shape: int) -> Tensor:
        """With a last dimension for a chunk's places."""
        return like.new_empty(*shape, self.chunks.height, dtype=torch.float32)

    def slots(self, like: Tensor) -> Tensor:
        return like.new_empty(self.chunks.slots, TILE_ROWS.value, TILE_COLUMNS.value, dtype=torch.float32)
