"""fused_linear_log_probs. Forward stores no logits, only statistics for each tile of them.

Backward knows each row's statistics, so it takes all the rows and a chunk of the classes at a time. The weight's
gradient is then complete after one product, and is never held in fp32.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock import simt
from opdock.plugin import Call, Chip, Kernel, Refusal
from opdock_cuda.head import rows
from opdock_cuda.head.rows import FLOOR, LOG2_E, Products, Rows, Step, Transform, level_of
from opdock_cuda.head.schedule import ELSEWHERE, IGNORED, TILE_COLUMNS, TILE_ROWS, Chunks, ceil_div, places

CHUNK_BYTES = 2**28  # and as much again as the inputs that need gradients


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of the sum."""
    total = 1 + x
    return tl.where(total == 1, x, tl.log(total) * (x / (total - 1)))


@triton.jit(do_not_specialize=["rows", "tiles"])
def merge_summaries(
    PARTS: tl.tensor, ORDER: tl.tensor, STEP: tl.tensor, TARGETS: tl.tensor, OWN: tl.tensor,
    LOG_PROBS: tl.tensor, ENTROPY: tl.tensor, IS_TOP1: tl.tensor, STATS: tl.tensor,
    rows: tl.tensor, height: tl.tensor, tiles: tl.tensor, rate: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    CAPPED: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The sums leave out the first largest logit, so that a nearly certain row keeps its relative precision."""
    local, exists, row, live = places(ORDER, STEP, tl.program_id(0), rows, HEIGHT)
    target, lanes = tl.load(TARGETS + local, live, other=IGNORED), tl.arange(0, BLOCK)[None, :]
    kept, good = target != IGNORED, target >= 0
    tops, leads = tl.full([HEIGHT, BLOCK], float("-inf"), tl.float32), tl.zeros([HEIGHT, BLOCK], tl.int32) + lanes
    for first in range(0, tiles, BLOCK):
        tile = first + lanes
        found = tl.load(PARTS + tile * height + local, kept & (tile < tiles), other=float("-inf"))
        tops, leads = tl.where(found > tops, found, tops), tl.where(found > tops, tile, leads)
    top = tl.max(tops, 1, keep_dims=True)
    lead, peak = tl.min(tl.where(tops == top, leads, tiles), 1, keep_dims=True), level_of(top, scale, softcap, CAPPED)

    rests, moments = tl.zeros([HEIGHT, BLOCK], tl.float32), tl.zeros([HEIGHT, BLOCK], tl.float32)
    for first in range(0, tiles, BLOCK):
        tile = first + lanes
        inside, entry = kept & (tile < tiles), PARTS + tile * height + local
        found, rest = tl.load(entry, inside, other=0), tl.load(entry + tiles * height, inside, other=0)
        bits = tl.where(found == top, 0.0, (level_of(found, scale, softcap, CAPPED) - peak) * (rate * LOG2_E))
        share, moment = tl.where(inside, tl.exp2(bits), 0.0), tl.load(entry + 2 * tiles * height, inside, other=0)
        rests += share * (rest + (tile != lead).to(tl.float32))
        moments += share * (moment - tl.maximum(bits, FLOOR) * (1 + rest))
    rest = tl.sum(rests, 1, keep_dims=True)
    top = tl.where(rest == rest, top, float("nan"))  # a maximum may pass over NaN
    rest = tl.where(tl.abs(peak) == float("inf"), float("nan"), rest)
    log_total, gap = _log1p(rest), tl.sum(moments, 1, keep_dims=True) / LOG2_E / (1 + rest)

    own, best = tl.load(OWN + local, good, other=0), tl.load(OWN + height + local, good, other=0)
    below = tl.where(own == top, 0.0, (level_of(own, scale, softcap, CAPPED) - peak) * rate)
    below = tl.where(good, below, float("nan"))
    is_best = good & (lead == target // TILE_COLUMNS) & (best == target % TILE_COLUMNS)
    tl.store(LOG_PROBS + row, tl.where(kept, below - log_total, 0.0), exists)
    tl.store(ENTROPY + row, tl.where(kept, log_total + gap, 0.0), exists)
    tl.store(IS_TOP1 + row, is_best & (rest == rest), exists)
    if STATS is not None:
        miss = (rest + tl.where(below >= 0, 0.0, 1 - tl.exp(below))) / (1 + rest)
        tl.store(STATS + 4 * row, tl.where(kept, top, 0.0), exists)
        tl.store(STATS + 4 * row + 1, tl.where(kept, log_total, 0.0), exists)
        tl.store(STATS + 4 * row + 2, tl.where(kept, gap, 0.0), exists)
        tl.store(STATS + 4 * row + 3, tl.where(kept, miss, 0.0), exists)


@triton.jit(do_not_specialize=["rows"])
def gradient_terms(
    ORDER: tl.tensor, STEP: tl.tensor, TARGETS: tl.tensor, STATS: tl.tensor, GRAD_LOG_PROBS: tl.tensor,
    GRAD_ENTROPY: tl.tensor, GIVEN: tl.tensor,
    rows: tl.tensor, height: tl.tensor, slope: tl.tensor, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """What the product is given for each place. A negative `miss` says that the target is in another shard."""
    local, _, row, live = places(ORDER, STEP, tl.program_id(0), rows, HEIGHT)
    target = tl.load(TARGETS + local, live, other=IGNORED)
    kept, slopes = target != IGNORED, tl.where(target >= 0, slope, float("nan"))
    of_log_prob = tl.load(GRAD_LOG_PROBS + row, kept, other=0) * slopes
    of_entropy = tl.load(GRAD_ENTROPY + row, kept, other=0) * slopes
    gap, miss = tl.load(STATS + 4 * row + 2, kept, other=0), tl.load(STATS + 4 * row + 3, kept, other=0)
    tl.store(GIVEN + local, tl.load(STATS + 4 * row, kept, other=0))
    tl.store(GIVEN + height + local, tl.load(STATS + 4 * row + 1, kept, other=0))
    tl.store(GIVEN + 2 * height + local, of_log_prob * miss)
    tl.store(GIVEN + 3 * height + local, -of_log_prob - of_entropy * gap)
    tl.store(GIVEN + 4 * height + local, -of_entropy * gap)
    tl.store(GIVEN + 5 * height + local, -of_entropy)
    tl.debug_barrier()  # threads that share a place have all read its target
    tl.store(TARGETS + local, ELSEWHERE, miss < 0)


@dataclass(frozen=True)
class Backward:
    rows: Rows
    terms: simt.Launch
    logits: Step
    of_x: Step | None
    of_weight: Step | None


@dataclass(frozen=True)
class Plan:
    rows: Rows
    logits: Step = field(repr=False)
    merge: simt.Launch = field(repr=False)
    backward: Backward | None = field(repr=False)


def _by_classes(call: Call, cores: int) -> Chunks:
    """As wide as the memory allows, with whole waves of the weight's tiles."""
    (count, hidden), classes, size = call["x"].shape, call["weight"].shape[0], call.dtype.itemsize
    height, unit = ceil_div(count, TILE_ROWS.value) * TILE_ROWS.value, TILE_COLUMNS.value
    room = CHUNK_BYTES + sum(call[name].numel * size for name in ("x", "weight") if name in call.needs_grad)
    most, tiles = max(room // (height * unit * size), 1), unit // TILE_ROWS.value * rows.tiles_across(hidden)
    if most >= rows.tiles_across(classes):
        most = rows.tiles_across(classes)
    elif waves := most * tiles // cores:
        most = max(waves * cores // tiles, 1)
    return Chunks(count, hidden, classes, height, most * unit, cores)


def _forward(
    plan: Plan, x: Tensor, weight: Tensor, target: Tensor, bias: None,
    temperature: float, logit_scale: float, softcap: float | None, ignore_index: int,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    x, target, rows, chunks = x.contiguous(), target.contiguous(), plan.rows, plan.rows.chunks
    order, steps = rows.ordered(x, target)
    outputs = [x.new_empty(chunks.rows, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.bool)]
    stats = x.new_empty(chunks.rows, 4, dtype=torch.float32) if plan.backward else None
    own_x, targets = x.new_empty(chunks.height, chunks.hidden), order.new_empty(chunks.height)
    parts, own = rows.floats(x, 3, rows.tiles), rows.floats(x, 2)
    for step in steps:
        rows.gather(x, order, step, None, own_x, target, targets, None, None)
        plan.logits(own_x, weight, None, step, targets, None, parts, own)
        plan.merge(parts, order, step, targets, own, *outputs, stats)
    return *outputs, stats


def _backward(
    plan: Plan, grad_log_probs: Tensor, grad_entropy: Tensor, x: Tensor, weight: Tensor, target: Tensor, bias: None,
    stats: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    assert plan.backward
    backward, rows, chunks = plan.backward, plan.backward.rows, plan.backward.rows.chunks
    x, weight, target = x.contiguous(), weight.contiguous(), target.contiguous()
    order, steps = rows.ordered(x, target)
    own_x, targets, given = x.new_empty(chunks.height, chunks.hidden), order.new_empty(chunks.height), rows.floats(x, 6)
    rows.gather(x, order, steps[0], None, own_x, target, targets, None, None)
    backward.terms(order, steps[0], targets, *(t.contiguous() for t in (stats, grad_log_probs, grad_entropy)), given)
    of_weight = x.new_empty(weight.shape) if backward.of_weight else None
    buffer, slots = x.new_empty(chunks.height, chunks.width), rows.slots(x) if backward.of_x else None
    for step in steps:
        backward.logits(own_x, weight, buffer, step, targets, given, None, None)
        if backward.of_x:
            backward.of_x(buffer, weight, slots, step)
        if backward.of_weight:
            backward.of_weight(buffer, own_x, of_weight, step)
    if slots is None:
        return None, of_weight, None
    del buffer, own_x  # the result takes their room
    rows.scatter(slots, order, steps[0], None, of_x := x.new_empty(x.shape))
    return of_x, of_weight, None


def kernel(launch: type[simt.Launch], products: Products) -> Kernel:
    def plan(call: Call, chip: Chip) -> Plan | Refusal:
        if refusal := rows.refusal(call):
            return refusal
        transform, backward = Transform.of(call), None
        if call.needs_grad:
            planned = Rows.plan(call, chunks := _by_classes(call, chip["cores"]), launch)
            scalars, tile = (chunks.rows, chunks.height, call["logit_scale"] / call["temperature"]), TILE_ROWS.value
            backward = Backward(
                planned,
                launch(gradient_terms, (chunks.height // tile, 1, 1), scalars, {"HEIGHT": tile}, 4),
                products.logits(chunks, "gradient", transform),
                products.of_x(chunks) if "x" in call.needs_grad else None,
                products.of_weight(chunks) if "weight" in call.needs_grad else None,
            )
        row_bytes = 3 * 4 * rows.tiles_across(call["weight"].shape[0]) + call["x"].shape[1] * call.dtype.itemsize
        planned = Rows.plan(call, chunks := rows.by_rows(call, chip["cores"], row_bytes, rows.PARTS_BYTES), launch)
        merge = planned.each_place(merge_summaries, launch, transform[:3], {"CAPPED": transform.is_capped})
        return Plan(planned, products.logits(chunks, "summary", transform), merge, backward)

    return Kernel(plan, _forward, _backward, checks_indices=True)
