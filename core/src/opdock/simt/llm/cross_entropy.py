"""cross_entropy: forward reads the logits once, and backward reads them again as it writes their gradient."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import Call, Refusal
from opdock.simt.common.launch import MAX_THREADS, Launch, Profile, ceil_div, power_of_two
from opdock.simt.llm.cross_entropy_kernels import AT_ONCE, batch_factors, entropy_rows

_MOST = 2**31 - 2**16  # rows or classes: positions are int32, and run two blocks past the end
_LEAST_TILE, _USUAL_TILE, _PER_THREAD = 1024, 8192, 32


def too_large(rows: int, classes: int) -> Refusal | None:
    return Refusal(f"it takes at most {_MOST} rows or classes") if max(rows, classes) > _MOST else None


def _logit_scale(call: Call) -> float:
    """Only the fused loss has one."""
    return float(call.args.get("logit_scale", 1.0))


@dataclass(frozen=True)
class Factors:
    """What all the rows share, found once on the device."""

    launch: Launch

    @staticmethod
    def plan(call: Call, classes: int, profile: Profile, *, boosted: bool = False) -> "Factors":
        rows, warps = call["target"].shape[0], profile.warps(AT_ONCE.value, 16)
        scalars = rows, classes, call["ignore_index"], call["z_loss"]
        constants = {"MEAN": call["reduction"] == "mean", "BOOSTED": boosted, "SCALE": _logit_scale(call)}
        grid = 1 + profile.device_asserts * ceil_div(rows, AT_ONCE.value), 1, 1
        return Factors(profile.launch(batch_factors, grid, scalars, constants, warps, options=profile.asserting))

    def __call__(self, target: Tensor, class_weight: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        target, weights = target.contiguous(), None if class_weight is None else class_weight.contiguous()
        factors = target.new_empty(4, dtype=torch.float32)
        self.launch(target, weights, factors)
        return target, weights, factors


def plan_rows(
    call: Call, profile: Profile, rows: int, classes: int, width: int, strides: tuple[int, ...], *, twice: bool = False
) -> Launch:
    """`twice` is for a launch that makes both passes, over rows that are dense and aligned."""
    smoothing, softcap = call["label_smoothing"], call["softcap"]
    block, per_thread = min(power_of_two(width), _USUAL_TILE), _PER_THREAD
    if twice:  # blocks of a quarter row keep so few rows in progress that the second pass finds them in the cache
        per_thread = 32 if call.dtype.itemsize == 2 and not smoothing and softcap is None else 16
        block = min(max(power_of_two(width) // 4, block), MAX_THREADS * per_thread)
    height = max(_LEAST_TILE // block, 1)
    scalars = rows, classes, width, *strides, call["ignore_index"], smoothing, softcap or 1.0, call["z_loss"]
    flags = {"EACH": call["reduction"] == "none", "SMOOTHED": smoothing > 0, "CAPPED": softcap is not None}
    constants = {**flags, "SQUARED": call["z_loss"] > 0, "SCALE": _logit_scale(call), "ROWS": height, "BLOCK": block}
    loads = min(per_thread, block) * call.dtype.itemsize // 16 // height  # of one thread from one row
    constants["FOLD"] = max(loads, 1)
    grid = ceil_div(rows, height), 1, 1
    return profile.launch(entropy_rows, grid, scalars, constants, profile.warps(height * block, per_thread))


@dataclass(frozen=True)
class Plan:
    factors: Factors
    forward: Launch
    backward: Launch | None = field(repr=False)


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    rows, classes = call["logits"].shape
    launch = partial(plan_rows, call, profile, rows, classes, classes)
    backward = launch(call.backward_strides["logits"]) if call.needs_grad else None
    return too_large(rows, classes) or Plan(
        Factors.plan(call, classes, profile), launch(call["logits"].strides), backward
    )


def cross_entropy(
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
    losses = logits.new_empty(target.shape, dtype=torch.float32)
    stats = losses.new_empty(target.shape[0], 2) if plan.backward else None
    plan.forward(logits, *plan.factors(target, class_weight), None, stats, losses, None)
    return losses if reduction == "none" else losses.sum(), stats


def cross_entropy_backward(
    plan: Plan, grad_loss: Tensor, logits: Tensor, target: Tensor, class_weight: Any, stats: Tensor
) -> tuple[Tensor]:
    assert plan.backward
    grad = logits.new_empty(logits.shape)
    plan.backward(logits, *plan.factors(target, class_weight), grad_loss.contiguous(), stats.contiguous(), None, grad)
    return (grad,)
