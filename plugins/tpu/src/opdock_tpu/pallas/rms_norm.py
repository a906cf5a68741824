"""rms_norm. A block holds whole rows. Backward takes the blocks in order, as it sums the weight's gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from opdock_tpu.pallas.chunks import Ref, add_to, iota
from opdock_tpu.plans import RmsNormPlan
from opdock_tpu.steps import ceil_div


def forward(plan: RmsNormPlan, x: Array, weight: Array | None) -> tuple[Array, Array]:
    rows = x.reshape(-1, x.shape[-1])
    count, width = rows.shape

    def kernel(x: Ref, weight: Ref, y: Ref, rstd: Ref) -> None:
        wide = x[...].astype(jnp.float32)
        rstd[...] = scale = lax.rsqrt(jnp.mean(wide * wide, 1, keepdims=True) + plan.eps)
        normed = wide * scale
        if weight is not None:
            normed = _as_weighted(plan, normed, y.dtype) * (weight[...].astype(jnp.float32) + plan.offset)
        y[...] = normed.astype(y.dtype)

    y, rstd = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(rows.shape, x.dtype), jax.ShapeDtypeStruct((count, 1), jnp.float32)],
        grid=(ceil_div(count, plan.rows),),
        in_specs=[_blocks(plan, width), _whole(weight)],
        out_specs=[_blocks(plan, width), _blocks(plan, 1)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="rms_norm",
    )(rows, None if weight is None else weight[None])
    return y.reshape(x.shape), rstd.reshape(x.shape[:-1])


def backward(
    plan: RmsNormPlan, grad_y: Array, x: Array, weight: Array | None, rstd: Array
) -> tuple[Array, Array | None]:
    count, width = rstd.size, x.shape[-1]
    sums = [jax.ShapeDtypeStruct((1, width), jnp.float32)] * 2 * ("weight" in plan.needs_grad)

    def kernel(grad_y: Ref, x: Ref, weight: Ref, rstd: Ref, grad_x: Ref, *sums: Ref) -> None:
        block, grad, scale = pl.program_id(0), grad_y[...].astype(jnp.float32), rstd[...]
        normed = x[...].astype(jnp.float32) * scale
        if sums:

            @pl.when(block == 0)
            def _() -> None:
                for ref in sums:
                    ref[...] = jnp.zeros(ref.shape, jnp.float32)

            live = block * plan.rows + iota(grad.shape, 0) < count  # rows past the end hold anything
            terms = jnp.where(live, grad * _as_weighted(plan, normed, x.dtype), 0)
            add_to(sums[0], sums[1], terms.sum(0, keepdims=True))
        if weight is not None:
            grad *= weight[...].astype(jnp.float32) + plan.offset
        grad_x[...] = (scale * (grad - normed * jnp.mean(grad * normed, 1, keepdims=True))).astype(grad_x.dtype)

    grad_x, *parts = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((count, width), x.dtype), *sums],
        grid=(ceil_div(count, plan.rows),),
        in_specs=[_blocks(plan, width), _blocks(plan, width), _whole(weight), _blocks(plan, 1)],
        out_specs=[_blocks(plan, width), *map(_whole, sums)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary" if sums else "parallel",)),
        name="rms_norm_backward",
    )(grad_y.reshape(-1, width), x.reshape(-1, width), None if weight is None else weight[None], rstd.reshape(-1, 1))
    grad_weight = (parts[0] + parts[1])[0].astype(weight.dtype) if parts and weight is not None else None
    return grad_x.reshape(x.shape), grad_weight


def _as_weighted(plan: RmsNormPlan, normed: Array, dtype: Any) -> Array:
    return normed.astype(dtype).astype(jnp.float32) if plan.rounds else normed


def _blocks(plan: RmsNormPlan, width: int) -> Any:
    return pl.BlockSpec((plan.rows, width), lambda block: (block, 0))


def _whole(vector: Any) -> Any:
    return None if vector is None else pl.BlockSpec((1, vector.shape[-1]), lambda block: (0, 0))
