"""fused_linear_cross_entropy: torch's matrix products on the cube cores, around the cross-entropy's two kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, ChunkedHead, KeptRows
from opdock_ascend.kernels import cross_entropy
from opdock_ascend.kernels.launch import ceil_div
from opdock_ascend.kernels.layouts import in_plain_format

INPUTS = ("x", "weight", "bias")
_CHUNK = 2**27  # logits at a time. Each chunk reads and writes the weight's whole gradient, so they must be few
_MOST_ROWS = 4096  # a product that sums more of them loses precision
_Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    loss: cross_entropy.Plan
    wanted: tuple[bool, ...]
    drops_ignored: bool


def chunk_rows(call: Call) -> int:
    rows, classes = call["x"].shape[0], call["weight"].shape[0]
    chunks = max(ceil_div(rows, max(1, min(_CHUNK // classes, _MOST_ROWS))), 2)  # never all the logits at once
    return ceil_div(rows, chunks)


def plan(call: Call, chip: Chip) -> Plan:
    chunk, classes = chunk_rows(call), call["weight"].shape[0]
    wanted = tuple(name in call.needs_grad for name in INPUTS)
    return Plan(chunk, cross_entropy.plan_rows(call, chip, chunk, classes), wanted, KeptRows.worth_a_sync(call))


def _sweep(
    plan: Plan, x: Tensor, weight: Tensor, target: Tensor, bias: Any, class_weight: Any, upstream: Tensor | None
) -> tuple[Tensor, _Gradients]:
    """Each row's loss and, unless they must wait for `upstream`, the fp32 gradients of x, weight and bias."""
    kept = KeptRows(x, target, plan.loss.ignore_index, plan.drops_ignored)
    x, target, upstream = kept.gather(x, target, upstream)
    targets = cross_entropy.Targets.of(plan.loss, target, class_weight)
    waits = plan.loss.reduction == "none" and upstream is None
    wanted, losses = [want and not waits for want in plan.wanted], []
    # A mean's gradients are too small for fp16, and a gradient scaler's factor comes only in backward.
    dtype = torch.float32 if x.dtype == torch.float16 and any(wanted) else x.dtype

    def step(rows: slice, logits: Tensor) -> Tensor | None:
        logits = in_plain_format(logits).to(dtype).contiguous()
        loss, stats = targets.losses(logits, rows)
        losses.append(loss)
        if not any(wanted):
            return None
        return targets.gradient(logits, rows, stats, None if upstream is None else upstream[rows], logits)

    of_x, *others = ChunkedHead(x, weight, bias, wanted).run(step, plan.chunk, dtype=dtype)
    each, of_x = kept.scatter(torch.cat(losses), of_x)
    return each, (of_x, *others)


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
) -> _Gradients:
    losses, units = _sweep(plan, x, weight, target, bias, class_weight, None)
    return losses if reduction == "none" else losses.sum(), *units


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
) -> _Gradients:
    if plan.loss.reduction == "none":
        _, gradients = _sweep(plan, x, weight, target, bias, class_weight, grad_loss)
        return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
    return scaled((unit_x, unit_weight, unit_bias), grad_loss, x)


def scaled(units: _Gradients, factor: Tensor, like: Tensor) -> _Gradients:
    return tuple(None if unit is None else torch.mul(unit, factor, out=like.new_empty(unit.shape)) for unit in units)
