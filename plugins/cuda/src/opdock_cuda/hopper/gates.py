"""The gate and its gradient, applied by a multiplier to its 64 x 256 sums while they are still in registers.

64 gated values come from a pair of boxes: 64 columns of the gate and the same of up, or 128 interleaved columns.
`GATE` holds the constants of simt's Gate, in their order. Handing tiles to a fourth warpgroup is slower: it costs a
stage of the ring, and ptxas then refuses the widest product.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from opdock import simt
from opdock_cuda.hopper import pipeline

gated = simt.Products.gated
_SIGMOID = gl.constexpr("{ ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0; }")


@gluon.jit
def sigmoid(u: gl.tensor) -> gl.tensor:
    """Without the care for subnormals, which would triple its instructions."""
    return gl.inline_asm_elementwise(_SIGMOID, "=f,f", [u * -1.4426950408889634], gl.float32, True, 1)


@gluon.jit
def paired(column: gl.tensor, second: gl.constexpr, INNER: gl.constexpr, INTERLEAVED: gl.constexpr) -> gl.tensor:
    """Where one of the two boxes starts that give the gated values from `column`."""
    return 2 * column + 64 * second if INTERLEAVED else column + INNER * second


@gluon.jit
def biased(box: gl.tensor, BIAS: gl.tensor, expert: gl.tensor, first: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    if BIAS is not None:
        column = first + gl.arange(0, 64, gl.SliceLayout(0, box.type.layout))
        box += gl.load(BIAS + expert.to(gl.int64) * WIDTH + column, column < WIDTH, 0).to(gl.float32)[None, :]
    return box


@gluon.jit
def finish_gate(
    ring: gl.tuple, boxes: gl.tuple, work: gl.tuple, stored: gl.tensor, BIAS: gl.tensor, out: tma.tensor_descriptor,
    hidden: tma.tensor_descriptor, WIDTH: gl.constexpr, GATE: gl.tuple, HALF: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    expert, start, stop, tile = work
    for pair in gl.static_range(2):
        own = 128 * tile + 64 * pair
        columns = paired(own, 0, WIDTH // 2, GATE[0]), paired(own, 1, WIDTH // 2, GATE[0])
        first = biased(boxes[2 * pair], BIAS, expert, columns[0], WIDTH)
        second = biased(boxes[2 * pair + 1], BIAS, expert, columns[1], WIDTH)
        if hidden is not None:
            # A box of the gate that runs over into up holds up's own values, so it does no harm.
            stored = pipeline.store_box(ring, hidden, pipeline.clipped(start, stop, columns[0]), first, stored, HALF)
            stored = pipeline.store_box(ring, hidden, pipeline.clipped(start, stop, columns[1]), second, stored, HALF)
        if GATE[0]:
            first, second = gl.split(gl.join(first, second).permute([0, 2, 1]).reshape([64, 64, 2]))
        value, _, _ = gated(first, second, 0.0, GATE[1], GATE[2], GATE[3], sigmoid)
        stored = pipeline.store_box(ring, out, pipeline.clipped(start, stop, own), value, stored, HALF)
    return stored


@gluon.jit
def take_hidden(
    ring: gl.tuple, step: gl.tensor, layout: gl.constexpr, INTERLEAVED: gl.constexpr, HALF: gl.constexpr
) -> Any:
    pipeline.await_stage(ring, step)
    if INTERLEAVED:  # as words of one gate and one up, which puts each beside its sum
        stage = pipeline.reinterpret(pipeline.right_stage(ring, step), gl.int32, [2, 64, 64], pipeline.WORDS)
        words = stage.index(HALF).load(layout)
        gate = words.to(gl.int16).to(ring[1].dtype, bitcast=True)
        up = (words >> 16).to(gl.int16).to(ring[1].dtype, bitcast=True)
    else:
        gate = pipeline.right_box(ring, step, 2 * HALF).load(layout)
        up = pipeline.right_box(ring, step, 2 * HALF + 1).load(layout)
    hopper.fence_async_shared()
    pipeline.release_stage(ring, step, True)
    return gate.to(gl.float32), up.to(gl.float32)


@gluon.jit
def finish_gate_gradient(
    ring: gl.tuple, boxes: gl.tuple, work: gl.tuple, step: gl.tensor, stored: gl.tensor, weight: gl.tensor,
    out: tma.tensor_descriptor, grad_hidden: tma.tensor_descriptor, DOTS: gl.tensor, rows: gl.tensor,
    WIDTH: gl.constexpr, GATE: gl.tuple, HALF: gl.constexpr,
) -> Any:  # fmt: skip
    """`hidden` follows the tile's operands through the ring, in one stage for each box that the tile has."""
    _, start, stop, tile = work
    total, second, third, fourth = boxes
    layout: gl.constexpr = total.type.layout
    weight = gl.convert_layout(weight.to(gl.float32), gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    dots = gl.zeros([64], gl.float32, gl.SliceLayout(1, layout))
    for own in range(256 * tile, gl.minimum(256 * tile + 256, WIDTH), 64):  # unrolled, it would outgrow the code cache
        gate, up = take_hidden(ring, step, layout, GATE[0], HALF)
        value, grad_gate, grad_up = gated(gate, up, total * weight, GATE[1], GATE[2], GATE[3], sigmoid)
        dots += gl.sum(total * value, 1)
        if out is not None:
            stored = pipeline.store_box(ring, out, pipeline.clipped(start, stop, own), value * weight, stored, HALF)
        if grad_hidden is not None:
            pair = grad_gate.to(grad_hidden.dtype), grad_up.to(grad_hidden.dtype)
            if GATE[0]:
                pair = pipeline.halves(gl.join(pair[0], pair[1]).reshape([64, 128]))
            for side in gl.static_range(2):
                place = pipeline.clipped(start, stop, paired(own, side, WIDTH, GATE[0]))
                stored = pipeline.store_box(ring, grad_hidden, place, pair[side], stored, HALF)
        total, second, third, step = second, third, fourth, step + 1
    if DOTS is not None:
        position = start + gl.arange(0, 64, gl.SliceLayout(1, layout))
        gl.store(DOTS + tile.to(gl.int64) * rows + position, dots, position < stop)
    return step, stored
