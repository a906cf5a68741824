"""The rotary ops: one launch turns q and k, and its backward is the same launch with `sign` negated.

A program takes TOKENS tokens, loads their table rows once, and walks the heads of q and then of k. The grid's second
axis splits heads that are wider than a tile.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.common.rows import Strides

_MAX_FEATURE_TILES = 65535  # the limit of a grid's second axis
_MAX_PAIRS, _SMALL_TILE = 1024, 512  # pairs in a tile


@triton.jit
def _turn_heads(
    x_at: tl.tensor, out_at: tl.tensor, live: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, cos_second: tl.tensor, sin_second: tl.tensor,
    x_head: tl.tensor, x_feature: tl.tensor, out_head: tl.tensor, out_feature: tl.tensor,
    COUNT: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are [token, head, feature]. `x_at` and `out_at` point to each token's first element."""
    part = tl.program_id(1).to(tl.int64)
    dtype = out_at.dtype.element_ty
    for start in range(0, COUNT, HEADS):
        head = (start + tl.arange(0, HEADS)[None, :, None]).to(tl.int64)
        source, target, inside = x_at + head * x_head, out_at + head * out_head, live & (head < COUNT)
        if INTERLEAVED:
            feature = part * (2 * PAIRS) + tl.arange(0, 2 * PAIRS)[None, None, :]
            mask = inside & (feature < 2 * HALF)
            both = tl.load(source + feature * x_feature, mask).to(tl.float32)
            first, second = tl.split(tl.reshape(both, (TOKENS, HEADS, PAIRS, 2)))
            turned = tl.join(first * cos - second * sin, second * cos_second + first * sin_second)
            tl.store(target + feature * out_feature, tl.reshape(turned, (TOKENS, HEADS, 2 * PAIRS)).to(dtype), mask)
        else:
            pair = part * PAIRS + tl.arange(0, PAIRS)[None, None, :]
            mask = inside & (pair < HALF)
            first = tl.load(source + pair * x_feature, mask).to(tl.float32)
            second = tl.load(source + (pair + HALF) * x_feature, mask).to(tl.float32)
            tl.store(target + pair * out_feature, (first * cos - second * sin).to(dtype), mask)
            tl.store(target + (pair + HALF) * out_feature, (second * cos_second + first * sin_second).to(dtype), mask)
        if DIM > 2 * HALF:
            rest = 2 * HALF + part * REST + tl.arange(0, REST)[None, None, :]
            passing = inside & (rest < DIM)
            tl.store(target + rest * out_feature, tl.load(source + rest * x_feature, passing), passing)


@triton.jit
def _load_pairs(
    row_at: tl.tensor, stride: tl.tensor, live: tl.tensor, HALF: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A table's even and odd columns. One load takes both, so that it can be a wide one."""
    column = tl.program_id(1).to(tl.int64) * (2 * PAIRS) + tl.arange(0, 2 * PAIRS)[None, None, :]
    both = tl.load(row_at + column * stride, live & (column < 2 * HALF)).to(tl.float32)
    even, odd = tl.split(tl.reshape(both, (TOKENS, 1, PAIRS, 2)))
    return even, odd


@triton.jit(do_not_specialize=["batch_tokens", "tokens"])
def rope_turn(
    Q: tl.tensor, K: tl.tensor, COS: tl.tensor, SIN: tl.tensor, Q_OUT: tl.tensor, K_OUT: tl.tensor,
    batch_tokens: tl.tensor, tokens: tl.tensor, sign: tl.tensor,
    q0: tl.tensor, q1: tl.tensor, q2: tl.tensor, q3: tl.tensor,
    k0: tl.tensor, k1: tl.tensor, k2: tl.tensor, k3: tl.tensor,
    c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, s0: tl.tensor, s1: tl.tensor, s2: tl.tensor,
    qo0: tl.tensor, qo1: tl.tensor, qo2: tl.tensor, qo3: tl.tensor,
    ko0: tl.tensor, ko1: tl.tensor, ko2: tl.tensor, ko3: tl.tensor, c3: tl.tensor, s3: tl.tensor,
    Q_COUNT: tl.constexpr, K_COUNT: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    FULL: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """Without SIN, each sine lies `s3` after its cosine.

    The pairs from SECOND on, and those from THIRD on, have tables of their own, `c3` and `s3` apart. FULL tables
    have a column for each feature.
    """
    position = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    batch, token, live = position // tokens, position % tokens, position < batch_tokens
    pair = tl.program_id(1).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)[None, None, :]
    table = 2 - (pair < SECOND).to(tl.int64) - (pair < THIRD).to(tl.int64) if SECOND < HALF else 0
    cos_at = COS + batch * c0 + token * c1 + pair * c2 + table * c3
    if not (FULL and INTERLEAVED):
        cos = tl.load(cos_at, live & (pair < HALF)).to(tl.float32)
    sin_at = cos_at + s3 if SIN is None else SIN + batch * s0 + token * s1 + pair * s2 + table * s3
    if FULL and INTERLEAVED:
        cos, cos_second = _load_pairs(COS + batch * c0 + token * c1, c2, live, HALF, TOKENS, PAIRS)
        even, odd = _load_pairs(SIN + batch * s0 + token * s1, s2, live, HALF, TOKENS, PAIRS)
        sin, sin_second = tl.where(sign < 0, -odd, even), tl.where(sign < 0, -even, odd)  # the transpose swaps them
    elif FULL:
        cos_second = tl.load(cos_at + tl.full((), HALF, tl.int64) * c2, live & (pair < HALF)).to(tl.float32)
        # The transpose swaps the halves of the sine. Choosing at run time lets it share the compiled kernel.
        swap = tl.where(sign < 0, HALF, 0).to(tl.int64)
        sin = tl.load(sin_at + swap * s2, live & (pair < HALF)).to(tl.float32) * sign
        sin_second = tl.load(sin_at + (HALF - swap) * s2, live & (pair < HALF)).to(tl.float32) * sign
    else:
        sin = tl.load(sin_at, live & (pair < HALF)).to(tl.float32) * sign
        cos_second, sin_second = cos, sin
    _turn_heads(
        Q + batch * q0 + token * q2, Q_OUT + batch * qo0 + token * qo2, live, cos, sin, cos_second, sin_second,
        q1, q3, qo1, qo3, Q_COUNT, DIM, HALF, INTERLEAVED, TOKENS, HEADS, PAIRS, REST,
    )  # fmt: skip
    _turn_heads(
        K + batch * k0 + token * k2, K_OUT + batch * ko0 + token * ko2, live, cos, sin, cos_second, sin_second,
        k1, k3, ko1, ko3, K_COUNT, DIM, HALF, INTERLEAVED, TOKENS, HEADS, PAIRS, REST,
    )  # fmt: skip


class Tile(NamedTuple):
    tokens: int
    heads: int
    warps: int


def choose_tile(q_heads: int, k_heads: int, pairs: int, profile: Profile) -> Tile:
    """Measured with benchmarks/tune.py on an H100 and an H200: one token per program, unless tokens are small."""
    if q_heads * pairs >= _MAX_PAIRS:
        return Tile(1, _MAX_PAIRS // pairs, profile.warps(_MAX_PAIRS, 8))
    heads = min(power_of_two(k_heads), max(1, _SMALL_TILE // pairs))
    return Tile(max(1, _SMALL_TILE // (heads * pairs)), heads, profile.warps(_SMALL_TILE, 16))


@dataclass(frozen=True)
class RopePlan:
    launch: Launch
    outputs: tuple[TensorMeta, ...] = field(repr=False)
    backward: Launch | None = field(repr=False)


def plan(call: Call, profile: Profile) -> RopePlan | Refusal:
    if call["q"].shape[-1] > _MAX_FEATURE_TILES * _MAX_PAIRS:
        return Refusal(f"takes heads of at most {_MAX_FEATURE_TILES * _MAX_PAIRS} features")
    tables = ("freqs_cis",) if "freqs_cis" in call.args else ("cos", "sin")
    forward = _launch(call, profile, 1.0, *(call[name].strides for name in ("q", "k", *tables)))
    strides = (call.backward_strides[name] for name in ("grad_q_out", "grad_k_out", *tables))
    return RopePlan(forward, call.outputs, _launch(call, profile, -1.0, *strides) if call.needs_grad else None)


def table_strides(call: Call, strides: Strides) -> Strides:
    """Between the batch's entries, between tokens, between pairs, and between sections or a cosine and its sine."""
    last = 0
    if "freqs_cis" not in call.args:
        shape = call["cos"].shape
        if "mrope_section" in call.args:
            last, shape, strides = strides[0], shape[1:], strides[1:]
    elif call["freqs_cis"].dtype.is_complex:
        last, shape, strides = 1, call["freqs_cis"].shape, tuple(2 * stride for stride in strides)
    else:
        last, shape, strides = strides[-1], call["freqs_cis"].shape[:-1], strides[:-1]
    return strides[0] * (len(shape) > 2 and shape[0] > 1), *strides[-2:], last


def _launch(call: Call, profile: Profile, sign: float, q: Strides, k: Strides, *tables: Strides) -> Launch:
    is_llama4 = "freqs_cis" in call.args

    def heads_first(values: Strides) -> Strides:
        return (values[0], values[2], values[1], values[3]) if is_llama4 else values

    (batch, q_heads, tokens, dim), k_heads = heads_first(call["q"].shape), heads_first(call["k"].shape)[1]
    half = (dim if call.args.get("rotary_dim") is None else call["rotary_dim"]) // 2
    pairs, rest = (min(power_of_two(count), _MAX_PAIRS) for count in (half, dim - 2 * half))
    tile = choose_tile(q_heads, k_heads, max(pairs, rest), profile)
    cos, sin = table_strides(call, tables[0]), table_strides(call, tables[-1])
    inputs, outputs = (
        (*heads_first(q), *heads_first(k)),
        [s for meta in call.outputs for s in heads_first(meta.strides)],
    )
    time, height, _ = call.args.get("mrope_section", (half, 0, 0))
    constants = {"Q_COUNT": q_heads, "K_COUNT": k_heads, "DIM": dim, "HALF": half}
    constants |= {"INTERLEAVED": call.args.get("interleaved", is_llama4)}
    constants |= {"FULL": not is_llama4 and 0 < half < call["cos"].shape[-1], "SECOND": time, "THIRD": time + height}
    return profile.launch(
        rope_turn,
        (ceil_div(batch * tokens, tile.tokens), max(ceil_div(half, pairs), ceil_div(dim - 2 * half, rest)), 1),
        (batch * tokens, tokens, sign, *inputs, *cos[:3], *sin[:3], *outputs, cos[3], sin[3]),
        constants | {"TOKENS": tile.tokens, "HEADS": tile.heads, "PAIRS": pairs, "REST": rest},
        tile.warps,
    )


def _turn(
    plan: RopePlan, launch: Launch, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None
) -> tuple[Tensor, Tensor]:
    q_meta, k_meta = plan.outputs
    q_out, k_out = q.new_empty_strided(q_meta.shape, q_meta.strides), q.new_empty_strided(k_meta.shape, k_meta.strides)
    launch(q, k, cos, sin, q_out, k_out)
    return q_out, k_out


def rope(
    plan: RopePlan,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotary_dim: int | None,
    interleaved: bool,
    per_feature: bool,
) -> tuple[Tensor, Tensor]:
    return _turn(plan, plan.launch, q, k, cos, sin)


def rope_backward(plan: RopePlan, grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    assert plan.backward
    return _turn(plan, plan.backward, grad_q, grad_k, cos, sin)


def qwen2vl_mrope(
    plan: RopePlan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    return _turn(plan, plan.launch, q, k, cos, sin)


def _turn_by_complex(plan: RopePlan, launch: Launch, q: Tensor, k: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    if table.is_conj():  # its memory holds the table that turns the other way
        batch_tokens, tokens, sign, *strides = launch.scalars
        launch, table = replace(launch, scalars=(batch_tokens, tokens, -sign, *strides)), table.conj()
    return _turn(plan, launch, q, k, torch.view_as_real(table) if table.is_complex() else table, None)


def llama4_rope(plan: RopePlan, q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    return _turn_by_complex(plan, plan.launch, q, k, freqs_cis)


def llama4_rope_backward(plan: RopePlan, grad_q: Tensor, grad_k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    assert plan.backward
    return _turn_by_complex(plan, plan.backward, grad_q, grad_k, freqs_cis)
