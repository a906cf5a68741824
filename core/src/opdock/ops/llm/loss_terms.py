"""The cross-entropy of rows of logits, and its gradient. The plain and the fused loss share them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from opdock.ops.floats import check_floating, working_dtype
from opdock.ops.indices import check_integer, check_shape
from opdock.plugin import Call, IndexRule, TensorMeta

Reduction = Literal["none", "sum", "mean"]
OPTIONS = ("ignore_index", "reduction", "label_smoothing", "softcap", "z_loss")


def check_classes(call: Call, name: str, rows: int, classes: int) -> None:
    """The targets and the cap. `name` is the argument that gives the number of classes."""
    check_integer(call, "target")
    check_shape(call, "target", rows)
    if classes == 0:
        raise call.error(name, f"has shape {list(call[name].shape)}", "1 or more classes")
    if call["softcap"] is not None and not 0 < call["softcap"] < math.inf:
        raise call.error("softcap", f"is {call['softcap']}", "None or a finite number above 0")


def check_options(call: Call, name: str, rows: int, classes: int) -> None:
    check_classes(call, name, rows, classes)
    check_floating(call, "class_weight")
    check_shape(call, "class_weight", classes)
    if not 0 <= call["label_smoothing"] <= 1:
        raise call.error("label_smoothing", f"is {call['label_smoothing']}", "0 to 1")
    if not 0 <= call["z_loss"] < math.inf:
        raise call.error("z_loss", f"is {call['z_loss']}", "a finite number, 0 or more")


def target_rule(args: Mapping[str, Any], classes: int) -> IndexRule:
    wide, ignored = args["target"].long(), args["ignore_index"]
    good = ((wide >= 0) & (wide < classes)) | (wide == ignored)
    return IndexRule("target", wide, good, f"classes from 0 to {classes - 1}, or `ignore_index`, {ignored}")


def loss_meta(call: Call) -> TensorMeta:
    return TensorMeta.contiguous(call["target"].shape if call["reduction"] == "none" else (), working_dtype(call.dtype))


@dataclass(frozen=True)
class Objective:
    """A row's loss is `hard * (L - z[y]) + soft * sum(w * (L - z)) + square * L^2`, where L is logsumexp(z).

    Those factors are [rows, 1] and hold the divisors of a mean, so that rows can be taken a chunk at a time.
    """

    target: Tensor  # within range
    kept: Tensor
    hard: Tensor  # NaN for a target that was out of range
    soft: Tensor | None
    square: Tensor | None
    weights: Tensor
    softcap: float | None
    scale: float

    @staticmethod
    def of(
        target: Tensor, class_weight: Tensor | None, classes: int, dtype: torch.dtype, options: Mapping[str, Any]
    ) -> "Objective":
        dtype, wide, smoothing = working_dtype(dtype), target.long()[:, None], options["label_smoothing"]
        kept, safe = wide != options["ignore_index"], wide.clamp(0, classes - 1)
        weights = (
            torch.ones(classes, dtype=dtype, device=target.device) if class_weight is None else class_weight.to(dtype)
        )
        own = torch.where(kept, weights.index_select(0, safe[:, 0])[:, None], 0)
        per_weight = per_row = kept.to(dtype)
        if options["reduction"] == "mean":
            per_weight, per_row = torch.where(kept, 1 / own.sum(), 0), per_row / kept.sum().clamp(min=1)
        hard = torch.where(kept & (safe != wide), torch.nan, (1 - smoothing) * own * per_weight)
        soft = smoothing / classes * per_weight if smoothing else None
        square = options["z_loss"] * per_row if options["z_loss"] else None
        return Objective(safe, kept, hard, soft, square, weights, options["softcap"], options.get("logit_scale", 1.0))

    def capped(self, logits: Tensor, rows: slice) -> Tensor:
        """z, and zero in an ignored row, whatever its logits."""
        z = torch.where(self.kept[rows], logits.to(self.hard.dtype), 0)
        if self.scale != 1:
            z = z * self.scale
        return z if self.softcap is None else self.softcap * torch.tanh(z / self.softcap)

    def losses(self, z: Tensor, stats: Tensor, rows: slice) -> Tensor:
        top, log_total = stats[:, :1], stats[:, 1:]
        loss = self.hard[rows] * (top - z.gather(1, self.target[rows]) + log_total)
        if self.soft is not None:
            loss = loss + self.soft[rows] * ((top - z + log_total) * self.weights).sum(1, keepdim=True)
        if self.square is not None:
            loss = loss + self.square[rows] * (top + log_total).square()
        return torch.where(self.kept[rows], loss, 0)[:, 0]

    def gradient(self, z: Tensor, stats: Tensor, rows: slice, upstream: Tensor | None = None) -> Tensor:
        """With respect to the logits. `upstream` has no dimension, or one for all the rows."""
        top, log_total, mass = stats[:, :1], stats[:, 1:], self.hard[rows]
        if self.soft is not None:
            mass = mass + self.soft[rows] * self.weights.sum()
        if self.square is not None:
            mass = mass + 2 * self.square[rows] * (top + log_total)
        grad = (z - top).sub_(log_total).exp_().mul_(mass).scatter_add_(1, self.target[rows], -self.hard[rows])
        if self.soft is not None:
            grad -= self.soft[rows] * self.weights
        if self.softcap is not None:
            grad *= 1 - (z / self.softcap).square()
        if self.scale != 1:
            grad *= self.scale
        if upstream is not None:
            grad = grad * torch.where(self.kept[rows], upstream[rows, None] if upstream.ndim else upstream, 0)
        return grad


def row_stats(z: Tensor) -> Tensor:
    """[rows, 2]: the maximum, and the log of the sum of exp(z - maximum). Their sum would round away small losses."""
    top = z.detach().amax(1, keepdim=True)
    return torch.cat([top, (z - top).exp().sum(1, keepdim=True).log()], 1)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum()


def refuse_gradient(class_weight: Tensor | None) -> None:
    if class_weight is not None and class_weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("cross-entropy is not differentiable with respect to `class_weight`, as in torch; detach it")


def plain_loss(logits: Tensor, target: Tensor, class_weight: Tensor | None, *options: Any) -> Tensor:
    refuse_gradient(class_weight)
    named, rows = dict(zip(OPTIONS, options, strict=True)), slice(None)
    objective = Objective.of(target, class_weight, logits.shape[1], logits.dtype, named)
    z = objective.capped(logits, rows)
    return reduced(objective.losses(z, row_stats(z), rows), named["reduction"])


def samples(
    make: Callable[..., Tensor], inputs: Callable[[int, int], dict[str, Any]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """`inputs(rows, classes)` gives the arguments that make the logits."""

    def sample(rows: int, classes: int, dtype: torch.dtype = torch.int64, **options: Any) -> dict[str, Any]:
        target = make(rows, dtype=dtype, high=classes)
        target[2::3] = options.get("ignore_index", -100)
        return {**inputs(rows, classes), "target": target, **options}

    def everything(classes: int) -> dict[str, Any]:
        weights = make(classes, dtype=torch.float32).abs() + 0.1
        return {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01, "class_weight": weights}

    yield "mean", sample(7, 40)
    yield "mean with every option", sample(9, 37, torch.int32, **everything(37))
    yield "each with every option", sample(5, 24, reduction="none", ignore_index=3, **everything(24))
    yield "sum over many classes", sample(4, 9001, torch.int16, reduction="sum", softcap=30.0, label_smoothing=0.2)
    yield "all ignored", sample(2, 8) | {"target": torch.full((2,), -100, device="cpu")}
    yield "no rows", sample(0, 8)
