"""The programs of moe.gather and moe.scatter. A position whose expert is on another rank brings and takes nothing."""

import jax.numpy as jnp
from jax import Array

from opdock_tpu.pallas import gathers, scatters
from opdock_tpu.pallas.chunks import NONE, checked, put, take
from opdock_tpu.plans import GatherScatterPlan


def gather(plan: GatherScatterPlan, x: Array, indices: Array, bin_ids: Array, weights: Array | None) -> tuple[Array]:
    assignments = _if_local(plan, bin_ids, checked(indices, indices.shape[0]))
    scales = None if weights is None else take(weights, assignments)
    return (gathers.gather(plan.gather, x, _tokens(plan, assignments), scales),)


def scatter(plan: GatherScatterPlan, x: Array, indices: Array, bin_ids: Array, weights: Array | None) -> tuple[Array]:
    """A token is NaN if no position names one of its assignments, as where an index is out of range."""
    (count,), assignments = indices.shape, checked(indices, indices.shape[0])
    sources = _if_local(plan, bin_ids, jnp.arange(count, dtype=jnp.int32))
    scales = None if weights is None else take(weights, _if_local(plan, bin_ids, assignments))[None]
    divisors = put(jnp.ones(count, jnp.float32), assignments, jnp.nan).reshape(-1, plan.top_k).prod(1)
    return (scatters.scatter(plan.scatter, scatters.Terms(x, sources, _tokens(plan, assignments), scales), divisors),)


def scatter_backward(
    plan: GatherScatterPlan, grad_out: Array, x: Array | None, indices: Array, bin_ids: Array, weights: Array | None
) -> tuple[Array | None, Array | None]:
    grad_x = gather(plan, grad_out, indices, bin_ids, weights)[0] if plan.gather else None
    if plan.dots is None:
        return grad_x, None
    assert x is not None and weights is not None
    (count,), assignments = indices.shape, checked(indices, indices.shape[0])
    sources = _if_local(plan, bin_ids, jnp.arange(count, dtype=jnp.int32))
    tokens = _if_local(plan, bin_ids, _tokens(plan, assignments))
    found = gathers.dots(plan.dots, x, sources, grad_out, tokens, 1)[0]
    return grad_x, put(found, assignments, jnp.nan).astype(weights.dtype)


def _if_local(plan: GatherScatterPlan, bin_ids: Array, ids: Array) -> Array:
    return jnp.where((bin_ids >= 0) & (bin_ids < plan.experts), ids, NONE)


def _tokens(plan: GatherScatterPlan, assignments: Array) -> Array:
    return jnp.where(assignments >= 0, assignments // plan.top_k, assignments)
