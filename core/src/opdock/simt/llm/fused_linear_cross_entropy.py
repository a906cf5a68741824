"""fused_linear_cross_entropy: torch's matrix products around one kernel, which turns logits into their gradient."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import Call, ChunkedHead, KeptRows, Refusal
from opdock.simt.common.launch import Launch, Profile
from opdock.simt.llm.cross_entropy import Factors, plan_rows, too_large
from opdock.simt.llm.head import INPUTS, add_matmul, buffer_width, chunk_rows, for_rows, plan_scaling, scaled


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    whole: Launch
    last: Launch
    mixed_products: bool
    drops_ignored: bool
    ignore_index: int = field(repr=False)
    factors: Factors = field(repr=False)
    width: int = field(repr=False)  # of the logits' buffer
    each: bool = field(repr=False)
    boosted: bool = field(repr=False)
    scales: tuple[Launch | None, ...] = field(repr=False)  # for each input that needs a gradient
    again: tuple[Launch, Launch] | None = field(repr=False)  # `whole` and `last` for backward, with "none"


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    rows, classes, each = call["x"].shape[0], call["weight"].shape[0], call["reduction"] == "none"
    width = buffer_width(classes)
    chunk = chunk_rows(rows, width * call.dtype.itemsize)
    # A gradient scaler's factor comes only in backward, too late for gradients that forward holds in fp16.
    boosted = call.dtype == torch.float16 and not each and bool(call.needs_grad)

    def launches() -> tuple[Launch, Launch]:
        heights, twice = (chunk, (rows - 1) % chunk + 1), bool(call.needs_grad)
        whole, last = (plan_rows(call, profile, n, classes, width, (width, 1), twice=twice) for n in heights)
        return whole, last

    return too_large(rows, classes) or Plan(
        chunk,
        *launches(),
        profile.mixed_products,
        KeptRows.worth_a_sync(call),
        call["ignore_index"],
        Factors.plan(call, classes, profile, boosted=boosted),
        width,
        each,
        boosted,
        tuple(plan_scaling(call[name].numel, profile) if name in call.needs_grad else None for name in INPUTS),
        launches() if each and call.needs_grad else None,
    )


def _sweep(
    plan: Plan, x: Tensor, weight: Tensor, target: Tensor, bias: Any, class_weight: Any, upstream: Tensor | None
) -> tuple[Any, ...]:
    """Each row's loss and, unless they must wait for `upstream`, the fp32 gradients of x, weight and bias."""
    wanted = [scale is not None and plan.each == (upstream is not None) for scale in plan.scales]
    launches = plan.again if plan.again and upstream is not None else (plan.whole, plan.last)
    target, class_weight, factors = plan.factors(target, class_weight)
    kept = KeptRows(x, target, plan.ignore_index, plan.drops_ignored)
    x, target, upstream = kept.gather(x, target, upstream)
    head, losses = ChunkedHead(x, weight, bias, wanted), x.new_empty(x.shape[0], dtype=torch.float32)

    def step(rows: slice, logits: Tensor) -> Tensor:
        launch, grads = for_rows(launches, logits.shape[0]), None if upstream is None else upstream[rows]
        launch(logits, target[rows], class_weight, factors, grads, None, losses[rows], logits if any(wanted) else None)
        return logits

    chunk, add = min(plan.chunk, x.shape[0]), partial(add_matmul, plan.mixed_products)
    gradients = head.run(step, chunk, buffer=x.new_empty(chunk, plan.width), add_matmul=add)
    for gradient in gradients:
        if plan.boosted and gradient is not None:
            gradient.div_(factors[3])
    return *kept.scatter(losses, gradients[0]), *gradients[1:]


def fused_linear_cross_entropy(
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
) -> tuple[Tensor | None, ...]:
    losses, *units = _sweep(plan, x, weight, target, bias, class_weight, None)
    return losses if plan.each else losses.sum(), *units


def fused_linear_cross_entropy_backward(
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
    if plan.each:
        gradients = _sweep(plan, x, weight, target, bias, class_weight, grad_loss.contiguous())[1:]
        return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
    units = unit_x, unit_weight, unit_bias
    return tuple(map(partial(scaled, factor=grad_loss, dtype=x.dtype), plan.scales, units))
