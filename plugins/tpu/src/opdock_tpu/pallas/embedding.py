"""The programs of embedding. A bad id gives a row of NaN, and a gradient that is NaN throughout."""

import jax.numpy as jnp
from jax import Array

from opdock_tpu.pallas.chunks import BAD, NONE, checked
from opdock_tpu.pallas.gathers import gather
from opdock_tpu.pallas.scatters import Terms, scatter
from opdock_tpu.plans import EmbeddingPlan


def forward(plan: EmbeddingPlan, indices: Array, weight: Array) -> tuple[Array]:
    rows = gather(plan.forward, weight, checked(indices.reshape(-1), plan.rows))
    return (rows.reshape(*indices.shape, weight.shape[1]),)


def backward(plan: EmbeddingPlan, grad_out: Array, indices: Array) -> tuple[Array]:
    ids, positions = checked(indices.reshape(-1), plan.rows), jnp.arange(indices.size, dtype=jnp.int32)
    sources = positions if plan.padding_idx is None else jnp.where(ids == plan.padding_idx, NONE, positions)
    divisors = jnp.full(plan.rows, jnp.where((ids == BAD).any(), jnp.nan, 1), jnp.float32)
    return (scatter(plan.backward, Terms(grad_out.reshape(indices.size, -1), sources, ids), divisors),)
