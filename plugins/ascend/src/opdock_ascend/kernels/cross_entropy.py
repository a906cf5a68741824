"""cross_entropy, and the steps that the fused loss shares with it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_ascend.kernels.device.cross_entropy import entropy_gradient, entropy_rows
from opdock_ascend.kernels.launch import Launch, Tiling
from opdock_ascend.kernels.layouts import as_floats, as_ids, as_rows, unused

ROWS = Tiling(entropy_rows, (128, 2048), 48, indexes=True)
GRADIENT = Tiling(entropy_gradient, (128, 4096), 48)


@dataclass(frozen=True)
class Plan:
    rows: Launch
    gradient: Launch
    classes: int
    ignore_index: int
    reduction: str
    smoothing: float
    softcap: float | None
    z_loss: float
    scale: float  # of the logits, which only the fused loss has
    trains: bool

    @property
    def options(self) -> tuple[float, float, int, int]:
        return self.scale, float(self.softcap or 1), int(self.softcap is not None), int(self.smoothing > 0)


def plan_rows(call: Call, chip: Chip, rows: int, classes: int) -> Plan:
    launches = ROWS.launch(chip, rows, ROWS.block_for(chip, classes)), GRADIENT.by_tiles(chip, rows, classes)
    options = (call[name] for name in ("ignore_index", "reduction", "label_smoothing", "softcap", "z_loss"))
    scale = call.args.get("logit_scale", 1.0)
    return Plan(*launches, classes, *options, scale=scale, trains=bool(call.needs_grad))  # type: ignore[misc]


def plan(call: Call, chip: Chip) -> Plan:
    return plan_rows(call, chip, *call["logits"].shape)


@dataclass(frozen=True)
class Targets:
    """A row's loss is `hard * -log p[target] + soft * sum(weights * -log p) + square * logsumexp^2`."""

    plan: Plan
    kept: Tensor
    safe: Tensor  # each target, within range
    weights: Tensor
    hard: Tensor  # NaN for a target that was out of range
    soft: Tensor
    square: Tensor

    @staticmethod
    def of(plan: Plan, target: Tensor, class_weight: Tensor | None) -> "Targets":
        kept, ids = target.long() != plan.ignore_index, as_ids(target, plan.classes)
        safe, counted = ids.clamp(0, plan.classes - 1), kept.float()
        if class_weight is None:
            weights, own = counted.new_ones(plan.classes) if plan.smoothing else unused(counted), counted
        else:
            weights = as_floats(class_weight)
            own = torch.where(kept, weights.index_select(0, safe), 0)
        is_mean = plan.reduction == "mean"
        per_weight = torch.where(kept, own.sum().reciprocal(), 0) if is_mean else counted
        hard = torch.where(kept & (safe != ids), torch.nan, own * per_weight * (1 - plan.smoothing))
        soft = per_weight * (plan.smoothing / plan.classes) if plan.smoothing else counted
        square = counted / counted.sum().clamp(min=1) if is_mean and plan.z_loss else counted
        return Targets(plan, kept, safe, weights, hard, soft, square)

    def losses(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """The losses of these rows, and their [2, rows] maxima and logs of sums."""
        plan, found = self.plan, self.hard.new_empty(4, logits.shape[0])
        top, log_total, hard, soft = outputs = found.unbind()
        plan.rows(*as_rows(logits, plan.classes), self.safe[rows], self.weights, *outputs, *logits.shape, *plan.options)
        loss = self.hard[rows] * hard
        if plan.smoothing:
            loss += self.soft[rows] * soft
        if plan.z_loss:
            loss += plan.z_loss * self.square[rows] * (top + log_total).square()
        return torch.where(self.kept[rows], loss, 0), found[:2]

    def gradient(self, logits: Tensor, rows: slice, stats: Tensor, upstream: Tensor | None, out: Tensor) -> Tensor:
        """`stats` is as `losses` gives it. `upstream` has no dimension, or one for these rows."""
        plan, (top, log_total) = self.plan, stats.unbind()
        mass, hard, soft = self.hard[rows], self.hard[rows], self.soft[rows]
        if plan.smoothing:
            mass = mass + soft * self.weights.sum()
        if plan.z_loss:
            mass = mass + 2 * plan.z_loss * self.square[rows] * (top + log_total)
        if upstream is not None or plan.scale != 1:
            by = plan.scale if upstream is None else upstream if plan.scale == 1 else upstream * plan.scale
            mass, hard, soft = mass * by, hard * by, soft * by if plan.smoothing else soft
        target = torch.where(self.kept[rows], self.safe[rows], -1)
        inputs = *as_rows(logits, plan.classes), target, self.weights, top, log_total, mass, hard, soft
        plan.gradient(*inputs, out, *logits.shape, *plan.options)
        return out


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
    targets = Targets.of(plan, target, class_weight)
    losses, stats = targets.losses(logits, slice(None))
    saved = torch.stack(torch.where(targets.kept, stats, 0).unbind(), 1) if plan.trains else None
    return losses if reduction == "none" else losses.sum(), saved


def backward(
    plan: Plan, grad_loss: Tensor, logits: Tensor, target: Tensor, class_weight: Tensor | None, stats: Tensor
) -> tuple[Tensor]:
    targets, out = Targets.of(plan, target, class_weight), logits.new_empty(logits.shape)
    return (targets.gradient(logits, slice(None), stats.t().contiguous(), grad_loss, out),)
