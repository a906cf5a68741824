"""The passes of fused_linear_distillation over two chunks of fp32 logits.

Of the two softmaxes, u is the one that leads: the first of a KL divergence, or the larger part of a mixture. v is the
other, and `e = log(v / u)`. Each class's term is written to be of order e², so that nothing cancels across classes.
"""

import triton
import triton.language as tl

from opdock_ascend.kernels.device.cross_entropy import tanh
from opdock_ascend.kernels.device.tiles import entry, place, read, read_run, write_run

_LOWEST = tl.constexpr(-3.4028234663852886e38)
_SMALL = tl.constexpr(0.25)  # below it, both series here are exact in fp32
_LARGE = tl.constexpr(32.0)  # beyond this log-ratio, the smaller probability adds nothing to a mixture


@triton.jit
def _softened(
    LOGITS: tl.tensor, first: tl.tensor, rows: tl.tensor, start: tl.tensor, classes: tl.tensor, scale: tl.tensor,
    cap: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A `cap` of 0 is none. Past the last class, this is -inf."""
    row, column, mask = place(first, rows, start, classes, ROWS, BLOCK)
    z = read(LOGITS + row * classes + column, mask) * scale
    if cap > 0:
        z = cap * tanh(z * (1 / cap))
    across = tl.broadcast_to(tl.arange(0, BLOCK).to(tl.float32)[None, :], ROWS, BLOCK)
    return tl.where(across < (classes - start).to(tl.float32), z, float("-inf"))


@entry
def softmax_totals(
    LOGITS: tl.tensor, scale: tl.tensor, cap: tl.tensor, TOP: tl.tensor, TOTAL: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's largest softened logit, and its sum of exponentials below that."""
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        for start in range(0, classes, BLOCK):
            z = _softened(LOGITS, first, rows, start, classes, scale, cap, ROWS, BLOCK)
            higher = tl.maximum(top, tl.max(z, 1))
            top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
        write_run(TOP, first, rows, top, ROWS)
        write_run(TOTAL, first, rows, total, ROWS)


@triton.jit
def _terms(
    u: tl.tensor, v: tl.tensor, e: tl.tensor, share: tl.tensor, student_leads: tl.tensor, MIXED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each class's term, and its pull on the student's logit. `share` is v's part of the mixture, if there is one."""
    is_small = tl.abs(e) < _SMALL
    # exp(e) - 1 - e. A division by a constant would cost a tile of UB.
    bend = e * e * (((((e * (1 / 5040) + 1 / 720) * e + 1 / 120) * e + 1 / 24) * e + 1 / 6) * e + 0.5)
    if MIXED:
        held = tl.where(tl.abs(e) > _LARGE, tl.where(e > 0, _LARGE, -_LARGE), e)  # a minimum may drop a NaN
        x = share * tl.where(is_small, e + bend, tl.exp(held) - 1)
        w = x / (2 + x)  # log(1 + x) is twice its inverse hyperbolic tangent
        square = w * w
        series = w * ((((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2)
        over_u = tl.where(tl.abs(x) < _SMALL, series, tl.log(1 + x))
        of_u, pull = (share - 1) * u * over_u, share * v * (held - over_u)
        term = of_u + pull
    else:
        of_u = -u * tl.where(u == 0, 0.0, e)
        term, pull = tl.where(is_small, u * bend, v - u + of_u), tl.where(is_small, u * (e + bend), v - u)
    if student_leads:
        pull = of_u
    return term, pull


@entry
def divergence(
    STUDENT: tl.tensor, scale: tl.tensor, cap: tl.tensor, TOP: tl.tensor, TOTAL: tl.tensor,
    TEACHER: tl.tensor, teacher_scale: tl.tensor, teacher_cap: tl.tensor, TEACHER_TOP: tl.tensor,
    TEACHER_TOTAL: tl.tensor, LOSSES: tl.tensor, PULLS: tl.tensor, FACTORS: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, share: tl.tensor, student_leads: tl.tensor, differentiates: tl.tensor,
    MIXED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """It sums each row's terms into LOSSES, and its pulls into PULLS.

    If it `differentiates`, it reads PULLS instead, and replaces STUDENT with its gradient times FACTORS.
    """
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        total, teacher_total = read_run(TOTAL, first, rows, ROWS), read_run(TEACHER_TOTAL, first, rows, ROWS)
        gap = tl.where(total == teacher_total, 0.0, tl.log(total / teacher_total))[:, None]
        losses, pulls = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        for start in range(0, classes, BLOCK):
            z = _softened(STUDENT, first, rows, start, classes, scale, cap, ROWS, BLOCK)
            s = z - read_run(TOP, first, rows, ROWS)[:, None]
            t = _softened(TEACHER, first, rows, start, classes, teacher_scale, teacher_cap, ROWS, BLOCK)
            t -= read_run(TEACHER_TOP, first, rows, ROWS)[:, None]
            q = tl.exp(s) * (1 / total)[:, None]
            u, v = tl.exp(t) * (1 / teacher_total)[:, None], q
            e = tl.where(s == t, 0.0, s - t) - gap  # both may be -inf
            if student_leads:
                u, v, e = v, u, -e
            term, pull = _terms(u, v, e, share, student_leads, MIXED)
            if differentiates:
                grad = pull - q * read_run(PULLS, first, rows, ROWS)[:, None]
                grad *= read_run(FACTORS, first, rows, ROWS)[:, None] * scale
                if cap > 0:
                    grad *= 1 - z * z * (1 / (cap * cap))
                row, column, mask = place(first, rows, start, classes, ROWS, BLOCK)
                tl.store(STUDENT + row * classes + column, grad, mask)
            losses += tl.sum(term, 1)
            pulls += tl.sum(pull, 1)
        if differentiates == 0:
            write_run(LOSSES, first, rows, losses, ROWS)
            write_run(PULLS, first, rows, pulls, ROWS)
