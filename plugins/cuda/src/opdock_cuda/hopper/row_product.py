"""simt's RowProduct on Hopper: tokens times their expert's weights."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from opdock import simt
from opdock_cuda.hopper import gates, pipeline
from opdock_cuda.hopper.pipeline import COPY

tile_at = simt.Products.tile_at


@gluon.jit
def _tile(TABLE: gl.tensor, number: gl.tensor, row_tiles: gl.tensor, WIDTH: gl.constexpr) -> Any:
    """The expert, the start and stop of its rows, and the tile's number across."""
    row_tile, column_tile = tile_at(number, row_tiles, (WIDTH + 255) // 256, pipeline.BAND)
    entry = TABLE + 4 * (1 + row_tile)
    return gl.load(entry), gl.load(entry + 1), gl.load(entry + 2), column_tile


@gluon.jit
def _load(
    ring: gl.tuple, left: tma.tensor_descriptor, weight: tma.tensor_descriptor, TABLE: gl.tensor, INDICES: gl.tensor,
    hidden: tma.tensor_descriptor, DEPTH: gl.constexpr, WIDTH: gl.constexpr, ROWS_ARE_DEPTH: gl.constexpr,
    TOP_K: gl.constexpr, FINISH: gl.constexpr, INTERLEAVED: gl.constexpr,
) -> None:  # fmt: skip
    lane, row_tiles = gl.arange(0, 64, gl.SliceLayout(1, COPY)), gl.load(TABLE)
    step = 0
    for number in range(gl.program_id(0), row_tiles * ((WIDTH + 255) // 256), gl.num_programs(0)):
        expert, start, stop, tile = _tile(TABLE, number, row_tiles, WIDTH)
        if TOP_K:
            inside = start + lane < stop, start + 64 + lane < stop
            tokens = (
                left + (gl.load(INDICES + start + lane, inside[0], 0) // TOP_K).to(gl.int64) * DEPTH,
                left + (gl.load(INDICES + start + 64 + lane, inside[1], 0) // TOP_K).to(gl.int64) * DEPTH,
            )
        for depth in range(0, DEPTH, 64):
            full = pipeline.claim_stage(ring, step, 4 if TOP_K else 6)
            for half in gl.static_range(2):
                target = pipeline.left_box(ring, step, half)
                if TOP_K:
                    pipeline.gather_box(tokens[half], inside[half], depth, DEPTH, target)
                else:
                    pipeline.load_box(left, (0, start + 64 * half, depth), full, target)
            if TOP_K:
                pipeline.report_gathers(full)
            for box in gl.static_range(4):
                if FINISH == "gate":
                    column = gates.paired(128 * tile + 64 * (box // 2), box % 2, WIDTH // 2, INTERLEAVED)
                else:
                    column = 256 * tile + 64 * box
                place = (expert, depth, column) if ROWS_ARE_DEPTH else (expert, column, depth)
                pipeline.load_box(weight, place, full, pipeline.right_box(ring, step, box))
            step += 1
        if FINISH == "gate_gradient":
            for own in range(256 * tile, gl.minimum(256 * tile + 256, WIDTH), 64):
                full = pipeline.claim_stage(ring, step, 4)
                pipeline.report_gathers(full)
                for box in gl.static_range(4):
                    place = 0, start + 64 * (box // 2), gates.paired(own, box % 2, WIDTH, INTERLEAVED)
                    pipeline.load_box(hidden, place, full, pipeline.right_box(ring, step, box))
                step += 1


@gluon.jit
def _multiply(
    ring: gl.tuple, TABLE: gl.tensor, INDICES: gl.tensor, BIAS: gl.tensor, out: tma.tensor_descriptor,
    hidden: tma.tensor_descriptor, WEIGHTS: gl.tensor, grad_hidden: tma.tensor_descriptor, DOTS: gl.tensor,
    rows: gl.tensor, DEPTH: gl.constexpr, WIDTH: gl.constexpr, ROWS_ARE_DEPTH: gl.constexpr, FINISH: gl.constexpr,
    GATE: gl.tuple, HALF: gl.constexpr,
) -> None:  # fmt: skip
    """A half with no rows is multiplied all the same. Skipping it puts programs out of step, and then they no longer
    find each other's operands in L2: long products took up to 1.4 times as long."""
    steps: gl.constexpr = (DEPTH + 63) // 64
    row_tiles, step, stored = gl.load(TABLE), gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), row_tiles * ((WIDTH + 255) // 256), gl.num_programs(0)):
        expert, start, stop, tile = _tile(TABLE, number, row_tiles, WIDTH)
        start += 64 * HALF
        if FINISH == "gate_gradient":  # on their way during the product
            position = start + gl.arange(0, 64, gl.SliceLayout(1, pipeline.TOTAL))
            weight = gl.load(WEIGHTS + gl.load(INDICES + position, position < stop, 0), position < stop, 0)
        boxes = pipeline.multiply(ring, step, steps, 0.0, HALF, False, ROWS_ARE_DEPTH, INDICES is not None)
        step += steps
        work = expert, start, stop, tile
        if FINISH == "gate":
            stored = gates.finish_gate(ring, boxes, work, stored, BIAS, out, hidden, WIDTH, GATE, HALF)
        elif FINISH == "gate_gradient":
            step, stored = gates.finish_gate_gradient(
                ring, boxes, work, step, stored, weight, out, grad_hidden, DOTS, rows, WIDTH, GATE, HALF
            )
        else:
            for box in gl.static_range(4):
                column = 256 * tile + 64 * box
                values = gates.biased(boxes[box], BIAS, expert, column, WIDTH)
                stored = pipeline.store_box(ring, out, pipeline.clipped(start, stop, column), values, stored, HALF)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows"])
def row_product(
    left: tma.tensor_descriptor, weight: tma.tensor_descriptor, TABLE: gl.tensor, INDICES: gl.tensor, BIAS: gl.tensor,
    out: tma.tensor_descriptor, hidden: tma.tensor_descriptor, WEIGHTS: gl.tensor, grad_hidden: tma.tensor_descriptor,
    DOTS: gl.tensor, rows: gl.tensor,
    DEPTH: gl.constexpr, WIDTH: gl.constexpr, ROWS_ARE_DEPTH: gl.constexpr, TOP_K: gl.constexpr, FINISH: gl.constexpr,
    INTERLEAVED: gl.constexpr, ACTIVATION: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr,
) -> None:  # fmt: skip
    """`weight` describes [experts, DEPTH, WIDTH] if ROWS_ARE_DEPTH, or else its transpose.

    `left` is a pointer if it is gathered from.
    """
    ring = pipeline.allocate(weight.dtype, TOP_K > 0)
    gl.warp_specialize(
        [
            (_multiply, (
                ring, TABLE, INDICES, BIAS, out, hidden, WEIGHTS, grad_hidden, DOTS, rows, DEPTH, WIDTH, ROWS_ARE_DEPTH,
                FINISH, (INTERLEAVED, ACTIVATION, ALPHA, LIMIT), gl.constexpr(0),
            )),
            (_multiply, (
                ring, TABLE, INDICES, BIAS, out, hidden, WEIGHTS, grad_hidden, DOTS, rows, DEPTH, WIDTH, ROWS_ARE_DEPTH,
                FINISH, (INTERLEAVED, ACTIVATION, ALPHA, LIMIT), gl.constexpr(1),
            )),
            (_load, (
                ring, left, weight, TABLE, INDICES, hidden, DEPTH, WIDTH, ROWS_ARE_DEPTH, TOP_K, FINISH, INTERLEAVED,
            )),
        ],
        [4, 4],
        [pipeline.MULTIPLIER_REGISTERS, pipeline.LOADER_REGISTERS],
    )  # fmt: skip
