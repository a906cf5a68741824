"""fused_linear_cross_entropy: torch's matmuls, and between them one pass that turns logits into their gradient.

Ignored rows are dropped first, which on a CPU takes no sync.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import ChunkedHead, KeptRows, Kernel
from opdock_cpu.library import empty, on_huge_pages
from opdock_cpu.llm.cross_entropy import Plan, Targets, plan, reduced

_INPUTS = ("x", "weight", "bias")
_CHUNK = 2**26  # logits at a time. Each chunk goes over the weight's whole gradient
_CACHE_LINE = 64  # bytes
_MOST_ROWS = 4096  # a product that sums more of them loses precision


def _add_matmul(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    if first:
        on_huge_pages(total)
    if a.dtype != total.dtype:
        (total.copy_ if first else total.add_)(a @ b)
    else:
        total.addmm_(a, b, beta=0 if first else 1)


def _sweep(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    wanted: Sequence[bool],
    upstream: Tensor | None = None,
) -> tuple[Any, ...]:
    """Each row's loss, then the wanted gradients of x, weight and bias in fp32."""
    count, classes = x.shape[0], weight.shape[0]
    kept = KeptRows(x, target, plan.call["ignore_index"])
    x, target, upstream = kept.gather(x, target, upstream)
    targets, losses = Targets(plan, target, class_weight), empty(target.shape, torch.float32)

    def step(rows: slice, logits: Tensor) -> Tensor:
        outer = None if upstream is None else upstream[rows]
        targets.score(logits, rows, losses=losses[rows], upstream=outer, grad=logits if any(wanted) else None)
        return logits

    chunk = max(1, min(_CHUNK // classes, _MOST_ROWS, (count + 1) // 2, x.shape[0]))
    # Rows that lie a multiple of 4 KB apart compete for the same few places in the cache, which slows the matmuls.
    line = _CACHE_LINE // x.dtype.itemsize
    buffer = empty((chunk, (-(-classes // line) | 1) * line), x.dtype)
    of_x, *others = ChunkedHead(x, weight, bias, wanted).run(step, chunk, buffer=buffer, add_matmul=_add_matmul)
    return *kept.scatter(losses, of_x), *others


def forward(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    class_weight: Tensor | None,
    logit_scale: float,
) -> tuple[Any, ...]:
    wanted = [unit is not None for unit in plan.call.residuals]
    losses, *units = _sweep(plan, x, weight, target, bias, class_weight, wanted)
    return reduced(plan, losses), *units


def backward(
    plan: Plan,
    grad_loss: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    unit_x: Tensor | None,
    unit_weight: Tensor | None,
    unit_bias: Tensor | None,
) -> tuple[Tensor | None, ...]:
    if plan.call["reduction"] == "none":
        wanted = [name in plan.call.needs_grad for name in _INPUTS]
        gradients = _sweep(plan, x, weight, target, bias, class_weight, wanted, grad_loss)[1:]
        return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
    units = unit_x, unit_weight, unit_bias
    return tuple(None if unit is None else torch.mul(unit, grad_loss, out=empty(unit.shape, x.dtype)) for unit in units)


KERNELS = {"llm.fused_linear_cross_entropy": Kernel(plan, forward, backward, checks_indices=True)}
