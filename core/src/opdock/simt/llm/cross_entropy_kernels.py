"""The kernels of the two cross-entropy ops. `ops.llm.loss_terms.Objective` names the factors of a row's loss."""

import triton
import triton.language as tl

from opdock.simt.common.exponential import exp

AT_ONCE = tl.constexpr(4096)
_BOOST = tl.constexpr(256.0)  # lifts probabilities down to 2e-7 into fp16's normal range, and leaves room above
_LARGE_LOGIT = tl.constexpr(64.0)
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # of fp32. Unlike -inf, it can be taken from -inf


@triton.jit
def load_targets(
    TARGET: tl.tensor, WEIGHTS: tl.tensor, row: tl.tensor, rows: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's class, whether the row counts, whether its class is in range too, and that class's weight."""
    target = tl.load(TARGET + row, row < rows, other=0).to(tl.int64)
    kept = (row < rows) & (target != ignore_index)
    good = kept & (target >= 0) & (target < classes)
    weight = kept.to(tl.float32)
    if WEIGHTS is not None:
        weight = tl.load(WEIGHTS + target, good, other=0).to(tl.float32)
    return target, kept, good, weight


@triton.jit
def _store_factors(
    TARGET: tl.tensor, WEIGHTS: tl.tensor, FACTORS: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor, z_loss: tl.tensor,
    MEAN: tl.constexpr, BOOSTED: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """The factor of the cross-entropy, that of the z-loss, the sum of the class weights, and the gradient's boost."""
    per_weight, per_row = tl.full([], 1, tl.float32), tl.full([], 1, tl.float32)
    if MEAN:
        weights, counts = tl.zeros([AT_ONCE], tl.float32), tl.zeros([AT_ONCE], tl.int32)
        for first in range(0, rows, AT_ONCE):
            _, kept, _good, weight = load_targets(
                TARGET, WEIGHTS, first + tl.arange(0, AT_ONCE), rows, classes, ignore_index
            )
            weights, counts = weights + weight, counts + kept.to(tl.int32)
        count = tl.sum(counts)
        per_weight, per_row = tl.where(count > 0, 1 / tl.sum(weights), 1.0), 1 / tl.maximum(count, 1).to(tl.float32)
    total, largest = classes.to(tl.float32), tl.full([], 1, tl.float32)
    if WEIGHTS is not None:
        totals, tops = tl.zeros([AT_ONCE], tl.float32), tl.zeros([AT_ONCE], tl.float32)
        for first in range(0, classes, AT_ONCE):
            column = first + tl.arange(0, AT_ONCE)
            each = tl.load(WEIGHTS + column, column < classes, other=0).to(tl.float32)
            totals, tops = totals + each, tl.maximum(tops, tl.abs(each))
        total, largest = tl.sum(totals), tl.max(tops)
    bound = tl.maximum(tl.abs(per_weight) * largest, per_row * z_loss * _LARGE_LOGIT)
    if SCALE != 1:
        bound *= SCALE
    tl.store(FACTORS, per_weight)
    tl.store(FACTORS + 1, per_row)
    tl.store(FACTORS + 2, total)
    tl.store(FACTORS + 3, tl.where(bound > 0, _BOOST / bound, 1.0) if BOOSTED else 1.0)


@triton.jit(do_not_specialize=["rows", "classes", "ignore_index"])
def batch_factors(
    TARGET: tl.tensor, WEIGHTS: tl.tensor, FACTORS: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor, z_loss: tl.tensor,
    MEAN: tl.constexpr, BOOSTED: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """The first program finds the factors. Beside it, each other one checks AT_ONCE targets."""
    if tl.program_id(0) == 0:
        _store_factors(TARGET, WEIGHTS, FACTORS, rows, classes, ignore_index, z_loss, MEAN, BOOSTED, SCALE)
    else:
        row = (tl.program_id(0) - 1) * AT_ONCE + tl.arange(0, AT_ONCE)
        _, kept, good, _weight = load_targets(TARGET, None, row, rows, classes, ignore_index)
        tl.device_assert(kept == good, "cross-entropy: `target` holds a class out of range that is not `ignore_index`")


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    """Near 0, tanh is its series: the form with exp cancels there, and `softcap` would magnify that."""
    z = x.to(tl.float32)
    if CAPPED:
        u = z / softcap
        s, decay = u * u, tl.exp(-2 * tl.abs(u))
        series = z * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835 - s * (1382 / 155925))))))
        z = tl.where(s < 0.1, series, tl.where(u < 0, -softcap, softcap) * (1 - decay) / (1 + decay))
    return z


@triton.jit
def _scaled(x: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """A model has one scale, and most have none, so it is a constant."""
    if SCALE != 1:
        x = x.to(tl.float32) * SCALE
    return x


@triton.jit
def _class_weights(WEIGHTS: tl.tensor, column: tl.tensor, classes: tl.tensor) -> tl.tensor:
    found = (column < classes).to(tl.float32)
    if WEIGHTS is not None:
        found = tl.load(WEIGHTS + column, column < classes, other=0).to(tl.float32)
    return found


@triton.jit
def load_logits(
    start: tl.tensor, column: tl.tensor, l1: tl.tensor, live: tl.tensor, width: tl.tensor, AGAIN: tl.constexpr
) -> tl.tensor:
    """AGAIN asks the cache to keep them for a second pass."""
    policy: tl.constexpr = "evict_last" if AGAIN else "evict_first"
    return tl.load(start + column.to(tl.int64) * l1, live & (column < width), other=0, eviction_policy=policy)


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def entropy_rows(
    LOGITS: tl.tensor, TARGET: tl.tensor, WEIGHTS: tl.tensor, FACTORS: tl.tensor, UPSTREAM: tl.tensor,
    STATS: tl.tensor, LOSSES: tl.tensor, GRAD: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, width: tl.tensor, l0: tl.tensor, l1: tl.tensor, ignore_index: tl.tensor,
    smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    EACH: tl.constexpr, SMOOTHED: tl.constexpr, CAPPED: tl.constexpr, SQUARED: tl.constexpr, SCALE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, FOLD: tl.constexpr,
) -> None:  # fmt: skip
    """With LOSSES, a first pass finds them, and else STATS has its results. With GRAD, a second pass writes that.

    GRAD may be LOGITS. Its rows are `width` long, and so much of each row of LOGITS may be read.
    Each pass loads a block ahead, as a wide block leaves no room on its core for another program.
    The first keeps a maximum and a sum for every FOLD logits of a block, so that threads meet only after its loop.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target, kept, good, weight = load_targets(TARGET, WEIGHTS, row, rows, classes, ignore_index)
    per_weight, total_weight = tl.load(FACTORS), tl.load(FACTORS + 2)
    hard = tl.where(good, (1 - smoothing) * weight * per_weight, float("nan"))
    soft, square = smoothing / classes * per_weight, z_loss * tl.load(FACTORS + 1)
    columns, start = tl.arange(0, BLOCK)[None, :], LOGITS + row * l0
    if LOSSES is None:
        top, log_total = tl.load(STATS + 2 * row, kept, other=0), tl.load(STATS + 2 * row + 1, kept, other=0)
    else:
        own = capped(_scaled(tl.load(start + target * l1, good, other=0), SCALE), softcap, CAPPED)
        centre = tl.where(own == float("-inf"), 0.0, own)  # sums are taken from it, so that no offset cancels
        tops = tl.full([ROWS, 1, BLOCK // FOLD], float("-inf"), tl.float32)
        totals, aboves = tl.zeros_like(tops), tl.zeros_like(tops)
        ahead = load_logits(start, columns, l1, kept, width, GRAD is not None)
        for first in range(0, classes, BLOCK):
            column, z = first + columns, capped(_scaled(ahead, SCALE), softcap, CAPPED)
            ahead = load_logits(start, column + BLOCK, l1, kept, width, GRAD is not None)
            if SMOOTHED:
                weighted = tl.where(column < classes, (z - centre) * _class_weights(WEIGHTS, column, classes), 0.0)
                aboves += tl.sum(tl.reshape(weighted, [ROWS, FOLD, BLOCK // FOLD]), 1, keep_dims=True)
            if classes - first < BLOCK:
                z = tl.where(columns < classes - first, z, float("-inf"))
            folded = tl.reshape(z, [ROWS, FOLD, BLOCK // FOLD])
            higher = tl.maximum(tops, tl.max(folded, 1, keep_dims=True))
            shifts = tl.maximum(higher, _LOWEST)
            totals, tops = totals * exp(tops - shifts) + tl.sum(exp(folded - shifts), 1, keep_dims=True), higher
        top = tl.max(tops, 2)
        total, above = tl.sum(totals * exp(tops - tl.maximum(top, _LOWEST)[:, :, None]), 2), tl.sum(aboves, 2)
        log_total = tl.log(total)
        top = tl.where(log_total == log_total, top, float("nan"))
        loss = hard * (top - own + log_total)
        if SMOOTHED:
            loss += soft * (total_weight * (top - centre + log_total) - above)
        if SQUARED:
            loss += square * (top + log_total) * (top + log_total)
        tl.store(LOSSES + row, tl.where(kept, loss, 0.0), row < rows)
        if STATS is not None:
            tl.store(STATS + 2 * row, tl.where(kept, top, 0.0), row < rows)
            tl.store(STATS + 2 * row + 1, tl.where(kept, log_total, 0.0), row < rows)
        tl.debug_barrier()  # every thread has read its row's own logit before any overwrites it

    if GRAD is not None:
        scale, mass = _scaled(tl.load(FACTORS + 3), SCALE), hard
        if UPSTREAM is not None:
            scale = scale * (tl.load(UPSTREAM + row, kept, other=0) if EACH else tl.load(UPSTREAM))
        if SMOOTHED:
            mass += soft * total_weight
        if SQUARED:
            mass += 2 * square * (top + log_total)
        last = (classes - 1) // BLOCK * BLOCK
        behind = load_logits(start, last + columns, l1, kept, width, False)
        for done in range(0, classes, BLOCK):  # from the end, which the first pass has left in the cache
            column, z = last - done + columns, capped(_scaled(behind, SCALE), softcap, CAPPED)
            behind = load_logits(start, column - BLOCK, l1, kept & (done < last), width, False)
            own_column = target.to(tl.int32) - (last - done)
            grad = exp(z - top - log_total) * mass - tl.where(columns == own_column, hard, 0.0)
            if SMOOTHED:
                grad -= soft * _class_weights(WEIGHTS, column, classes)
            if CAPPED:
                grad *= 1 - (z / softcap) * (z / softcap)
            grad, inside = tl.where(kept, grad * scale, 0.0), (row < rows) & (column < width)
            tl.store(GRAD + row * width + column, grad, inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["groups"])
def scale_all(
    UNIT: tl.tensor, FACTOR: tl.tensor, OUT: tl.tensor, groups: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """There are `groups * GROUP` elements, which tells Triton how wide its loads may be."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < groups.to(tl.int64) * GROUP
    tl.store(OUT + index, tl.load(UNIT + index, mask) * tl.load(FACTOR), mask)
