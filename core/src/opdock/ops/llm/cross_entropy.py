"""cross_entropy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import check_floating, working_dtype
from opdock.ops.indices import check_shape
from opdock.ops.llm import loss_terms
from opdock.ops.llm.loss_terms import Objective, Reduction
from opdock.plugin import Call, TensorMeta
from opdock.runtime.define import define_op

_ALL = slice(None)


def _check(call: Call) -> None:
    check_floating(call, "logits")
    check_shape(call, "logits", "rows", "classes")
    loss_terms.check_options(call, "logits", *call["logits"].shape)


def _forward(call: Call, logits: Tensor, target: Tensor, *options: Any) -> tuple[Tensor, Tensor | None]:
    objective = Objective.of(target, options[-1], logits.shape[1], logits.dtype, call.args)
    z = objective.capped(logits, _ALL)
    stats = loss_terms.row_stats(z)
    loss = loss_terms.reduced(objective.losses(z, stats, _ALL), call["reduction"])
    return loss, torch.where(objective.kept, stats, 0) if call.needs_grad else None


def _backward(
    call: Call, grad_loss: Tensor, logits: Tensor, target: Tensor, class_weight: Tensor | None, stats: Tensor
) -> tuple[Tensor]:
    objective = Objective.of(target, class_weight, logits.shape[1], logits.dtype, call.args)
    return (objective.gradient(objective.capped(logits, _ALL), stats, _ALL, grad_loss).to(logits.dtype),)


def _workload(make: Callable[..., Tensor], rows: int, width: int = 32000) -> dict[str, Any]:
    return {"logits": make(rows, width), "target": make(rows, dtype=torch.int64, high=width), "reduction": "sum"}


@define_op(
    "llm.cross_entropy",
    check=_check,
    index_rules=lambda args: [loss_terms.target_rule(args, args["logits"].shape[1])],
    outputs={"loss": loss_terms.loss_meta},
    residuals={"stats": lambda call: TensorMeta.contiguous((call["logits"].shape[0], 2), working_dtype(call.dtype))},
    forward=_forward,
    backward=_backward,
    differentiable=["logits"],
    samples=lambda make: loss_terms.samples(make, lambda rows, classes: {"logits": 2 * make(rows, classes)}),
    workload=_workload,
)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of [rows, classes] logits with a class for each row, in fp32 (fp64 for fp64).

    With `softcap`, the logits are first `softcap * tanh(logits / softcap)`. `z_loss` adds that multiple of each row's
    squared logsumexp. "mean" divides the cross-entropy by the targets' class weights and the z-loss by the rows,
    leaving out ignored ones; if all are ignored, it is 0.
    """
    return loss_terms.plain_loss(
        logits, target, class_weight, ignore_index, reduction, label_smoothing, softcap, z_loss
    )
