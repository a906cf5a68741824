"""simt's OuterProduct on Hopper: a weight's gradient, summed over an expert's rows 64 at a time."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from opdock import simt
from opdock_cuda.hopper import pipeline
from opdock_cuda.hopper.pipeline import COPY

group_bounds, tile_at = simt.Products.group_bounds, simt.Products.tile_at


@gluon.jit
def _tile(work: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> Any:
    """The expert, the first row and the first column."""
    row_tiles: gl.constexpr = (HEIGHT + 127) // 128
    column_tiles: gl.constexpr = (WIDTH + 255) // 256
    row_tile, column_tile = tile_at(work % (row_tiles * column_tiles), row_tiles, column_tiles, pipeline.BAND)
    return work // (row_tiles * column_tiles), 128 * row_tile, 256 * column_tile


@gluon.jit
def _load(
    ring: gl.tuple, left: tma.tensor_descriptor, right: tma.tensor_descriptor, BINS: gl.tensor, INDICES: gl.tensor,
    rows: gl.tensor, tiles: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, TOP_K: gl.constexpr,
) -> None:  # fmt: skip
    lane = gl.arange(0, 64, gl.SliceLayout(1, COPY))
    step = 0
    for work in range(gl.program_id(0), tiles, gl.num_programs(0)):
        expert, row, column = _tile(work, HEIGHT, WIDTH)
        start, stop, _ = group_bounds(BINS, expert, rows)
        early = stop - (stop - start + 63) // 64 * 64  # the first step is the partial one
        if TOP_K:
            assignment = gl.load(INDICES + early + lane, (early + lane >= start) & (early < stop), 0)
        for first in range(early, stop, 64):
            if TOP_K:  # the next step's indices are on their way while this one waits
                tokens = left + (assignment // TOP_K).to(gl.int64) * HEIGHT
                assignment = gl.load(INDICES + first + 64 + lane, first + 64 + lane < stop, 0)
            full, real = pipeline.claim_stage(ring, step, 4 if TOP_K else 6), gl.maximum(first, start)
            for box in gl.static_range(4):
                target = pipeline.right_box(ring, step, box)
                pipeline.load_box(right, (real, first - real, column + 64 * box), full, target)
            for half in gl.static_range(2):
                target = pipeline.left_box(ring, step, half)
                if TOP_K:
                    pipeline.gather_box(tokens, first + lane >= start, row + 64 * half, HEIGHT, target)
                else:
                    pipeline.load_box(left, (real, first - real, row + 64 * half), full, target)
            if TOP_K:
                pipeline.report_gathers(full)
            step += 1


@gluon.jit
def _multiply(
    ring: gl.tuple, out: tma.tensor_descriptor, BINS: gl.tensor, rows: gl.tensor, tiles: gl.tensor,
    HEIGHT: gl.constexpr, WIDTH: gl.constexpr, TRANSPOSED: gl.constexpr, GATHERED: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    step, stored = gl.to_tensor(0), gl.to_tensor(0)
    for work in range(gl.program_id(0), tiles, gl.num_programs(0)):
        expert, row, column = _tile(work, HEIGHT, WIDTH)
        start, stop, initial = group_bounds(BINS, expert, rows)
        steps = (stop - start + 63) // 64
        boxes = pipeline.multiply(ring, step, steps, initial, HALF, True, True, GATHERED)
        for box in gl.static_range(4):
            across, down = column + 64 * box, row + 64 * HALF
            place = (expert, across, down) if TRANSPOSED else (expert, down, across)
            stored = pipeline.store_box(ring, out, place, boxes[box], stored, HALF, TRANSPOSED)
        step += steps
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "tiles"])
def outer_product(
    left: tma.tensor_descriptor, right: tma.tensor_descriptor, BINS: gl.tensor, INDICES: gl.tensor,
    out: tma.tensor_descriptor, rows: gl.tensor, tiles: gl.tensor,
    HEIGHT: gl.constexpr, WIDTH: gl.constexpr, TOP_K: gl.constexpr, TRANSPOSED: gl.constexpr,
) -> None:  # fmt: skip
    """`out` describes [experts, WIDTH, HEIGHT] if TRANSPOSED. `left` is a pointer if it is gathered from."""
    ring = pipeline.allocate(right.dtype, TOP_K > 0)
    gl.warp_specialize(
        [
            (_multiply, (ring, out, BINS, rows, tiles, HEIGHT, WIDTH, TRANSPOSED, TOP_K > 0, gl.constexpr(0))),
            (_multiply, (ring, out, BINS, rows, tiles, HEIGHT, WIDTH, TRANSPOSED, TOP_K > 0, gl.constexpr(1))),
            (_load, (ring, left, right, BINS, INDICES, rows, tiles, HEIGHT, WIDTH, TOP_K)),
        ],
        [4, 4],
        [pipeline.MULTIPLIER_REGISTERS, pipeline.LOADER_REGISTERS],
    )
