"""fused_linear_cross_entropy with no pass over the logits.

The first product stores exp(logit - shift), where a row's shift is its target's logit. bf16 has the range for that.
A row's gradient is those powers times one factor, but for the target's, which is rewritten. So the factor goes on the
rows of x for the weight's gradient, and on the rows of the result for x's. A chunk in which some power would leave
the range is multiplied again, with that row's largest logit as its shift.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock import simt
from opdock.plugin import Call, Chip, Kernel, Refusal
from opdock_cuda.head import rows, schedule
from opdock_cuda.head.rows import LOG2_E, POWER_SCALE, Products, Rows, Step, Transform, level_of
from opdock_cuda.head.schedule import AT_ONCE, BOX, IGNORED, places

CHUNK_BYTES = 11 * 2**27  # each chunk goes over the whole fp32 gradient of the weight, so chunks must be few
_LOWEST, _HIGHEST = tl.constexpr(-8.0), tl.constexpr(64.0)  # of a row's largest logit less its shift
_LEAST_MASS = tl.constexpr(2.0**-24)  # as a share of the target's factor. A z-loss can cancel the mass
_SIZES = ["rows", "tiles"]


@triton.jit(do_not_specialize=["rows", "classes", "ignore_index"])
def mean_divisors(
    TARGET: tl.tensor, WEIGHTS: tl.tensor, DIVISORS: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor,
) -> None:  # fmt: skip
    """One program sums the targets' class weights, and counts the targets."""
    weights, counts = tl.zeros([AT_ONCE], tl.float32), tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, rows, AT_ONCE):
        row = first + tl.arange(0, AT_ONCE)
        target = tl.load(TARGET + row, row < rows, other=0).to(tl.int64)
        kept = (row < rows) & (target != ignore_index)
        counts += kept.to(tl.int32)
        if WEIGHTS is not None:
            weights += tl.load(WEIGHTS + target, kept & (target >= 0) & (target < classes), other=0).to(tl.float32)
    count = tl.sum(counts).to(tl.float32)
    tl.store(DIVISORS, count if WEIGHTS is None else tl.sum(weights))
    tl.store(DIVISORS + 1, count)


@triton.jit(do_not_specialize=_SIZES)
def check_shifts(
    PARTS: tl.tensor, STEP: tl.tensor, TARGETS: tl.tensor, SHIFTS: tl.tensor,
    rows: tl.tensor, height: tl.tensor, tiles: tl.tensor, rate: tl.tensor, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    local, count = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.load(STEP + schedule.ROWS)
    kept = tl.load(TARGETS + local, local < count, other=IGNORED) != IGNORED
    tops = tl.full([HEIGHT, BLOCK], float("-inf"), tl.float32)
    for first in range(0, tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)[None, :]
        tops = tl.maximum(tops, tl.load(PARTS + tile * height + local, kept & (tile < tiles), other=float("-inf")))
    top = tl.max(tops, 1, keep_dims=True)
    above = (top - tl.load(SHIFTS + local, kept, other=0)) * rate
    is_out = kept & ~((above >= _LOWEST) & (above <= _HIGHEST))
    tl.store(SHIFTS + local, top, is_out)
    tl.store(STEP + schedule.AGAIN, count, tl.max(is_out.to(tl.int32)) > 0)


@triton.jit(do_not_specialize=_SIZES)
def merge_powers(
    PARTS: tl.tensor, ORDER: tl.tensor, STEP: tl.tensor, TARGETS: tl.tensor, SHIFTS: tl.tensor, OWN: tl.tensor,
    WEIGHTS: tl.tensor, DIVISORS: tl.tensor, UPSTREAM: tl.tensor, LOSSES: tl.tensor, FACTORS: tl.tensor,
    BUFFER: tl.tensor,
    rows: tl.tensor, height: tl.tensor, tiles: tl.tensor, rate: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    z_loss: tl.tensor, CAPPED: tl.constexpr, SQUARED: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's loss. With a BUFFER, also its factor, and its target's element there."""
    local, exists, row, live = places(ORDER, STEP, tl.program_id(0), rows, HEIGHT)
    target = tl.load(TARGETS + local, live, other=IGNORED)
    kept, good, totals = target != IGNORED, target >= 0, tl.zeros([HEIGHT, BLOCK], tl.float32)
    for first in range(0, tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)[None, :]
        totals += tl.load(PARTS + (tiles + tile) * height + local, kept & (tile < tiles), other=0)
    total, shift = tl.sum(totals, 1, keep_dims=True), tl.load(SHIFTS + local, kept, other=0)
    own = level_of(tl.load(OWN + local, good, other=0), scale, softcap, CAPPED)
    hard, square = tl.where(good, 1.0, float("nan")), z_loss
    if WEIGHTS is not None:
        hard *= tl.load(WEIGHTS + target, good, other=0).to(tl.float32)
    if DIVISORS is not None:
        hard, square = hard / tl.load(DIVISORS), square / tl.load(DIVISORS + 1)
    loss, mass = hard * tl.maximum((shift - own) * rate + tl.log(total), 0.0, tl.PropagateNan.ALL), hard
    if SQUARED:
        logsumexp = shift * rate + tl.log(total)
        loss, mass = loss + square * logsumexp * logsumexp, mass + 2 * square * logsumexp
        mass = tl.where(tl.abs(mass) < tl.abs(hard) * _LEAST_MASS, hard * _LEAST_MASS, mass)
    tl.store(LOSSES + row, tl.where(kept, loss, 0.0), exists)

    if BUFFER is not None:
        factor = mass * scale / (total * POWER_SCALE)
        if UPSTREAM is not None:
            factor *= tl.load(UPSTREAM + row, kept, other=0)
        tl.store(FACTORS + local, tl.where(kept, factor, 0.0))
        share = tl.where(hard == mass, 1.0, hard / mass)
        power = tl.exp2((own - shift) * (rate * LOG2_E)) * POWER_SCALE - total * POWER_SCALE * share
        if CAPPED:
            power *= 1 - (own / softcap) * (own / softcap)
        box = (local // BOX).to(tl.int64) * tiles * (schedule.TILE_COLUMNS // BOX) + target // BOX
        tl.store(BUFFER + (box * BOX + local % BOX) * BOX + target % BOX, power, good)


@dataclass(frozen=True)
class Sweep:
    rows: Rows
    divisors: simt.Launch | None = field(repr=False)
    logits: Step = field(repr=False)
    check: simt.Launch = field(repr=False)
    again: Step = field(repr=False)
    merge: simt.Launch = field(repr=False)
    of_x: Step | None = field(repr=False)
    of_weight: Step | None = field(repr=False)

    @staticmethod
    def plan(call: Call, chip: Chip, launch: type[simt.Launch], products: Products, wanted: frozenset[str]) -> "Sweep":
        (count, hidden), classes, transform = call["x"].shape, call["weight"].shape[0], Transform.of(call)
        across, size = rows.tiles_across(classes), call.dtype.itemsize
        if wanted:  # half of the logits, or the room that the weight's rounded gradient takes later
            row_bytes = across * schedule.TILE_COLUMNS.value * size
            room = max(
                (count // 2 + schedule.TILE_ROWS.value) * row_bytes, classes * hidden * size * ("weight" in wanted)
            )
            chunks = rows.by_rows(call, chip["cores"], row_bytes, min(room, CHUNK_BYTES))
        else:
            chunks = rows.by_rows(call, chip["cores"], 2 * 4 * across + hidden * size, rows.PARTS_BYTES)
        planned, flags = Rows.plan(call, chunks, launch), {"CAPPED": transform.is_capped, "SQUARED": call["z_loss"] > 0}
        is_mean, checked = call["reduction"] == "mean", (count, classes, call["ignore_index"])
        return Sweep(
            planned,
            launch(mean_divisors, (1, 1, 1), checked, {}, 8) if is_mean else None,
            products.logits(chunks, "powers", transform),
            planned.each_place(check_shifts, launch, (transform.rate,), {}),
            products.logits(chunks, "powers", transform, schedule.AGAIN.value),
            planned.each_place(merge_powers, launch, (*transform[:3], float(call["z_loss"])), flags),
            products.of_x(chunks) if "x" in wanted else None,
            products.of_weight(chunks) if "weight" in wanted else None,
        )

    def __call__(
        self, x: Tensor, weight: Tensor, target: Tensor, class_weight: Tensor | None, upstream: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each row's loss, and the wanted gradients of x and weight in fp32."""
        x, weight, target, rows = x.contiguous(), weight.contiguous(), target.contiguous(), self.rows
        class_weight, chunks = None if class_weight is None else class_weight.contiguous(), rows.chunks
        order, steps = rows.ordered(x, target)
        divisors = of_x = slots = of_weight = buffer = None
        if self.divisors:
            self.divisors(target, class_weight, divisors := x.new_empty(2, dtype=torch.float32))
        if self.of_weight:
            of_weight = x.new_empty(weight.shape, dtype=torch.float32)
        if self.of_x:
            of_x, slots = x.new_empty(x.shape, dtype=torch.float32), rows.slots(x)
        if self.of_x or self.of_weight:
            buffer = x.new_empty(chunks.height, chunks.width)
        own_x, targets = x.new_empty(chunks.height, chunks.hidden), order.new_empty(chunks.height)
        losses, parts = x.new_empty(chunks.rows, dtype=torch.float32), rows.floats(x, 2, rows.tiles)
        shifts, own, factors = rows.floats(x, 3).unbind()
        for step in steps:
            rows.gather(x, order, step, None, own_x, target, targets, weight, shifts)
            self.logits(own_x, weight, buffer, step, targets, shifts, parts, own)
            self.check(parts, step, targets, shifts)
            self.again(own_x, weight, buffer, step, targets, shifts, parts, own)
            self.merge(
                parts, order, step, targets, shifts, own, class_weight, divisors, upstream, losses, factors, buffer
            )
            if self.of_x:
                self.of_x(buffer, weight, slots, step)
                rows.scatter(slots, order, step, factors, of_x)
            if self.of_weight:
                rows.gather_scaled(x, order, step, factors, own_x, None, None, None, None)
                self.of_weight(buffer, own_x, of_weight, step)
        return losses, of_x, of_weight


@dataclass(frozen=True)
class Plan:
    forward: Sweep
    backward: Sweep | None = field(repr=False)  # for "none"
    portable: Any = field(repr=False)  # otherwise its backward scales the gradients


def kernel(launch: type[simt.Launch], products: Products, portable: Kernel) -> Kernel:
    def plan(call: Call, chip: Chip) -> Plan | Refusal:
        def sweep(wanted: frozenset[str]) -> Sweep:
            return Sweep.plan(call, chip, launch, products, wanted)

        if refusal := rows.refusal(call):
            return refusal
        if not call.needs_grad:
            return Plan(sweep(frozenset()), None, None)
        if call["reduction"] == "none":
            return Plan(sweep(frozenset()), sweep(call.needs_grad), None)
        return Plan(sweep(call.needs_grad), None, portable.plan(call, chip))

    def forward(
        plan: Plan, x: Tensor, weight: Tensor, target: Tensor, bias: None, ignore_index: int, reduction: str,
        label_smoothing: float, softcap: float | None, z_loss: float, class_weight: Tensor | None, logit_scale: float,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        losses, *units = plan.forward(x, weight, target, class_weight, None)
        return losses if reduction == "none" else losses.sum(), *units, None

    def backward(
        plan: Plan, grad_loss: Tensor, x: Tensor, weight: Tensor, target: Tensor, bias: None,
        class_weight: Tensor | None, unit_x: Tensor | None, unit_weight: Tensor | None, unit_bias: None,
    ) -> Any:  # fmt: skip
        if plan.backward is None:
            assert portable.backward
            saved = x, weight, target, bias, class_weight, unit_x, unit_weight, unit_bias
            return portable.backward(plan.portable, grad_loss, *saved)
        gradients = plan.backward(x, weight, target, class_weight, grad_loss.contiguous())[1:]
        return *(None if gradient is None else gradient.to(x.dtype) for gradient in gradients), None

    return Kernel(plan, forward, backward, checks_indices=True)
