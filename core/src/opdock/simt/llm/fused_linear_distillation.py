"""fused_linear_distillation: both heads' matrix products into fp32, one kernel, then the gradients' products."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import Call, ChunkedHead, KeptRows, Refusal
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.llm import distillation_kernels as kernels
from opdock.simt.llm.cross_entropy import too_large
from opdock.simt.llm.head import (
    INPUTS,
    add_matmul,
    buffer_width,
    chunk_rows,
    for_rows,
    multiplies_into_fp32,
    plan_scaling,
    scaled,
)

_LEAST_TILE, _USUAL_TILE, _PER_THREAD = 1024, 4096, 8
# A gradient scaler's factor comes only in backward, too late for gradients that forward holds in fp16. So those of the
# logits are lifted. They are below 2, but for reverse KL's, which reach a quarter of the widest gap between log-ratios.
_BOOST, _REVERSE_BOOST = 2.0**14, 2.0**6


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    whole: Launch
    last: Launch
    mixed_products: bool
    drops_ignored: bool
    width: int = field(repr=False)  # of the buffers: an odd vocabulary would misalign their rows
    reduction: str = field(repr=False)
    ignore_index: int = field(repr=False)
    boost: float | None = field(repr=False)
    scales: tuple[Launch | None, ...] = field(repr=False)  # for each input that needs a gradient
    again: tuple[Launch, Launch] | None = field(repr=False)  # `whole` and `last` for backward, with "none"


def _launch(call: Call, profile: Profile, rows: int, width: int) -> Launch:
    beta, temperature = call["beta"], call["temperature"]
    jsd = kernels.STUDENT_HEAVY if beta < 0.5 else kernels.TEACHER_HEAVY
    kind = kernels.FORWARD_KL if beta == 0 else kernels.REVERSE_KL if beta == 1 else jsd
    block = min(power_of_two(width), _USUAL_TILE)
    height = max(_LEAST_TILE // block, 1)
    heads = call["logit_scale"], call["softcap"] or 1.0, call["teacher_logit_scale"], call["teacher_softcap"] or 1.0
    scalars = rows, call["weight"].shape[0], width, min(beta, 1 - beta), *(each / temperature for each in heads)
    capped = {"CAPPED": call["softcap"] is not None, "TEACHER_CAPPED": call["teacher_softcap"] is not None}
    constants, grid = {"KIND": kind.value, **capped, "ROWS": height, "BLOCK": block}, (ceil_div(rows, height), 1, 1)
    return profile.launch(kernels.divergence_rows, grid, scalars, constants, profile.warps(height * block, _PER_THREAD))


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    rows, classes, each = call["x"].shape[0], call["weight"].shape[0], call["reduction"] == "none"
    width = buffer_width(classes)
    chunk = chunk_rows(rows, width * torch.float32.itemsize)
    boost = (_REVERSE_BOOST if call["beta"] == 1 else _BOOST) * call["temperature"] / call["logit_scale"]

    def launches() -> tuple[Launch, Launch]:
        return _launch(call, profile, chunk, width), _launch(call, profile, (rows - 1) % chunk + 1, width)

    return too_large(rows, classes) or Plan(
        chunk,
        *launches(),
        profile.mixed_products,
        KeptRows.worth_a_sync(call),
        width,
        call["reduction"],
        call["ignore_index"],
        boost if call.dtype == torch.float16 and not each else None,
        tuple(plan_scaling(call[name].numel, profile) if name in call.needs_grad else None for name in INPUTS),
        launches() if each and call.needs_grad else None,
    )


def _head(plan: Plan, x: Tensor, weight: Tensor) -> Callable[[slice], Tensor]:
    """From a slice of rows to their logits without the bias, at the top left of one fp32 buffer."""
    buffer = x.new_empty(min(plan.chunk, x.shape[0]), plan.width, dtype=torch.float32)
    mixed = multiplies_into_fp32(plan.mixed_products, x.dtype)
    matrix = (weight if mixed else weight.float()).T

    def project(rows: slice) -> Tensor:
        out = buffer[: x.shape[0] - rows.start, : weight.shape[0]]
        if mixed:
            torch.addmm(out, x[rows], matrix, out_dtype=torch.float32, beta=0, out=out)
        else:
            torch.mm(x[rows].float(), matrix, out=out)
        return out

    return project


def _chunks(plan: Plan, tensors: tuple[Any, ...], upstream: Tensor | None) -> tuple[Any, ...]:
    """The loss's divisor, each row's loss and the gradients. The logits' buffers end with this function."""
    x, weight, teacher_x, teacher_weight, labels, bias, teacher_bias = tensors
    count, each = x.shape[0], plan.reduction == "none"
    wanted = [scale is not None and each == (upstream is not None) for scale in plan.scales]
    launches = plan.again if plan.again and upstream is not None else (plan.whole, plan.last)
    kept = x.new_ones(count, dtype=torch.int32) if labels is None else (labels.long() != plan.ignore_index).int()
    divisor = kept.sum().clamp(min=1) if plan.reduction == "mean" else 1
    losses, teacher = x.new_empty(count, dtype=torch.float32), _head(plan, teacher_x, teacher_weight)
    biases = [None if found is None else found.contiguous() for found in (bias, teacher_bias)]
    grad, factors = x.new_empty(min(plan.chunk, count), plan.width) if any(wanted) else None, upstream
    if grad is not None and upstream is None:
        factors = torch.full_like(losses, plan.boost) if plan.boost else torch.ones_like(losses).div_(divisor)

    def step(rows: slice, logits: Tensor) -> Tensor | None:
        launch, own = for_rows(launches, logits.shape[0]), None if factors is None else factors[rows]
        launch(logits, teacher(rows), *biases, kept[rows], own, losses[rows], grad)
        return None if grad is None else grad[: logits.shape[0], : logits.shape[1]]

    head, add = ChunkedHead(x, weight, bias, wanted), partial(add_matmul, plan.mixed_products)
    gradients = head.run(step, plan.chunk, project=_head(plan, x, weight), add_matmul=add)
    for gradient in gradients:
        if plan.boost and gradient is not None:
            gradient.div_(losses.new_full((), plan.boost) * divisor)
    return divisor, losses, *gradients


def _sweep(plan: Plan, tensors: tuple[Any, ...], upstream: Tensor | None) -> tuple[Any, ...]:
    """The loss and, unless they must wait for `upstream`, the fp32 gradients of x, weight and bias."""
    x, weight, teacher_x, teacher_weight, labels, *biases = tensors
    kept = KeptRows(x, labels, plan.ignore_index, plan.drops_ignored)
    x, teacher_x, labels, upstream = kept.gather(x, teacher_x, labels, upstream)
    divisor, losses, of_x, *others = _chunks(plan, (x, weight, teacher_x, teacher_weight, labels, *biases), upstream)
    losses, of_x = kept.scatter(losses, of_x)
    return losses if plan.reduction == "none" else losses.sum() / divisor, of_x, *others


def fused_linear_distillation(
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


def fused_linear_distillation_backward(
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
    if plan.reduction == "none":
        tensors = x, weight, teacher_x, teacher_weight, labels, bias, teacher_bias
        gradients = _sweep(plan, tensors, grad_loss.contiguous())[1:]
        return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
    units = unit_x, unit_weight, unit_bias
    return tuple(map(partial(scaled, factor=grad_loss, dtype=x.dtype), plan.scales, units))
