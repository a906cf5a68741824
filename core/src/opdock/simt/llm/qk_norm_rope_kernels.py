"""The Triton kernels of qk_norm_rope. The first programs of a launch take q, and the others k.

A tile is ROWS tokens and HEADS heads. It loads its table rows once, and walks the heads. A head is held in three parts:
the two rotated halves, and the rest. Backward computes each head's norm again.
"""

from typing import Any

import triton
import triton.language as tl

_SIZES = ["batch_tokens", "tokens", "q_programs"]


@triton.jit
def _place(
    tile: tl.tensor, batch_tokens: tl.tensor, tokens: tl.tensor, COUNT: tl.constexpr, HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> Any:  # fmt: skip
    """The tile's batch entries and tokens, its first head, and which tokens are inside. HEADS divides COUNT."""
    position = tile // (COUNT // HEADS) * ROWS + tl.arange(0, ROWS)[:, None]
    batch, token = (position // tokens).to(tl.int64), (position % tokens).to(tl.int64)
    return batch, token, (tile % (COUNT // HEADS) * HEADS).to(tl.int64), position < batch_tokens


@triton.jit
def _load(
    at: tl.tensor, stride: tl.tensor, live: tl.tensor, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    feature = START + tl.arange(0, BLOCK)[None, :]
    return tl.load(at + feature.to(tl.int64) * stride, live & (feature < STOP), other=0.0).to(tl.float32)


@triton.jit
def _store(
    at: tl.tensor, stride: tl.tensor, live: tl.tensor, values: tl.tensor, START: tl.constexpr, STOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    feature = START + tl.arange(0, BLOCK)[None, :]
    tl.store(at + feature.to(tl.int64) * stride, values.to(at.dtype.element_ty), live & (feature < STOP))


@triton.jit
def _rounded(values: tl.tensor, X: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    if ROUNDS:
        values = values.to(X.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _turn(
    tile: tl.tensor, X: tl.tensor, WEIGHT: tl.tensor, OUT: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    o0: tl.tensor, o1: tl.tensor, o2: tl.tensor, o3: tl.tensor, w0: tl.tensor,
    c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, s0: tl.tensor, s1: tl.tensor, s2: tl.tensor,
    batch_tokens: tl.tensor, tokens: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    COUNT: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    PAIRS: tl.constexpr, REST: tl.constexpr, ROUND_FIRST: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    batch, token, head, live = _place(tile, batch_tokens, tokens, COUNT, HEADS, ROWS)
    x_at, out_at = X + batch * x0 + head * x1 + token * x2, OUT + batch * o0 + head * o1 + token * o2
    cos_at, sin_at = COS + batch * c0 + token * c1, SIN + batch * s0 + token * s1
    cos_a, cos_b = _load(cos_at, c2, live, 0, HALF, PAIRS), _load(cos_at, c2, live, HALF, 2 * HALF, PAIRS)
    sin_a, sin_b = _load(sin_at, s2, live, 0, HALF, PAIRS), _load(sin_at, s2, live, HALF, 2 * HALF, PAIRS)
    scale_a = _load(WEIGHT, w0, True, 0, HALF, PAIRS) + offset
    scale_b = _load(WEIGHT, w0, True, HALF, 2 * HALF, PAIRS) + offset
    scale_rest = _load(WEIGHT, w0, True, 2 * HALF, DIM, REST) + offset
    for step in tl.range(HEADS, num_stages=STAGES):
        source, target = x_at + tl.cast(step, tl.int64) * x1, out_at + tl.cast(step, tl.int64) * o1
        a, b = _load(source, x3, live, 0, HALF, PAIRS), _load(source, x3, live, HALF, 2 * HALF, PAIRS)
        squares = tl.sum(a * a + b * b, 1)
        if DIM > 2 * HALF:
            rest = _load(source, x3, live, 2 * HALF, DIM, REST)
            squares += tl.sum(rest * rest, 1)
        rstd = tl.rsqrt(squares / DIM + eps)[:, None]
        a = _rounded(_rounded(a * rstd, X, ROUND_FIRST) * scale_a, X, True)
        b = _rounded(_rounded(b * rstd, X, ROUND_FIRST) * scale_b, X, True)
        _store(target, o3, live, a * cos_a - b * sin_a, 0, HALF, PAIRS)
        _store(target, o3, live, b * cos_b + a * sin_b, HALF, 2 * HALF, PAIRS)
        if DIM > 2 * HALF:
            _store(target, o3, live, _rounded(rest * rstd, X, ROUND_FIRST) * scale_rest, 2 * HALF, DIM, REST)


@triton.jit(do_not_specialize=_SIZES)
def norm_rope_forward(
    Q: tl.tensor, K: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    Q_OUT: tl.tensor, K_OUT: tl.tensor,
    batch_tokens: tl.tensor, tokens: tl.tensor, q_programs: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, s0: tl.tensor, s1: tl.tensor, s2: tl.tensor,
    q0: tl.tensor, q1: tl.tensor, q2: tl.tensor, q3: tl.tensor,
    qo0: tl.tensor, qo1: tl.tensor, qo2: tl.tensor, qo3: tl.tensor, qw0: tl.tensor,
    k0: tl.tensor, k1: tl.tensor, k2: tl.tensor, k3: tl.tensor,
    ko0: tl.tensor, ko1: tl.tensor, ko2: tl.tensor, ko3: tl.tensor, kw0: tl.tensor,
    Q_COUNT: tl.constexpr, Q_HEADS: tl.constexpr, K_COUNT: tl.constexpr, K_HEADS: tl.constexpr, ROWS: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, ROUND_FIRST: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile."""
    program = tl.program_id(0)
    if program < q_programs:
        _turn(
            program, Q, Q_WEIGHT, Q_OUT, COS, SIN, q0, q1, q2, q3, qo0, qo1, qo2, qo3, qw0, c0, c1, c2, s0, s1, s2,
            batch_tokens, tokens, offset, eps, Q_COUNT, Q_HEADS, ROWS, DIM, HALF, PAIRS, REST, ROUND_FIRST, STAGES,
        )  # fmt: skip
    else:
        _turn(
            program - q_programs, K, K_WEIGHT, K_OUT, COS, SIN, k0, k1, k2, k3, ko0, ko1, ko2, ko3, kw0, c0, c1, c2,
            s0, s1, s2, batch_tokens, tokens, offset, eps, K_COUNT, K_HEADS, ROWS, DIM, HALF, PAIRS, REST, ROUND_FIRST,
            STAGES,
        )  # fmt: skip


@triton.jit
def _turn_back(
    program: tl.tensor, programs: tl.tensor, GRAD: tl.tensor, X: tl.tensor, WEIGHT: tl.tensor, GRAD_X: tl.tensor,
    PARTIALS: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    o0: tl.tensor, o1: tl.tensor, o2: tl.tensor, o3: tl.tensor, w0: tl.tensor,
    g0: tl.tensor, g1: tl.tensor, g2: tl.tensor, g3: tl.tensor,
    c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, s0: tl.tensor, s1: tl.tensor, s2: tl.tensor,
    batch_tokens: tl.tensor, tokens: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    COUNT: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    PAIRS: tl.constexpr, REST: tl.constexpr, ROUND_FIRST: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    scale_a = _load(WEIGHT, w0, True, 0, HALF, PAIRS) + offset
    scale_b = _load(WEIGHT, w0, True, HALF, 2 * HALF, PAIRS) + offset
    scale_rest = _load(WEIGHT, w0, True, 2 * HALF, DIM, REST) + offset
    of_a, of_b = tl.zeros((ROWS, PAIRS), tl.float32), tl.zeros((ROWS, PAIRS), tl.float32)
    of_rest = tl.zeros((ROWS, REST), tl.float32)
    for tile in range(program, tl.cdiv(batch_tokens, ROWS) * (COUNT // HEADS), programs):
        batch, token, head, live = _place(tl.cast(tile, tl.int32), batch_tokens, tokens, COUNT, HEADS, ROWS)
        x_at, grad_at = X + batch * x0 + token * x2, GRAD + batch * g0 + token * g2
        cos_at, sin_at = COS + batch * c0 + token * c1, SIN + batch * s0 + token * s1
        cos_a, cos_b = _load(cos_at, c2, live, 0, HALF, PAIRS), _load(cos_at, c2, live, HALF, 2 * HALF, PAIRS)
        sin_a, sin_b = _load(sin_at, s2, live, 0, HALF, PAIRS), _load(sin_at, s2, live, HALF, 2 * HALF, PAIRS)
        for step in tl.range(HEADS, num_stages=STAGES):
            source, grads = x_at + (head + step) * x1, grad_at + (head + step) * g1
            a, b = _load(source, x3, live, 0, HALF, PAIRS), _load(source, x3, live, HALF, 2 * HALF, PAIRS)
            first, second = _load(grads, g3, live, 0, HALF, PAIRS), _load(grads, g3, live, HALF, 2 * HALF, PAIRS)
            grad_a, grad_b = first * cos_a + second * sin_b, second * cos_b - first * sin_a
            squares, dots = tl.sum(a * a + b * b, 1), tl.sum(grad_a * scale_a * a + grad_b * scale_b * b, 1)
            if DIM > 2 * HALF:
                rest = _load(source, x3, live, 2 * HALF, DIM, REST)
                grad_rest = _load(grads, g3, live, 2 * HALF, DIM, REST)
                squares, dots = squares + tl.sum(rest * rest, 1), dots + tl.sum(grad_rest * scale_rest * rest, 1)
            rstd = tl.where(live, tl.rsqrt(squares / DIM + eps)[:, None], 0.0)  # eps may be 0
            mean = dots[:, None] * rstd / DIM
            a, b = a * rstd, b * rstd
            if PARTIALS is not None:
                of_a += grad_a * _rounded(a, X, ROUND_FIRST)
                of_b += grad_b * _rounded(b, X, ROUND_FIRST)
                if DIM > 2 * HALF:
                    of_rest += grad_rest * _rounded(rest * rstd, X, ROUND_FIRST)
            if GRAD_X is not None:
                target = GRAD_X + batch * o0 + token * o2 + (head + step) * o1
                _store(target, o3, live, rstd * (grad_a * scale_a - a * mean), 0, HALF, PAIRS)
                _store(target, o3, live, rstd * (grad_b * scale_b - b * mean), HALF, 2 * HALF, PAIRS)
                if DIM > 2 * HALF:
                    _store(target, o3, live, rstd * (grad_rest * scale_rest - rest * rstd * mean), 2 * HALF, DIM, REST)
    if PARTIALS is not None:
        _store(PARTIALS + program * DIM, 1, True, tl.sum(of_a, 0)[None, :], 0, HALF, PAIRS)
        _store(PARTIALS + program * DIM, 1, True, tl.sum(of_b, 0)[None, :], HALF, 2 * HALF, PAIRS)
        if DIM > 2 * HALF:
            _store(PARTIALS + program * DIM, 1, True, tl.sum(of_rest, 0)[None, :], 2 * HALF, DIM, REST)


@triton.jit(do_not_specialize=_SIZES)
def norm_rope_backward(
    GRAD_Q_OUT: tl.tensor, GRAD_K_OUT: tl.tensor, Q: tl.tensor, K: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor,
    COS: tl.tensor, SIN: tl.tensor, GRAD_Q: tl.tensor, GRAD_K: tl.tensor, Q_PARTIALS: tl.tensor, K_PARTIALS: tl.tensor,
    batch_tokens: tl.tensor, tokens: tl.tensor, q_programs: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, s0: tl.tensor, s1: tl.tensor, s2: tl.tensor,
    q0: tl.tensor, q1: tl.tensor, q2: tl.tensor, q3: tl.tensor,
    qo0: tl.tensor, qo1: tl.tensor, qo2: tl.tensor, qo3: tl.tensor, qw0: tl.tensor,
    k0: tl.tensor, k1: tl.tensor, k2: tl.tensor, k3: tl.tensor,
    ko0: tl.tensor, ko1: tl.tensor, ko2: tl.tensor, ko3: tl.tensor, kw0: tl.tensor,
    qg0: tl.tensor, qg1: tl.tensor, qg2: tl.tensor, qg3: tl.tensor,
    kg0: tl.tensor, kg1: tl.tensor, kg2: tl.tensor, kg3: tl.tensor,
    Q_COUNT: tl.constexpr, Q_HEADS: tl.constexpr, K_COUNT: tl.constexpr, K_HEADS: tl.constexpr, ROWS: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, ROUND_FIRST: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program strides over tiles, keeping its share of a weight's gradient in registers."""
    program = tl.program_id(0)
    if program < q_programs:
        _turn_back(
            program, q_programs, GRAD_Q_OUT, Q, Q_WEIGHT, GRAD_Q, Q_PARTIALS, COS, SIN, q0, q1, q2, q3,
            qo0, qo1, qo2, qo3, qw0, qg0, qg1, qg2, qg3, c0, c1, c2, s0, s1, s2, batch_tokens, tokens, offset, eps,
            Q_COUNT, Q_HEADS, ROWS, DIM, HALF, PAIRS, REST, ROUND_FIRST, STAGES,
        )  # fmt: skip
    else:
        _turn_back(
            program - q_programs, tl.num_programs(0) - q_programs, GRAD_K_OUT, K, K_WEIGHT, GRAD_K, K_PARTIALS,
            COS, SIN, k0, k1, k2, k3, ko0, ko1, ko2, ko3, kw0, kg0, kg1, kg2, kg3, c0, c1, c2, s0, s1, s2,
            batch_tokens, tokens, offset, eps, K_COUNT, K_HEADS, ROWS, DIM, HALF, PAIRS, REST, ROUND_FIRST, STAGES,
        )  # fmt: skip
