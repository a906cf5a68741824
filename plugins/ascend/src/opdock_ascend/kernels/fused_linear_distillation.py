"""fused_linear_distillation: both heads' matrix products in fp32, then passes over their logits that copy nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.plugin import Call, Chip, ChunkedHead, KeptRows
from opdock_ascend.kernels.device.distillation import divergence, softmax_totals
from opdock_ascend.kernels.fused_linear_cross_entropy import INPUTS, chunk_rows, scaled
from opdock_ascend.kernels.launch import Launch, Tiling
from opdock_ascend.kernels.layouts import in_plain_format

TOTALS = Tiling(softmax_totals, (2048,), 96)
KL = Tiling(divergence, (1024,), 192, {"MIXED": False}, multibuffer=False)
JSD = Tiling(divergence, (1024,), 192, {"MIXED": True}, multibuffer=False)


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    totals: Launch
    divergence: Launch
    softenings: tuple[tuple[float, float], ...]  # each head's scale and cap, over the temperature
    beta: float
    ignore_index: int
    reduction: str
    wanted: tuple[bool, ...]
    drops_ignored: bool


def plan(call: Call, chip: Chip) -> Plan:
    chunk, classes, temperature = chunk_rows(call), call["weight"].shape[0], call["temperature"]
    tilings = TOTALS, KL if call["beta"] in (0, 1) else JSD
    totals, terms = (tiling.launch(chip, chunk, tiling.block_for(chip, classes)) for tiling in tilings)
    softenings = tuple(
        (call[f"{head}logit_scale"] / temperature, (call[f"{head}softcap"] or 0) / temperature)
        for head in ("", "teacher_")
    )
    wanted = tuple(name in call.needs_grad for name in INPUTS)
    options = float(call["beta"]), call["ignore_index"], call["reduction"]
    return Plan(chunk, totals, terms, softenings, *options, wanted, KeptRows.worth_a_sync(call))


def _head(x: Tensor, weight: Tensor, bias: Tensor | None) -> Callable[[slice], Tensor]:
    weight, bias = weight.float(), None if bias is None else bias.float()
    return lambda rows: in_plain_format(F.linear(x[rows].float(), weight, bias)).contiguous()


def _sweep(plan: Plan, tensors: tuple[Any, ...], upstream: Tensor | None) -> tuple[Any, ...]:
    """The loss and, unless they must wait for `upstream`, the fp32 gradients of x, weight and bias."""
    x, weight, teacher_x, teacher_weight, labels, bias, teacher_bias = tensors
    kept = KeptRows(x, labels, plan.ignore_index, plan.drops_ignored)
    x, teacher_x, labels, upstream = kept.gather(x, teacher_x, labels, upstream)
    count, beta, teacher = x.shape[0], plan.beta, _head(teacher_x, teacher_weight, teacher_bias)
    wanted = [want and (plan.reduction != "none" or upstream is not None) for want in plan.wanted]
    ignored = x.new_zeros(count, dtype=torch.bool) if labels is None else labels.long() == plan.ignore_index
    divisor = (~ignored).sum().clamp(min=1) if plan.reduction == "mean" else 1
    losses, pulls = x.new_empty(2, count, dtype=torch.float32).unbind()
    factors = torch.ones_like(losses) / divisor if upstream is None else upstream.contiguous()
    kind = min(beta, 1 - beta), int(beta == 1 or 0 < beta < 0.5)

    def step(rows: slice, logits: Tensor) -> Tensor:
        heads: list[Any] = []
        for own, softening in zip((logits, teacher(rows)), plan.softenings, strict=True):
            heads += own, *softening, own.new_empty(own.shape[0]), own.new_empty(own.shape[0])
            plan.totals(*heads[-5:], *own.shape)
        arguments = *heads, losses[rows], pulls[rows], factors[rows], *logits.shape, *kind
        plan.divergence(*arguments, 0)
        if any(wanted):
            plan.divergence(*arguments, 1)
            logits.masked_fill_(ignored[rows, None], 0)
        return logits

    dtype = x.dtype if x.dtype == torch.bfloat16 else torch.float32  # a mean's gradients are too small for fp16
    gradients = ChunkedHead(x, weight, bias, wanted).run(step, plan.chunk, dtype=dtype, project=_head(x, weight, bias))
    each, of_x = kept.scatter(losses.masked_fill(ignored, 0), gradients[0])
    return each if plan.reduction == "none" else each.sum() / divisor, of_x, *gradients[1:]


def forward(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None,
    bias: Tensor | None,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    teacher_logit_scale: float,
    teacher_softcap: float | None,
    ignore_index: int,
    reduction: str,
) -> tuple[Tensor | None, ...]:
    return _sweep(plan, (x, weight, teacher_x, teacher_weight, labels, bias, teacher_bias), None)


def backward(
    plan: Plan,
    grad_loss: Tensor,
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None,
    bias: Tensor | None,
    teacher_bias: Tensor | None,
    unit_x: Tensor | None,
    unit_weight: Tensor | None,
    unit_bias: Tensor | None,
) -> tuple[Tensor | None, ...]:
    if plan.reduction != "none":
        return scaled((unit_x, unit_weight, unit_bias), grad_loss, x)
    _, *gradients = _sweep(plan, (x, weight, teacher_x, teacher_weight, labels, bias, teacher_bias), grad_loss)
    return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
