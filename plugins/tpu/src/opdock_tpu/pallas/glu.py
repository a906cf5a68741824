"""swiglu, and its gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from opdock_tpu.pallas.chunks import Ref
from opdock_tpu.plans import GluPlan
from opdock_tpu.steps import ceil_div


def forward(plan: GluPlan, gate: Array, up: Array) -> tuple[Array, ...]:
    def swiglu(a: Array, b: Array) -> tuple[Array]:
        return ((a * lax.logistic(a)).astype(gate.dtype).astype(jnp.float32) * b,)

    return _elementwise(plan, swiglu, 1, gate, up)


def backward(plan: GluPlan, grad_out: Array, gate: Array, up: Array) -> tuple[Array, ...]:
    def swiglu_backward(grad: Array, a: Array, b: Array) -> tuple[Array, Array]:
        sigmoid = lax.logistic(a)
        return grad * b * (sigmoid + a * sigmoid * lax.logistic(-a)), grad * (a * sigmoid)  # 1 - sigmoid would cancel

    return _elementwise(plan, swiglu_backward, 2, grad_out, gate, up)


def _elementwise(
    plan: GluPlan, formula: Callable[..., tuple[Array, ...]], count: int, *arrays: Array
) -> tuple[Array, ...]:
    """The `count` results of `formula`, which works in fp32, in the shape and dtype that the arrays share."""
    shape = arrays[0].shape
    rows = [array.reshape(-1, shape[-1] if shape else 1) for array in arrays]

    def kernel(*refs: Ref) -> None:
        results = formula(*(ref[...].astype(jnp.float32) for ref in refs[:-count]))
        for out, result in zip(refs[-count:], results, strict=True):
            out[...] = result.astype(out.dtype)

    spec = pl.BlockSpec(plan.block, lambda *point: point)
    results = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(rows[0].shape, rows[0].dtype)] * count,
        grid=tuple(map(ceil_div, rows[0].shape, plan.block)),
        in_specs=[spec] * len(rows),
        out_specs=[spec] * count,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        name=formula.__name__,
    )(*rows)
    return tuple(result.reshape(shape) for result in results)
