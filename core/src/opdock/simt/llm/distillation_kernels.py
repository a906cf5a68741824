"""The kernel of fused_linear_distillation. `ops.llm.divergence_terms` names q, p and d, and explains the terms."""

import triton
import triton.language as tl

from opdock.simt.llm.cross_entropy_kernels import capped

FORWARD_KL, REVERSE_KL = tl.constexpr(0), tl.constexpr(1)
STUDENT_HEAVY, TEACHER_HEAVY = tl.constexpr(2), tl.constexpr(3)  # JSD, by which has the larger share of the mixture
_FAR = tl.constexpr(32.0)  # beyond this log-ratio, the smaller probability adds nothing
_NEAR = tl.constexpr(0.5)  # below it, the series of exp is exact in fp32


@triton.jit
def _softened(
    START: tl.tensor, BIAS: tl.tensor, column: tl.tensor, kept: tl.tensor, classes: tl.tensor, width: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`scale` and `softcap` are already divided by the temperature. Past the last class, this is -inf."""
    z = tl.load(START + column, kept & (column < width), other=0)
    if BIAS is not None:
        z += tl.load(BIAS + column, column < classes, other=0).to(tl.float32)
    return tl.where(column < classes, capped(z * scale, softcap, CAPPED), float("-inf"))


@triton.jit
def _fold(top: tl.tensor, total: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    higher = tl.maximum(top, tl.max(z, 1, keep_dims=True))
    shift = tl.where(higher == float("-inf"), 0.0, higher)
    return higher, total * tl.exp(top - shift) + tl.sum(tl.exp(z - shift), 1, keep_dims=True)


@triton.jit
def _compared(
    s: tl.tensor, t: tl.tensor, per_q: tl.tensor, per_p: tl.tensor, gap: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """q, p and d, from logits whose maximum is 0."""
    neither = (s == float("-inf")) & (t == float("-inf"))
    return tl.exp(s) * per_q, tl.exp(t) * per_p, tl.where(neither, 0.0, s - t - gap)


@triton.jit
def _excess(d: tl.tensor) -> tl.tensor:
    """exp(d) - 1 - d, for d within _NEAR of 0."""
    tail = 1 / 120 + d * (1 / 720 + d * (1 / 5040 + d * (1 / 40320)))
    return d * d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d * tail)))


@triton.jit
def _kl_terms(u: tl.tensor, v: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Those of KL(u || v), where `d = log(v / u)`."""
    return tl.where(tl.abs(d) < _NEAR, u * _excess(d), v - u - u * tl.where(u == 0, 0.0, d))


@triton.jit
def _mixture_logs(d: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """log(m / heavy) and log(m / light), where `d = log(light / heavy)` and `share` is light's part of m."""
    d = tl.where(d < -_FAR, -_FAR, tl.where(d > _FAR, _FAR, d))  # tl.minimum would drop a NaN
    x = share * tl.where(tl.abs(d) < _NEAR, d + _excess(d), tl.exp(d) - 1)
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x * (1 / 6 - x * (1 / 7 - x * 0.125)))))))
    over_heavy = tl.where(tl.abs(x) < 0.125, series, tl.log(1 + x))
    return over_heavy, over_heavy - d


@triton.jit
def _terms(
    q: tl.tensor, p: tl.tensor, d: tl.tensor, share: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each class's term, and its pull. The gradient is `pull - q * sum(pull)`, and forward KL's pulls sum to 0."""
    if KIND == FORWARD_KL:
        term, pull = _kl_terms(p, q, d), tl.where(tl.abs(d) < _NEAR, p * (d + _excess(d)), q - p)
    elif KIND == REVERSE_KL:
        term, pull = _kl_terms(q, p, -d), q * tl.where(q == 0, 0.0, d)
    elif KIND == STUDENT_HEAVY:
        over_q, over_p = _mixture_logs(-d, share)
        pull = (share - 1) * q * over_q
        term = pull - share * p * over_p
    else:
        over_p, over_q = _mixture_logs(d, share)
        pull = -share * q * over_q
        term = pull - (1 - share) * p * over_p
    return term, pull


@triton.jit
def _store_gradient(
    START: tl.tensor, column: tl.tensor, inside: tl.tensor, kept: tl.tensor, grad: tl.tensor, z: tl.tensor,
    softcap: tl.tensor, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    if CAPPED:
        ratio = tl.maximum(z * (1 / softcap), -1.0)
        grad *= 1 - ratio * ratio
    tl.store(START + column, tl.where(kept, grad, 0.0), inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["rows"])
def divergence_rows(
    STUDENT: tl.tensor, TEACHER: tl.tensor, BIAS: tl.tensor, TEACHER_BIAS: tl.tensor, KEPT: tl.tensor,
    FACTORS: tl.tensor, LOSSES: tl.tensor, GRAD: tl.tensor,
    rows: tl.tensor, classes: tl.tensor, width: tl.tensor, share: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, teacher_scale: tl.tensor, teacher_softcap: tl.tensor,
    KIND: tl.constexpr, CAPPED: tl.constexpr, TEACHER_CAPPED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One pass normalises both rows, a second sums the terms, and a third writes the gradient times FACTORS.

    Forward KL writes it in the second. The rows of STUDENT, TEACHER and GRAD are `width` long.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    kept, columns = tl.load(KEPT + row, row < rows, other=0) != 0, tl.arange(0, BLOCK)[None, :]
    student, teacher = STUDENT + row * width, TEACHER + row * width
    top_q, top_p = tl.full([ROWS, 1], float("-inf"), tl.float32), tl.full([ROWS, 1], float("-inf"), tl.float32)
    total_q, total_p = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for first in range(0, classes, BLOCK):
        column = first + columns
        s = _softened(student, BIAS, column, kept, classes, width, scale, softcap, CAPPED)
        t = _softened(
            teacher, TEACHER_BIAS, column, kept, classes, width, teacher_scale, teacher_softcap, TEACHER_CAPPED
        )
        top_q, total_q = _fold(top_q, total_q, s)
        top_p, total_p = _fold(top_p, total_p, t)
    per_q, per_p = 1 / total_q, 1 / total_p
    gap = tl.where(total_q == total_p, 0.0, tl.log(total_q / total_p))  # a GPU's x / x may not be 1
    if GRAD is not None:
        factor = tl.load(FACTORS + row, kept, other=0) * scale

    terms, pulls = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    last = (classes - 1) // BLOCK * BLOCK
    for done in range(0, classes, BLOCK):  # from the end, which the first pass has left in the cache
        column = last - done + columns
        s = _softened(student, BIAS, column, kept, classes, width, scale, softcap, CAPPED)
        t = _softened(
            teacher, TEACHER_BIAS, column, kept, classes, width, teacher_scale, teacher_softcap, TEACHER_CAPPED
        )
        q, p, d = _compared(s - top_q, t - top_p, per_q, per_p, gap)
        term, pull = _terms(q, p, d, share, KIND)
        terms += term
        if GRAD is not None:
            if KIND == FORWARD_KL:
                inside = (row < rows) & (column < width)
                _store_gradient(GRAD + row * width, column, inside, kept, pull * factor, s, softcap, CAPPED)
            else:
                pulls += pull
    tl.store(LOSSES + row, tl.where(kept, tl.sum(terms, 1, keep_dims=True), 0.0), row < rows)

    if GRAD is not None:  # noqa: SIM102
        if KIND != FORWARD_KL:
            total_pull = tl.sum(pulls, 1, keep_dims=True)
            for first in range(0, classes, BLOCK):
                column = first + columns
                s = _softened(student, BIAS, column, kept, classes, width, scale, softcap, CAPPED)
                t = _softened(
                    teacher, TEACHER_BIAS, column, kept, classes, width, teacher_scale, teacher_softcap, TEACHER_CAPPED
                )
                q, p, d = _compared(s - top_q, t - top_p, per_q, per_p, gap)
                term, pull = _terms(q, p, d, share, KIND)
                grad, inside = (pull - q * total_pull) * factor, (row < rows) & (column < width)
                _store_gradient(GRAD + row * width, column, inside, kept, grad, s, softcap, CAPPED)
