"""A head's first product on Hopper. A multiplier finishes its 64 x 256 logits in registers, as `head.rows` says."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from opdock import simt
from opdock_cuda.head import schedule
from opdock_cuda.head.rows import FLOOR, LOG2_E, POWER_SCALE, level_of
from opdock_cuda.head.schedule import IGNORED
from opdock_cuda.hopper import pipeline

tile_at = simt.Products.tile_at
# Two at a time. A single conversion would take the unit that exp2 needs.
_ROUND = gl.constexpr("{ .reg .b32 p; cvt.rn.bf16x2.f32 p, $3, $2; shl.b32 $0, p, 16; and.b32 $1, p, 0xffff0000; }")
_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # so that a maximum of 64 needs no barrier


@gluon.jit
def _tiles(STEP: gl.tensor, counted: gl.tensor) -> Any:
    return gl.cdiv(gl.load(STEP + counted), 128), gl.cdiv(gl.load(STEP + schedule.CLASSES), 256)


@gluon.jit
def _load(
    ring: gl.tuple, x: tma.tensor_descriptor, weight: tma.tensor_descriptor, STEP: gl.tensor, counted: gl.tensor,
    HIDDEN: gl.constexpr, BAND: gl.constexpr,
) -> None:  # fmt: skip
    row_tiles, column_tiles = _tiles(STEP, counted)
    first_class, step = gl.load(STEP + schedule.FIRST_CLASS), 0
    for number in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        row_tile, tile = tile_at(number, row_tiles, column_tiles, BAND)
        for depth in range(0, HIDDEN, 64):
            full = pipeline.claim_stage(ring, step, 6)
            for half in gl.static_range(2):
                pipeline.load_box(x, (0, 128 * row_tile + 64 * half, depth), full, pipeline.left_box(ring, step, half))
            for box in gl.static_range(4):
                place = 0, first_class + 256 * tile + 64 * box, depth
                pipeline.load_box(weight, place, full, pipeline.right_box(ring, step, box))
            step += 1


@gluon.jit
def _columns(box: gl.tensor) -> gl.tensor:
    """Within the box. The compiler keeps them in registers, and would keep four times as many for the tile."""
    return gl.arange(0, 64, gl.SliceLayout(0, box.type.layout))[None, :]


@gluon.jit
def _beside(values: gl.tensor, box: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, box.type.layout), assert_trivial=True)


@gluon.jit
def _rounded(boxes: gl.tuple, classes: gl.tensor) -> Any:
    """The logits, rounded to bf16, and -inf past the tile's `classes`."""
    a, b, c, d = [gl.inline_asm_elementwise(_ROUND, "=r,=r,r,r", [box], gl.float32, True, 2) for box in boxes]
    if classes < 256:
        a = gl.where(_columns(a) < classes, a, float("-inf"))
        b = gl.where(_columns(b) < classes - 64, b, float("-inf"))
        c = gl.where(_columns(c) < classes - 128, c, float("-inf"))
        d = gl.where(_columns(d) < classes - 192, d, float("-inf"))
    return a, b, c, d


@gluon.jit
def _largest(boxes: gl.tuple) -> gl.tensor:
    return gl.maximum(
        gl.maximum(gl.max(boxes[0], 1), gl.max(boxes[1], 1)), gl.maximum(gl.max(boxes[2], 1), gl.max(boxes[3], 1))
    )


@gluon.jit
def _own_logits(boxes: gl.tuple, own: gl.tensor) -> gl.tensor:
    found = gl.zeros_like(own).to(gl.float32)
    for box in gl.static_range(4):
        found += gl.sum(gl.where(_columns(boxes[box]) == own[:, None] - 64 * box, boxes[box], 0.0), 1)
    return found


@gluon.jit
def _if_kept(kept: gl.tensor, values: gl.tensor, finite: gl.tensor) -> gl.tensor:
    """With a constant zero, the compiler would choose after the conversion to bf16, and convert one at a time."""
    return gl.where(kept[:, None], values, 0 * finite)


@gluon.jit
def _cap_slope(level: gl.tensor, softcap: gl.tensor) -> gl.tensor:
    tanh = level * (1 / softcap)
    return 1 - tanh * tanh


@gluon.jit
def _finish_powers(
    ring: gl.tuple, boxes: gl.tuple, buffer: tma.tensor_descriptor, first_box: gl.tensor, stored: gl.tensor,
    PARTS: gl.tensor, apart: gl.tensor, kept: gl.tensor, shift: gl.tensor, classes: gl.tensor, transform: gl.tuple,
    CAPPED: gl.constexpr, HALF: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    rate, scale, softcap = transform
    gl.store(PARTS, level_of(_largest(boxes), scale, softcap, CAPPED))
    total = gl.zeros_like(shift)
    for box in gl.static_range(4):
        level = level_of(boxes[box], scale, softcap, CAPPED)
        powers = gl.exp2((level - shift[:, None]) * (rate * LOG2_E))
        if CAPPED:
            powers = gl.where(_columns(powers) < classes - 64 * box, powers, 0.0)
        total += gl.sum(powers, 1)
        if buffer is not None:
            if CAPPED:
                powers *= _cap_slope(level, softcap)
            powers = _if_kept(kept, powers * POWER_SCALE, rate)
            stored = pipeline.store_box(ring, buffer, (first_box + box, 0, 0), powers, stored, HALF)
    gl.store(PARTS + apart, total)
    return stored


@gluon.jit
def _finish_summary(
    boxes: gl.tuple, PARTS: gl.tensor, apart: gl.tensor, BEST: gl.tensor, own: gl.tensor, has_target: gl.tensor,
    classes: gl.tensor, transform: gl.tuple, CAPPED: gl.constexpr,
) -> None:  # fmt: skip
    rate, scale, softcap = transform
    top = _largest(boxes)
    if has_target:
        best = gl.full_like(own, 256)
        for box in gl.static_range(4):
            first = gl.min(gl.where(boxes[box] == top[:, None], _columns(boxes[box]), 256), 1)
            best = gl.minimum(best, 64 * box + first)
        gl.store(BEST, best.to(gl.float32), (own >= 0) & (own < 256))
    peak = level_of(top, scale, softcap, CAPPED)
    ties, rest, moment = gl.full_like(top, -1.0), gl.zeros_like(top), gl.zeros_like(top)
    for box in gl.static_range(4):
        bits = (level_of(boxes[box], scale, softcap, CAPPED) - peak[:, None]) * (rate * LOG2_E)
        is_top = boxes[box] == top[:, None]
        powers = gl.where(is_top, 0.0, gl.exp2(bits))
        if CAPPED:
            inside = _columns(powers) < classes - 64 * box
            is_top, powers = is_top & inside, gl.where(inside, powers, 0.0)
        ties += gl.sum(gl.where(is_top, 1.0, 0.0), 1)
        rest += gl.sum(powers, 1)
        moment -= gl.sum(powers * gl.maximum(bits, FLOOR), 1)
    gl.store(PARTS, top)
    gl.store(PARTS + apart, rest + ties)
    gl.store(PARTS + 2 * apart, moment)


@gluon.jit
def _gradient(
    logits: gl.tensor, top: gl.tensor, log_total: gl.tensor, t: gl.tensor, u: gl.tensor, w: gl.tensor,
    transform: gl.tuple, CAPPED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    rate, scale, softcap = transform
    level = level_of(logits, scale, softcap, CAPPED)
    below = level - level_of(top, scale, softcap, CAPPED)
    if CAPPED:
        below = gl.where(logits == top, 0.0, below)  # the compiler may round the two levels differently
    grad = gl.exp2(below * (rate * LOG2_E) - log_total * LOG2_E) * (u + (w * rate) * gl.maximum(below, FLOOR / rate))
    if t is not None:
        grad += t
    if CAPPED:
        grad *= _cap_slope(level, softcap)
    return grad


@gluon.jit
def _finish_gradient(
    ring: gl.tuple, boxes: gl.tuple, buffer: tma.tensor_descriptor, first_box: gl.tensor, stored: gl.tensor,
    kept: gl.tensor, given: gl.tuple, own: gl.tensor, has_target: gl.tensor, transform: gl.tuple,
    CAPPED: gl.constexpr, HALF: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    top, log_total, t, u, v, w = [_beside(values, boxes[0])[:, None] for values in given]
    if has_target:
        t = _gradient(_own_logits(boxes, own)[:, None], top, log_total, t, v, w, transform, CAPPED)
    for box in gl.static_range(4):
        grad = _gradient(boxes[box], top, log_total, None, u, w, transform, CAPPED)
        if has_target:
            grad = gl.where(_columns(grad) == own[:, None] - 64 * box, t, grad)
        stored = pipeline.store_box(
            ring, buffer, (first_box + box, 0, 0), _if_kept(kept, grad, transform[0]), stored, HALF
        )
    return stored


@gluon.jit
def _multiply(
    ring: gl.tuple, buffer: tma.tensor_descriptor, STEP: gl.tensor, TARGETS: gl.tensor, GIVEN: gl.tensor,
    PARTS: gl.tensor, OWN: gl.tensor, counted: gl.tensor, height: gl.tensor, width: gl.tensor, transform: gl.tuple,
    HIDDEN: gl.constexpr, BAND: gl.constexpr, FINISH: gl.constexpr, CAPPED: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    steps: gl.constexpr = (HIDDEN + 63) // 64
    row_tiles, column_tiles = _tiles(STEP, counted)
    first_class, count = gl.load(STEP + schedule.FIRST_CLASS), gl.load(STEP + schedule.CLASSES)
    step, stored = gl.to_tensor(0), gl.to_tensor(0)
    for number in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        row_tile, tile = tile_at(number, row_tiles, column_tiles, BAND)
        start, classes = 128 * row_tile + 64 * HALF, count - 256 * tile
        local = start + gl.arange(0, 64, gl.SliceLayout(1, pipeline.TOTAL))
        # These are on their way during the product.
        target, targets = gl.load(TARGETS + local), gl.load(TARGETS + start + gl.arange(0, 64, _IN_EVERY_WARP))
        if FINISH == "powers":
            shift = gl.load(GIVEN + local)
        if FINISH == "gradient":
            given = [gl.load(GIVEN + value * height + local) for value in (0, 1, 2, 3, 4, 5)]
        boxes = _rounded(pipeline.multiply(ring, step, steps, 0.0, HALF, False, False, False), classes)
        step += steps

        local, target = start + gl.arange(0, 64, gl.SliceLayout(1, boxes[0].type.layout)), _beside(target, boxes[0])
        own, kept, first_box = (
            target - first_class - 256 * tile,
            target != IGNORED,
            start // 64 * (width // 64) + 4 * tile,
        )
        has_target = gl.max((targets >> 8 == first_class // 256 + tile).to(gl.int32), 0) > 0
        if FINISH == "gradient":
            stored = _finish_gradient(
                ring, boxes, buffer, first_box, stored, kept, given, own, has_target, transform, CAPPED, HALF
            )
        else:
            parts, apart = PARTS + tile * height + local, column_tiles * height
            if has_target:
                gl.store(OWN + local, _own_logits(boxes, own), (own >= 0) & (own < 256))
            if FINISH == "powers":
                stored = _finish_powers(
                    ring, boxes, buffer, first_box, stored, parts, apart, kept, _beside(shift, boxes[0]), classes,
                    transform, CAPPED, HALF,
                )  # fmt: skip
            else:
                _finish_summary(boxes, parts, apart, OWN + height + local, own, has_target, classes, transform, CAPPED)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["counted"])
def logits_product(
    x: tma.tensor_descriptor, weight: tma.tensor_descriptor, buffer: tma.tensor_descriptor, STEP: gl.tensor,
    TARGETS: gl.tensor, GIVEN: gl.tensor, PARTS: gl.tensor, OWN: gl.tensor,
    counted: gl.tensor, height: gl.tensor, width: gl.tensor, rate: gl.tensor, scale: gl.tensor, softcap: gl.tensor,
    HIDDEN: gl.constexpr, BAND: gl.constexpr, FINISH: gl.constexpr, CAPPED: gl.constexpr,
) -> None:  # fmt: skip
    """`counted` is the column of STEP that has the number of rows."""
    ring, transform = pipeline.allocate(weight.dtype, False), (rate, scale, softcap)
    gl.warp_specialize(
        [
            (_multiply, (
                ring, buffer, STEP, TARGETS, GIVEN, PARTS, OWN, counted, height, width, transform, HIDDEN, BAND, FINISH,
                CAPPED, gl.constexpr(0),
            )),
            (_multiply, (
                ring, buffer, STEP, TARGETS, GIVEN, PARTS, OWN, counted, height, width, transform, HIDDEN, BAND, FINISH,
                CAPPED, gl.constexpr(1),
            )),
            (_load, (ring, x, weight, STEP, counted, HIDDEN, BAND)),
        ],
        [4, 4],
        [pipeline.MULTIPLIER_REGISTERS, pipeline.LOADER_REGISTERS],
    )  # fmt: skip
