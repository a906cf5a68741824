"""The programs of segment_reduce and spmm. Bad lengths or offsets make a whole result NaN, and a bad source its row."""

import math

import jax.numpy as jnp
from jax import Array

from opdock_tpu.pallas.chunks import BAD, checked, iota, put, take
from opdock_tpu.pallas.gathers import dots, gather
from opdock_tpu.pallas.scatters import Terms, scatter
from opdock_tpu.plans import SegmentPlan, SpmmPlan
from opdock_tpu.steps import Dots


def segment_reduce(plan: SegmentPlan, lengths: Array, values: Array) -> tuple[Array, Array | None, Array | None]:
    (owners, good), rows, shape = _owners(lengths, plan.count), _flat(values), (lengths.shape[0], *values.shape[1:])
    positions = jnp.arange(plan.count, dtype=jnp.int32)
    out = scatter(plan.forward, Terms(rows, positions, owners), _divisors(lengths, good, plan.mean))
    if plan.winners is None:
        return out.reshape(shape), None, None
    extremes = out.astype(jnp.float32)
    won = _ties(rows, gather(plan.backward, extremes, owners))
    marks = won.astype(jnp.float32) if plan.splits else jnp.where(won, iota(won.shape, 0), jnp.inf).astype(jnp.float32)
    winners = scatter(plan.winners, Terms(marks, positions, owners), _divisors(lengths, good, False)).astype(jnp.int32)
    winners = winners if plan.splits else jnp.where(lengths[:, None] > 0, winners, -1)
    return out.reshape(shape), winners.reshape(shape), extremes.reshape(shape)


def segment_reduce_backward(
    plan: SegmentPlan, grad_out: Array, lengths: Array, values: Array, winners: Array | None, extremes: Array | None
) -> tuple[Array]:
    (owners, good), shape = _owners(lengths, plan.count), (plan.count, *grad_out.shape[1:])
    owners = jnp.where(good, owners, BAD)
    if winners is None:
        shares = 1 / take(lengths, owners) if plan.mean else None
        return (gather(plan.backward, _flat(grad_out), owners, shares).reshape(shape),)

    def spread(table: Array) -> Array:
        return gather(plan.backward, _flat(table).astype(jnp.float32), owners)

    if extremes is None:
        grad = spread(grad_out)
        won = spread(winners) == iota(grad.shape, 0)
    else:
        grad, won = spread(grad_out.astype(jnp.float32) / jnp.maximum(winners, 1)), _ties(values, spread(extremes))
    return (jnp.where(won | ~good, grad, 0).astype(grad_out.dtype).reshape(shape),)


def spmm(plan: SpmmPlan, x: Array | None, w: Array | None, by_dst: Array, offsets: Array) -> tuple[Array]:
    owners, sources, edges = by_dst[0], by_dst[1], checked(by_dst[2], by_dst.shape[1])
    table = w if x is None else x
    assert table is not None
    if x is None:
        terms = Terms(_flat(table), edges, owners)
    else:
        terms = Terms(_flat(x), checked(sources, x.shape[0]), owners, None if w is None else take(_flat(w).T, edges))
    out = scatter(plan.forward, terms, _divisors(jnp.diff(offsets), _span(offsets, by_dst), plan.mean))
    return (out.reshape(-1, *table.shape[1:]),)


def spmm_grad_x(
    plan: SpmmPlan, grad_out: Array, w: Array | None, by_src: Array, src_offsets: Array, dst_offsets: Array
) -> tuple[Array]:
    targets = checked(by_src[1], grad_out.shape[0])
    scales = None if w is None else take(_flat(w).T, checked(by_src[2], by_src.shape[1]))
    if plan.mean:
        scales = (1 if scales is None else scales) / take(jnp.diff(dst_offsets), targets)[None]
    divisors = _divisors(jnp.diff(src_offsets), _span(src_offsets, by_src), False)
    grad = scatter(plan.grad_x, Terms(_flat(grad_out), targets, by_src[0], scales), divisors)
    return (grad.reshape(-1, *grad_out.shape[1:]),)


def spmm_grad_w(
    plan: SpmmPlan, grad_out: Array, x: Array, like_w: Array, by_dst: Array, offsets: Array
) -> tuple[Array]:
    """`like_w` has the dtype and the features of `w`. Without it and `x`, the messages were `w` itself."""
    count, degrees = by_dst.shape[1], jnp.diff(offsets)
    targets = jnp.where(_span(offsets, by_dst), checked(by_dst[0], grad_out.shape[0]), BAD)
    edges = checked(by_dst[2], count)
    if not isinstance(plan.grad_w, Dots):
        targets = put(targets, edges, BAD)
        grad = gather(plan.grad_w, _flat(grad_out), targets, 1 / take(degrees, targets) if plan.mean else None)
        return (grad.reshape(count, *grad_out.shape[1:]),)
    found = dots(plan.grad_w, _flat(x), checked(by_dst[1], x.shape[0]), _flat(grad_out), targets, like_w.size)
    found = found / take(degrees, targets) if plan.mean else found
    return (put(found, edges, jnp.nan).T.astype(like_w.dtype).reshape(count, *like_w.shape[1:]),)


def _flat(values: Array) -> Array:
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def _owners(lengths: Array, count: int) -> tuple[Array, Array]:
    """Each row's segment, in range whatever the lengths are, and whether they are good."""
    ends = jnp.cumsum(lengths)  # a sum that wraps round is first above `count` or negative
    good = ((lengths >= 0) & (ends >= 0) & (ends <= count)).all() & (ends[-1] == count)
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends[:-1]].add(1, mode="drop")), good


def _span(offsets: Array, table: Array) -> Array:
    return (offsets[0] == 0) & (offsets[-1] == table.shape[1])


def _divisors(degrees: Array, good: Array, mean: bool) -> Array:
    return jnp.where(good, (degrees if mean else degrees > 0).astype(jnp.float32), jnp.nan)


def _ties(values: Array, extremes: Array) -> Array:
    """A NaN makes its segment NaN, so it always wins."""
    return (_flat(values) == extremes) | jnp.isnan(_flat(values))
