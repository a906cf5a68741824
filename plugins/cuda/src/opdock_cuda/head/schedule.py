"""Which rows of a head are multiplied, and in what steps. The device decides, and writes it in two tables.

`order` lists the rows by place: first those that count, then the ignored ones. An ignored row's zero gradient still
carries a NaN between x and the weight, as in torch. So one that is not finite goes with the first kind, and the next
place is multiplied too, to stand for all the rest.

`steps` has a row for each chunk of places or of classes, with the columns named below. The gradient of x has few tiles
and long sums, so the tiles of its last, partial wave are each split along the sum. Each whole tile and each part has a
slot of its own, which keeps the order of the additions fixed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

TILE_ROWS, TILE_COLUMNS, BOX = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
IGNORED, ELSEWHERE = tl.constexpr(-1), tl.constexpr(-2)  # as a place's target; the second is any that is no class here

FIRST_ROW, ROWS, FIRST_CLASS, CLASSES = map(tl.constexpr, range(4))  # ROWS is 0 for a chunk of ignored rows
AGAIN = tl.constexpr(4)  # 0, or ROWS once a row is found to need the logits a second time
HELD, WHOLE, SPLITS = map(tl.constexpr, range(5, 8))  # in the slots after this step: rows, whole tiles, parts of others
STEP = tl.constexpr(8)

AT_ONCE = tl.constexpr(4096)
_MOST_SPLITS, _SPLIT_WAVES = tl.constexpr(32), tl.constexpr(4)
_LEAST_PART, _STORING = (
    16,
    tl.constexpr(8),
)  # in stages of the product: a part's least length, and what storing it costs


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


class Chunks(NamedTuple):
    """A head's sizes and a chunk's, which are whole tiles. Either the rows or the classes are a single chunk."""

    rows: int
    hidden: int
    classes: int
    height: int
    width: int
    cores: int

    @property
    def steps(self) -> int:
        return ceil_div(self.rows, self.height) * ceil_div(self.classes, self.width)

    @property
    def most_splits(self) -> int:
        most: int = min(max(self.width // (BOX.value * _LEAST_PART), 1), _MOST_SPLITS.value)
        return most

    @property
    def slots(self) -> int:
        tiles: int = self.height // TILE_ROWS.value * ceil_div(self.hidden, TILE_COLUMNS.value)
        parts: int = _SPLIT_WAVES.value * self.cores
        return min(tiles * self.most_splits, tiles + parts)


@triton.jit(do_not_specialize=["rows", "classes", "ignore_index"])
def mark_rows(
    X: tl.tensor, TARGET: tl.tensor, STAYS: tl.tensor, rows: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor,
    HIDDEN: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    target = tl.load(TARGET + row, row < rows, other=0).to(tl.int64)
    ignored = (row < rows) & (target == ignore_index)
    is_valid = ignored | ((target >= 0) & (target < classes))
    tl.device_assert(is_valid, "the head's `target` holds a class out of range that is not `ignore_index`")
    zeros = tl.zeros([HEIGHT, BLOCK], tl.float32)
    for first in range(0, HIDDEN, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        zeros += 0 * tl.load(X + row[:, None] * HIDDEN + column, ignored[:, None] & (column < HIDDEN), other=0).to(
            tl.float32
        )
    tl.store(STAYS + row, (~ignored | (tl.sum(zeros, 1) != 0)).to(tl.int8), row < rows)


@triton.jit
def _store_steps(
    STEPS: tl.tensor, live: tl.tensor, steps: tl.tensor, classes: tl.tensor, height: tl.tensor, width: tl.tensor,
    most_splits: tl.tensor, CORES: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    of_classes, splits = tl.cdiv(classes, width), 1 + tl.arange(0, _MOST_SPLITS)[None, :]
    for first in range(0, steps, 16):
        step = first + tl.arange(0, 16)
        exists, entry = step < steps, STEPS + STEP * step
        first_row, first_class = tl.where(exists, step // of_classes, 0) * height, step % of_classes * width
        rows = tl.minimum(tl.maximum(live - first_row, 0), height)
        held = tl.where(rows > 0, rows, (live - 1) % height + 1)
        tiles = tl.cdiv(held, TILE_ROWS) * ACROSS
        waves = tl.cdiv((tiles % CORES)[:, None] * splits, CORES)
        cost = waves * (tl.cdiv(width // BOX, splits) + _STORING)
        cost = tl.where((splits <= most_splits) & (waves <= _SPLIT_WAVES), cost, 2**31 - 1)
        tl.store(entry + FIRST_ROW, first_row, exists)
        tl.store(entry + ROWS, rows, exists)
        tl.store(entry + FIRST_CLASS, first_class, exists)
        tl.store(entry + CLASSES, tl.minimum(classes - first_class, width), exists)
        tl.store(entry + AGAIN, 0, exists)
        tl.store(entry + HELD, held, exists)
        tl.store(entry + WHOLE, tiles - tiles % CORES, exists)
        tl.store(entry + SPLITS, 1 + tl.argmin(cost, 1), exists)


@triton.jit(do_not_specialize=["rows", "steps", "classes", "height", "width", "most_splits"])
def order_rows(
    STAYS: tl.tensor, ORDER: tl.tensor, STEPS: tl.tensor,
    rows: tl.tensor, steps: tl.tensor, classes: tl.tensor, height: tl.tensor, width: tl.tensor, most_splits: tl.tensor,
    CORES: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """One program. ACROSS is the tiles in a row of x's gradient."""
    count = tl.zeros([], tl.int32)
    for first in range(0, rows, AT_ONCE):
        row = first + tl.arange(0, AT_ONCE)
        stays = tl.load(STAYS + row, row < rows, other=0).to(tl.int32)
        before = count + tl.cumsum(stays, 0) - stays
        tl.store(ORDER + tl.where(stays > 0, before, rows - 1 - (row - before)), row, row < rows)
        count += tl.sum(stays)
    _store_steps(STEPS, tl.minimum(count + 1, rows), steps, classes, height, width, most_splits, CORES, ACROSS)


@triton.jit
def places(
    ORDER: tl.tensor, STEP: tl.tensor, tile: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """[HEIGHT, 1] of a chunk's places: each one's number in it, if it has a row, that row, and if it is multiplied."""
    local = tile * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    place = tl.load(STEP + FIRST_ROW) + local
    return local, place < rows, tl.load(ORDER + place, place < rows, other=0).to(tl.int64), local < tl.load(STEP + ROWS)
