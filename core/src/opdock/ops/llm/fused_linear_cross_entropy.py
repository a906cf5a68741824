"""fused_linear_cross_entropy: a model's head and its loss, a chunk of rows at a time.

For "sum" and "mean", forward finds the gradients while it has each chunk's logits. They are the residuals, in fp32 and
for an incoming gradient of 1, and backward only scales them. For "none", backward forms the logits again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import widen, working_dtype
from opdock.ops.llm import head, loss_terms, sharded_head
from opdock.ops.llm.loss_terms import Objective, Reduction
from opdock.plugin import Call, KeptRows, TensorMeta
from opdock.runtime.define import define_op


def _check(call: Call) -> None:
    head.check(call)
    loss_terms.check_options(call, "weight", call["x"].shape[0], call["weight"].shape[0])
    head.check_positive(call, "logit_scale")


def _unit_gradient(name: str) -> Callable[[Call], TensorMeta | None]:
    def meta(call: Call) -> TensorMeta | None:
        needed = name in call.needs_grad and call["reduction"] != "none"
        return TensorMeta.contiguous(call[name].shape, working_dtype(call.dtype)) if needed else None

    return meta


def _sweep(
    call: Call,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    wanted: frozenset[str],
    upstream: Tensor | None = None,
) -> tuple[Any, ...]:
    """Each row's loss, then the wanted gradients of x, weight and bias in the working dtype."""
    classes, losses, kept = weight.shape[0], [], KeptRows(x, target, call["ignore_index"], x.is_cpu)
    x, target, upstream = kept.gather(x, target, upstream)
    objective = Objective.of(target, class_weight, classes, x.dtype, call.args)

    def step(rows: slice, logits: Tensor) -> Tensor | None:
        z = objective.capped(logits, rows)
        del logits  # a chunk's worth of memory
        stats = loss_terms.row_stats(z)
        losses.append(objective.losses(z, stats, rows))
        return objective.gradient(z, stats, rows, upstream) if wanted else None

    of_x, *others = head.sweep(step, x, weight, bias, wanted, upstream)
    return *kept.scatter(torch.cat(losses), of_x), *others


def _forward(
    call: Call, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Any, ...]:
    wanted = frozenset() if call["reduction"] == "none" else call.needs_grad
    *_, class_weight, _logit_scale = options
    losses, *gradients = _sweep(call, x, weight, target, bias, class_weight, wanted)
    return loss_terms.reduced(losses, call["reduction"]), *gradients


def _backward(
    call: Call, grad_loss: Tensor, x: Tensor, weight: Tensor, target: Tensor, bias: Any, class_weight: Any, *units: Any
) -> tuple[Tensor | None, ...]:
    if call["reduction"] == "none":
        gradients = _sweep(call, x, weight, target, bias, class_weight, call.needs_grad, grad_loss)[1:]
    else:
        gradients = tuple(None if unit is None else unit * grad_loss for unit in units)
    return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)


def _head(make: Callable[..., Tensor], rows: int, classes: int, hidden: int) -> dict[str, Any]:
    """The logits are about 1 at most, even for inputs of one sign. Rounding larger ones moves the softmax by more."""
    return {"x": make(rows, hidden), "weight": make(classes, hidden) / hidden}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def inputs(rows: int, classes: int) -> dict[str, Any]:
        return _head(make, rows, classes, 8 + classes % 3) | {"bias": make(classes) / 4 if rows % 2 else None}

    for label, sample in loss_terms.samples(make, inputs):
        yield label, sample | {"logit_scale": 0.6} if "every option" in label else sample
    yield "aligned", _head(make, 5, 264, 328) | {"target": torch.tensor([3, -100, 263, -100, 64], device="cpu")}


def _workload(make: Callable[..., Tensor], rows: int, width: int = 1024) -> dict[str, Any]:
    classes = 32000 if width == 1024 else 12
    return _head(make, rows, classes, width) | {
        "target": make(rows, dtype=torch.int64, high=classes),
        "reduction": "sum",
    }


@define_op(
    "llm.fused_linear_cross_entropy",
    check=_check,
    index_rules=lambda args: [loss_terms.target_rule(args, args["weight"].shape[0])],
    outputs={"loss": loss_terms.loss_meta},
    residuals={f"unit_{name}": _unit_gradient(name) for name in head.INPUTS},
    forward=_forward,
    backward=_backward,
    differentiable=head.INPUTS,
    autocast=head.INPUTS,
    samples=_samples,
    workload=_workload,
    tolerance=head.TOLERANCE,
    sharding=sharded_head.CROSS_ENTROPY,
)
def fused_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, target, ...)` for [rows, hidden], without ever holding all the logits.

    The logits are rounded to x's dtype, then multiplied by `logit_scale` before any cap. The gradients add up in fp32.
    The targets are not shifted.
    """
    options = ignore_index, reduction, label_smoothing, softcap, z_loss
    return loss_terms.plain_loss(widen(F.linear(x, weight, bias)) * logit_scale, target, class_weight, *options)
