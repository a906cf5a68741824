"""A head's other two products on Hopper: the logits' gradient times the weight, and its transpose times x."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from opdock_cuda.head import schedule
from opdock_cuda.hopper import pipeline


@gluon.jit
def _share_out(STEP: gl.tensor, ACROSS: gl.constexpr, OF_WEIGHT: gl.constexpr) -> Any:
    """The whole tiles, the split ones, the parts of each of those, and the stages of a whole sum."""
    rows, classes = gl.load(STEP + schedule.ROWS), gl.load(STEP + schedule.CLASSES)
    if OF_WEIGHT:
        whole, split, parts = gl.where(rows > 0, gl.cdiv(classes, 128) * ACROSS, 0), gl.to_tensor(0), gl.to_tensor(1)
    else:
        whole, parts = gl.where(rows > 0, gl.load(STEP + schedule.WHOLE), 0), gl.load(STEP + schedule.SPLITS)
        split = gl.cdiv(rows, 128) * ACROSS - whole
    return whole, split, parts, gl.cdiv(rows if OF_WEIGHT else classes, 64)


@gluon.jit
def _work(number: gl.tensor, shares: gl.tuple, ACROSS: gl.constexpr) -> Any:
    """The tile's place down and across, and the first and last stage of this part of its sum."""
    whole, split, parts, stages = shares
    tile, start, stop = number, gl.to_tensor(0), stages
    if number >= whole:
        tile, part = whole + (number - whole) % split, (number - whole) // split
        start, stop = stages * part // parts, stages * (part + 1) // parts
    return tile // ACROSS, tile % ACROSS, start, stop


@gluon.jit
def _load(
    ring: gl.tuple, buffer: tma.tensor_descriptor, right: tma.tensor_descriptor, STEP: gl.tensor, width: gl.tensor,
    ACROSS: gl.constexpr, OF_WEIGHT: gl.constexpr,
) -> None:  # fmt: skip
    shares, step = _share_out(STEP, ACROSS, OF_WEIGHT), 0
    first = 0 if OF_WEIGHT else gl.load(STEP + schedule.FIRST_CLASS)
    for number in range(gl.program_id(0), shares[0] + shares[1] * shares[2], gl.num_programs(0)):
        down, across, start, stop = _work(number, shares, ACROSS)
        for stage in range(start, stop):
            full = pipeline.claim_stage(ring, step, 6)
            for half in gl.static_range(2):
                own = 2 * down + half
                box = stage * (width // 64) + own if OF_WEIGHT else own * (width // 64) + stage
                pipeline.load_box(buffer, (box, 0, 0), full, pipeline.left_box(ring, step, half))
            for part in gl.static_range(4):
                place = 0, first + 64 * stage, 256 * across + 64 * part
                pipeline.load_box(right, place, full, pipeline.right_box(ring, step, part))
            step += 1


@gluon.jit
def _multiply(
    ring: gl.tuple, out: tma.tensor_descriptor, STEP: gl.tensor, ACROSS: gl.constexpr, OF_WEIGHT: gl.constexpr,
    HALF: gl.constexpr,
) -> None:  # fmt: skip
    shares, first_class = _share_out(STEP, ACROSS, OF_WEIGHT), gl.load(STEP + schedule.FIRST_CLASS)
    adds = (gl.load(STEP + schedule.FIRST_ROW) if OF_WEIGHT else first_class) > 0
    step, stored = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), shares[0] + shares[1] * shares[2], gl.num_programs(0)):
        down, across, start, stop = _work(number, shares, ACROSS)
        boxes = pipeline.multiply(ring, step, stop - start, 0.0, HALF, OF_WEIGHT, True, False)
        step += stop - start
        for box in gl.static_range(4):
            if OF_WEIGHT:
                place = 0, first_class + 128 * down + 64 * HALF, 256 * across + 64 * box
            else:
                place = number, 64 * HALF, 64 * box
            if out.dtype == gl.float32:
                stored = pipeline.store_floats(ring, out, place, boxes[box], stored, adds, HALF)
            else:
                stored = pipeline.store_box(ring, out, place, boxes[box], stored, HALF)
    tma.store_wait(0)


@gluon.jit
def gradient_product(
    buffer: tma.tensor_descriptor, right: tma.tensor_descriptor, out: tma.tensor_descriptor, STEP: gl.tensor,
    width: gl.tensor, ACROSS: gl.constexpr, OF_WEIGHT: gl.constexpr,
) -> None:  # fmt: skip
    """ACROSS is the tiles in a row of the result."""
    ring = pipeline.allocate(right.dtype, False)
    gl.warp_specialize(
        [
            (_multiply, (ring, out, STEP, ACROSS, OF_WEIGHT, gl.constexpr(0))),
            (_multiply, (ring, out, STEP, ACROSS, OF_WEIGHT, gl.constexpr(1))),
            (_load, (ring, buffer, right, STEP, width, ACROSS, OF_WEIGHT)),
        ],
        [4, 4],
        [pipeline.MULTIPLIER_REGISTERS, pipeline.LOADER_REGISTERS],
    )
