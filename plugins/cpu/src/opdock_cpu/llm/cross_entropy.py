"""cross_entropy, and the pass over rows of logits that the fused loss shares."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, Kernel
from opdock_cpu import library
from opdock_cpu.library import allocate, dense, empty, run


class Plan(NamedTuple):
    call: Call
    objective: tuple[Any, ...]  # an `Objective`


def plan(call: Call, chip: Chip) -> Plan:
    classes = call["logits"].shape[1] if "logits" in call.args else call["weight"].shape[0]
    terms = call["label_smoothing"], call["softcap"] or 0.0, call["z_loss"], call.args.get("logit_scale", 1.0)
    return Plan(call, (classes, call["ignore_index"], call["reduction"] == "mean", *terms))


class Targets:
    """A call's targets, checked, with the factors of each row's terms."""

    def __init__(self, plan: Plan, target: Tensor, class_weight: Tensor | None) -> None:
        self._objective, self._target = plan.objective, target.contiguous()
        self._weights = None if class_weight is None else class_weight.float().contiguous()
        self._factors = empty((target.shape[0], 4), torch.float32)
        run("loss_factors", self._target, self._weights, self._factors, target.shape[0], *self._objective)

    def score(
        self,
        logits: Tensor,
        rows: slice = slice(None),
        *,
        losses: Tensor | None = None,
        stats: Tensor | None = None,
        upstream: Tensor | None = None,
        grad: Tensor | None = None,
    ) -> None:
        """Write `losses` and `stats`, or without `losses` read `stats`. Then write `grad`, which may be `logits`."""
        count, classes = logits.shape
        targets = self._target[rows], self._weights, self._factors[rows]
        outer = upstream, upstream.stride(0) if upstream is not None and upstream.ndim else 0
        results = losses, stats, *outer, grad, 0 if grad is None else grad.stride(0)
        run("cross_entropy", *library.rows(logits, classes), *targets, *results, count, *self._objective)


def reduced(plan: Plan, losses: Tensor) -> Tensor:
    return losses if plan.call["reduction"] == "none" else losses.sum(dtype=torch.float64).float()


def forward(
    plan: Plan,
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    class_weight: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    losses, stats = empty(target.shape, torch.float32), allocate(plan.call.residuals[0])
    Targets(plan, target, class_weight).score(logits, losses=losses, stats=stats)
    return reduced(plan, losses), stats


def backward(
    plan: Plan, grad_loss: Tensor, logits: Tensor, target: Tensor, class_weight: Tensor | None, stats: Tensor
) -> tuple[Tensor]:
    grad = allocate(plan.call.gradients[0])
    Targets(plan, target, class_weight).score(logits, stats=dense(stats), upstream=grad_loss, grad=grad)
    return (grad,)


KERNELS = {"llm.cross_entropy": Kernel(plan, forward, backward, checks_indices=True)}
