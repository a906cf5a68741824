"""The two passes of fused_linear_log_probs over a chunk of logits.

A logit's level is the logit itself, or with a cap the scaled and capped one. `rate` times a difference of levels is
the difference of their log-probabilities.
"""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.cross_entropy import tanh
from opdock_ascend.kernels.device.tiles import entry, place, read, read_run, write_run

_FLOOR = tl.constexpr(-256.0)  # its exponential is 0 in fp32, but unlike -inf it can be multiplied by 0


@triton.jit
def _level(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor, capped: tl.tensor) -> tl.tensor:
    if capped:
        logits = cap * tanh(logits * (scale / cap))
    return logits


@entry
def log_prob_rows(
    LOGITS: tl.tensor, TARGET: tl.tensor, TOP: tl.tensor, REST: tl.tensor, MOMENT: tl.tensor, BELOW: tl.tensor,
    BEST: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, rate: tl.tensor, scale: tl.tensor, cap: tl.tensor, capped: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With d = log p less that of the argmax BEST: REST sums exp(d) over the others, and MOMENT sums -d * exp(d).

    BELOW gets d of the target, which must be a class. Logits that equal the largest are counted, and not summed.
    """
    across = tl.arange(0, BLOCK).to(tl.float32)[None, :]
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        top, ties = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        rest, moment, best = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.int32)
        for start in range(0, classes, BLOCK):
            row, column, mask = place(first, rows, start, classes, ROWS, BLOCK)
            z = tl.load(LOGITS + row * classes + column, mask, other=float("-inf")).to(tl.float32)
            higher = tl.maximum(top, tl.max(z, 1))
            moved, peak = higher > top, _level(higher, scale, cap, capped)
            inside = tl.broadcast_to(across, ROWS, BLOCK) < (classes - start).to(tl.float32)
            is_top = z == higher[:, None]
            at = tl.min(tl.where(is_top, across, BLOCK), 1).to(tl.int32)
            count = tl.sum(tl.where(is_top & inside, 1.0, 0.0), 1)
            d = (_level(z, scale, cap, capped) - peak[:, None]) * rate
            d = tl.where(is_top, float("-inf"), tl.where(inside, d, float("-inf")))
            powers = tl.exp(d)
            drop = tl.where(moved, tl.maximum((_level(top, scale, cap, capped) - peak) * rate, _FLOOR), 0.0)
            rest += tl.where(moved, ties, 0.0)
            moment = (moment - drop * rest) * tl.exp(drop) - tl.sum(powers * tl.maximum(d, _FLOOR), 1)
            rest = rest * tl.exp(drop) + tl.sum(powers, 1)
            top, ties, best = higher, tl.where(moved, 0.0, ties) + count, tl.where(moved, start + at, best)
        own = tl.minimum(first + tl.arange(0, ROWS), rows - 1)
        chosen = tl.load(LOGITS + own.to(tl.int64) * classes + read_run(TARGET, first, rows, ROWS)).to(tl.float32)
        level = _level(top, scale, cap, capped)
        below = tl.where(chosen == top, 0.0, (_level(chosen, scale, cap, capped) - level) * rate)
        write_run(TOP, first, rows, tl.where(rest == rest, top, rest), ROWS)  # a maximum may pass over NaN
        write_run(REST, first, rows, tl.where(tl.abs(level) == float("inf"), float("nan"), rest + (ties - 1)), ROWS)
        write_run(MOMENT, first, rows, moment, ROWS)
        write_run(BELOW, first, rows, below, ROWS)
        write_run(BEST, first, rows, best, ROWS)


@entry
def log_prob_gradient(
    LOGITS: tl.tensor, TARGET: tl.tensor, TOP: tl.tensor, LOG_TOTAL: tl.tensor, GAP: tl.tensor, MISS: tl.tensor,
    GRAD_LOG_PROBS: tl.tensor, GRAD_ENTROPY: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, rate: tl.tensor, scale: tl.tensor, cap: tl.tensor, capped: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """0 where TARGET is -1. Any other TARGET that is no class matches no column. OUT may be LOGITS."""
    tiles = tl.cdiv(classes, BLOCK)
    for item in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tiles, tl.num_programs(0)):
        first, start = item // tiles * ROWS, item % tiles * BLOCK
        row, column, mask = place(first, rows, start, classes, ROWS, BLOCK)
        z, top = read(LOGITS + row * classes + column, mask), read_run(TOP, first, rows, ROWS)
        level = _level(z, scale, cap, capped)
        d = tl.where(z == top[:, None], 0.0, (level - _level(top, scale, cap, capped)[:, None]) * rate)
        p = tl.exp(d - read_run(LOG_TOTAL, first, rows, ROWS)[:, None])
        target = tl.broadcast_to(read_run(TARGET, first, rows, ROWS)[:, None], ROWS, BLOCK)
        grad = tl.where(column == target, read_run(MISS, first, rows, ROWS)[:, None], -p)
        grad *= read_run(GRAD_LOG_PROBS, first, rows, ROWS)[:, None]
        spread = p * (tl.maximum(d, _FLOOR) + read_run(GAP, first, rows, ROWS)[:, None])
        grad = (grad - spread * read_run(GRAD_ENTROPY, first, rows, ROWS)[:, None]) * rate
        if capped:
            grad *= scale * (1 - (level / cap) * (level / cap))
        tl.store(OUT + row * classes + column, tl.where(target == -1, 0.0, grad), mask)
