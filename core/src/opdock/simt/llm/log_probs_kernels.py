"""The two passes of fused_linear_log_probs over a chunk of logits. `ops.llm.log_prob_terms` names a row's statistics.

A logit's `level` is the logit itself, or with a cap the scaled and capped one. `rate` times a difference of levels is
the difference of their log-probabilities. It is taken in that order, so that it is exact for nearly equal logits.
"""

import triton
import triton.language as tl

from opdock.simt.llm.cross_entropy_kernels import capped, load_logits, load_targets

_LOG2_E, _LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
_FLOOR = tl.constexpr(-256.0)  # 2 to this power is 0 in fp32, but unlike -inf it can be multiplied by 0


@triton.jit
def _level(logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        logits = capped(logits * scale, softcap, True)
    return logits


@triton.jit
def _sums(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Along each row, the sum of 2^bits and that of -bits * 2^bits."""
    powers = tl.exp2(bits)
    return tl.sum(powers, 1, keep_dims=True), -tl.sum(powers * tl.maximum(bits, _FLOOR), 1, keep_dims=True)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """For x of 0 or more. Near 0 it is the series of 2 atanh(x / (2 + x))."""
    u = x / (2 + x)
    s = u * u
    return tl.where(x < 0.25, 2 * u * (1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7)))), tl.log(1 + x))


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def log_prob_rows(
    LOGITS: tl.tensor, TARGET: tl.tensor, LOG_PROBS: tl.tensor, ENTROPY: tl.tensor, IS_TOP1: tl.tensor,
    STATS: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, width: tl.tensor, ignore_index: tl.tensor,
    rate: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    CAPPED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The loop keeps two pairs of sums: over all blocks, and over all but the one that leads with the largest logit.

    That block is then read again to find the argmax and leave it out, so the loop compares no single element.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target, kept, good, _ = load_targets(TARGET, None, row, rows, classes, ignore_index)
    tl.device_assert(kept == good, "log-probabilities: `target` holds a class out of range that is not `ignore_index`")
    columns, start, bit_rate = tl.arange(0, BLOCK)[None, :], LOGITS + row * width, rate * _LOG2_E
    top, peak = tl.full([ROWS, 1], float("-inf"), tl.float32), tl.full([ROWS, 1], float("-inf"), tl.float32)
    total, moment = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    rest, rest_moment = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    lead = tl.zeros([ROWS, 1], tl.int32)
    ahead = load_logits(start, columns, 1, kept, width, False)
    for first in range(0, classes, BLOCK):
        inside = columns < classes - first
        logits = tl.where(inside, ahead.to(tl.float32), float("-inf"))
        ahead = load_logits(start, first + BLOCK + columns, 1, kept, width, False)
        highest = tl.max(logits, 1, keep_dims=True)
        leads = (highest > top) | (first == 0)
        top, lead, before = tl.where(leads, highest, top), tl.where(leads, first, lead), peak
        peak = tl.where(leads, _level(top, scale, softcap, CAPPED), peak)
        shift = tl.where(peak == float("-inf"), 0.0, peak)
        if CAPPED:
            logits = tl.where(inside, _level(logits, scale, softcap, True), float("-inf"))
        block_total, block_moment = _sums((logits - shift) * bit_rate)
        drop = tl.maximum((before - shift) * bit_rate, _FLOOR)
        total, moment = total * tl.exp2(drop), (moment - drop * total) * tl.exp2(drop)
        rest = tl.where(leads, total, rest + block_total)
        rest_moment = tl.where(leads, moment, rest_moment + block_moment)
        total, moment = total + block_total, moment + block_moment

    # A multiple of BLOCK, written so that Triton sees it and loads 16 bytes at a time.
    column = lead // BLOCK * BLOCK + columns
    leading = load_logits(start, column, 1, kept, width, False).to(tl.float32)
    best = tl.min(tl.where((leading == top) & (column < classes), column, classes), 1, keep_dims=True)
    bits = (_level(leading, scale, softcap, CAPPED) - tl.where(peak == float("-inf"), 0.0, peak)) * bit_rate
    lead_total, lead_moment = _sums(tl.where((column < classes) & (column != best), bits, float("-inf")))
    rest += lead_total
    top = tl.where(rest == rest, top, float("nan"))  # a maximum may pass over NaN
    rest = tl.where(tl.abs(peak) == float("inf"), float("nan"), rest)
    log_total, gap = _log1p(rest), (rest_moment + lead_moment) * _LN_2 / (1 + rest)

    own = tl.load(start + target, good, other=0).to(tl.float32)
    below = tl.where(own == top, 0.0, (_level(own, scale, softcap, CAPPED) - peak) * rate)
    below = tl.where(good, below, float("nan"))
    tl.store(LOG_PROBS + row, tl.where(kept, below - log_total, 0.0), row < rows)
    tl.store(ENTROPY + row, tl.where(kept, log_total + gap, 0.0), row < rows)
    tl.store(IS_TOP1 + row, good & (target == best) & (rest == rest), row < rows)
    if STATS is not None:
        tl.store(STATS + 4 * row, tl.where(kept, top, 0.0), row < rows)
        tl.store(STATS + 4 * row + 1, tl.where(kept, log_total, 0.0), row < rows)
        tl.store(STATS + 4 * row + 2, tl.where(kept, gap, 0.0), row < rows)
        miss = (rest + tl.where(below >= 0, 0.0, 1 - tl.exp(below))) / (1 + rest)
        tl.store(STATS + 4 * row + 3, tl.where(kept, miss, 0.0), row < rows)


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def log_prob_gradient(
    LOGITS: tl.tensor, TARGET: tl.tensor, STATS: tl.tensor, GRAD_LOG_PROBS: tl.tensor, GRAD_ENTROPY: tl.tensor,
    BOOST: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, width: tl.tensor, ignore_index: tl.tensor,
    rate: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    CAPPED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program overwrites one tile of the logits with their gradient, times BOOST if there is one."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first, columns = tl.program_id(0) % blocks * BLOCK, tl.arange(0, BLOCK)[None, :]
    start, exists = LOGITS + row * width, row < rows
    # No load waits for another: a program is short, so each wait would be a large part of its time.
    logits = load_logits(start, first + columns, 1, exists, width, False).to(tl.float32)
    target, kept, good, _ = load_targets(TARGET, None, row, rows, classes, ignore_index)
    top, log_total = tl.load(STATS + 4 * row, exists, other=0), tl.load(STATS + 4 * row + 1, exists, other=0)
    gap, miss = tl.load(STATS + 4 * row + 2, exists, other=0), tl.load(STATS + 4 * row + 3, exists, other=0)
    of_log_prob, of_entropy = (
        tl.load(GRAD_LOG_PROBS + row, exists, other=0),
        tl.load(GRAD_ENTROPY + row, exists, other=0),
    )

    level = _level(logits, scale, softcap, CAPPED)
    below = (level - _level(top, scale, softcap, CAPPED)) * rate
    slope = tl.where(good, rate, float("nan"))
    if BOOST is not None:
        slope *= tl.load(BOOST)
    if CAPPED:
        below = tl.where(logits == top, 0.0, below)  # the compiler may round the two levels differently
        slope = slope * scale * (1 - (level / softcap) * (level / softcap))
    p = tl.exp2((below - log_total) * _LOG2_E)
    own_column = tl.where(miss < 0, -1, target.to(tl.int32) - first)
    grad = of_log_prob * tl.where(columns == own_column, miss, -p) - of_entropy * p * (tl.maximum(below, _FLOOR) + gap)
    tl.store(start + first + columns, tl.where(kept, grad * slope, 0.0), exists & (first + columns < width))
