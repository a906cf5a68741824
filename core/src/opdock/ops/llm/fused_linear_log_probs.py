"""fused_linear_log_probs: a model's head, and what post-training wants of each token, a chunk of rows at a time.

Forward saves four statistics for each row, and backward forms the logits again.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import working_dtype
from opdock.ops.llm import head, log_prob_terms, loss_terms, sharded_head
from opdock.ops.llm.log_prob_terms import STATISTICS, Transform
from opdock.plugin import Call, KeptRows, TensorMeta
from opdock.runtime.base import torch_private
from opdock.runtime.define import define_op


class LogProbs(NamedTuple):
    """What `fused_linear_log_probs` returns, each [rows]."""

    log_probs: Tensor
    entropy: Tensor
    is_top1: Tensor


torch_private.name_for_export(LogProbs, "opdock.ops.llm.LogProbs")


def _check(call: Call) -> None:
    head.check(call)
    loss_terms.check_classes(call, "weight", call["x"].shape[0], call["weight"].shape[0])
    head.check_positive(call, "temperature", "logit_scale")


def _each_row(call: Call, *more: int) -> TensorMeta:
    return TensorMeta.contiguous((call["x"].shape[0], *more), working_dtype(call.dtype))


def _forward(
    call: Call, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Tensor | None, ...]:
    transform, chunks, kept = Transform.of(call.args), [], KeptRows(x, target, call["ignore_index"], x.is_cpu)
    x, target = kept.gather(x, target)

    def step(rows: slice, logits: Tensor) -> None:
        chunks.append(log_prob_terms.results(logits, target[rows], call["ignore_index"], transform))

    head.sweep(step, x, weight, bias, frozenset())
    *outputs, stats = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return kept.scatter(*outputs, stats if call.needs_grad else None)


def _backward(
    call: Call,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    stats: Tensor,
) -> tuple[Tensor | None, ...]:
    transform, kept = Transform.of(call.args), KeptRows(x, target, call["ignore_index"], x.is_cpu)
    x, target, stats, grad_log_probs, grad_entropy = kept.gather(x, target, stats, grad_log_probs, grad_entropy)

    def step(rows: slice, logits: Tensor) -> Tensor:
        of_rows = stats[rows], grad_log_probs[rows], grad_entropy[rows]
        return log_prob_terms.gradient(logits, target[rows], call["ignore_index"], transform, *of_rows)

    like = grad_log_probs + grad_entropy  # under vmap, either may be the batched one
    of_x, *others = head.sweep(step, x, weight, bias, call.needs_grad, like)
    gradients = *kept.scatter(of_x), *others
    return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)


def _head(make: Callable[..., Tensor], rows: int, classes: int, hidden: int) -> dict[str, Any]:
    """The first or the last class leads each row clearly, so that rounding the logits cannot change `is_top1`."""
    x, weight = make(rows, hidden), make(classes, hidden) / (4 * hidden)
    x[0::2, 0], x[1::2, 0], weight[0, 0], weight[-1, 0] = 1, -1, 1.25, -1.25
    return {"x": x, "weight": weight}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def sample(rows: int, classes: int, dtype: torch.dtype = torch.int64, **options: Any) -> dict[str, Any]:
        target = make(rows, dtype=dtype, high=classes)
        target[:2], target[2::3] = classes - 1, options.get("ignore_index", -100)
        return {**_head(make, rows, classes, 8 + classes % 3), "target": target, **options}

    everything = {"temperature": 0.7, "logit_scale": 0.6, "softcap": 2.0, "ignore_index": 3}
    yield "plain", sample(7, 40)
    yield "every option", sample(5, 37, torch.int32, bias=make(37) / 16, **everything)
    yield "aligned", _head(make, 5, 264, 328) | {"target": torch.tensor([3, -100, 0, -100, 263], device="cpu")}
    yield "many classes", sample(2, 4200, torch.int16, temperature=1.3)
    yield "no rows", sample(0, 8)


def _workload(make: Callable[..., Tensor], rows: int, width: int = 1024) -> dict[str, Any]:
    """The lead is spread over all the features. In one alone, it would magnify a rounding of the logits' gradient."""
    classes = 32000 if width == 1024 else 12
    x, weight = make(rows, width) / 4, make(classes, width) / (4 * width)
    x[0::2], x[1::2], weight[0], weight[-1] = x[0::2] + 1, x[1::2] - 1, 1.25 / width, -1.25 / width
    return {"x": x, "weight": weight, "target": make(rows, dtype=torch.int64, high=classes)}


@define_op(
    "llm.fused_linear_log_probs",
    check=_check,
    index_rules=lambda args: [loss_terms.target_rule(args, args["weight"].shape[0])],
    outputs={
        "log_probs": _each_row,
        "entropy": _each_row,
        "is_top1": lambda call: TensorMeta.contiguous(call["target"].shape, torch.bool),
    },
    residuals={"stats": lambda call: _each_row(call, STATISTICS)},
    forward=_forward,
    backward=_backward,
    differentiable=head.INPUTS,
    non_differentiable=["is_top1"],
    autocast=head.INPUTS,
    samples=_samples,
    workload=_workload,
    tolerance=head.TOLERANCE,
    sharding=sharded_head.LOG_PROBS,
)
def fused_linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> LogProbs:
    """For each of [rows, hidden]: its target's log-probability, its entropy, and whether the target is the argmax.

    The logits `x @ weight.T + bias` are never all held. They are rounded to x's dtype, multiplied by `logit_scale`,
    capped to `softcap * tanh(logits / softcap)` and divided by `temperature`. The first two results are fp32 (fp64 for
    fp64) and differentiable. Of equal logits, the first is the argmax. An ignored row gives 0, 0 and False.
    """
    transform = Transform(temperature, logit_scale, softcap)
    return LogProbs(*log_prob_terms.results(F.linear(x, weight, bias), target, ignore_index, transform)[:3])
