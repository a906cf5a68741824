"""fused_linear_cross_entropy: torch's matrix products around one kernel, which turns logits into their gradient."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import Call, ChunkedHead, Refusal
from opdock.simt.common.launch import Launch, Profile, ceil_div, common_factor
from opdock.simt.llm.cross_entropy import Factors, plan_rows, too_large
from opdock.simt.llm.cross_entropy_kernels import scale_all

_INPUTS = ("x", "weight", "bias")
_CHUNK_BYTES = 11 * 2**27  # each chunk reads and writes the whole fp32 gradient of the weight, so chunks must be few
_ALIGNED_CLASSES, _ALIGNED_ROWS = 64, 128
_SCALED_AT_ONCE = 4096


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    whole: Launch
    last: Launch
    mixed_products: bool
    factors: Factors = field(repr=False)
    width: int = field(repr=False)  # of the logits' buffer: an odd vocabulary would misalign its rows
    each: bool = field(repr=False)
    boosted: bool = field(repr=False)
    scales: tuple[Launch | None, ...] = field(repr=False)  # for each input that needs a gradient
    again: tuple[Launch, Launch] | None = field(repr=False)  # `whole` and `last` for backward, with "none"


def _chunk(rows: int, row_bytes: int) -> int:
    """Chunks of about one size, and never a single one."""
    most = max(_CHUNK_BYTES // row_bytes, 1)
    unit = _ALIGNED_ROWS if min(most, rows // 2) >= _ALIGNED_ROWS else 1
    return ceil_div(ceil_div(rows, max(ceil_div(rows, most // unit * unit), 2)), unit) * unit


def _scale(count: int, profile: Profile) -> Launch:
    group, grid = common_factor(16, count), (ceil_div(count, _SCALED_AT_ONCE), 1, 1)
    constants = {"GROUP": group, "BLOCK": _SCALED_AT_ONCE}
    return profile.launch(scale_all, grid, (count // group,), constants, profile.warps(_SCALED_AT_ONCE, 16))


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    rows, classes, each = call["x"].shape[0], call["weight"].shape[0], call["reduction"] == "none"
    width = ceil_div(classes, _ALIGNED_CLASSES) * _ALIGNED_CLASSES
    chunk = _chunk(rows, width * call.dtype.itemsize)
    # A gradient scaler's factor comes only in backward, too late for gradients that forward holds in fp16.
    boosted = call.dtype == torch.float16 and not each and bool(call.needs_grad)

    def launches() -> tuple[Launch, Launch]:
        heights, twice = (chunk, (rows - 1) % chunk + 1), bool(call.needs_grad)
        whole, last = (plan_rows(call, profile, n, classes, width, (width, 1), twice=twice) for n in heights)
        return whole, last

    return too_large(rows, classes) or Plan(
        chunk,
        *launches(),
        profile.mixed_products,
        Factors.plan(call, classes, profile, boosted=boosted),
        width,
        each,
        boosted,
        tuple(_scale(call[name].numel, profile) if name in call.needs_grad else None for name in _INPUTS),
        launches() if each and call.needs_grad else None,
    )


def _sums_in_fp16() -> bool:
    """A setting of torch's, under which it refuses an fp32 result. It can change between calls."""
    return bool(torch.backends.cuda.matmul.allow_fp16_accumulation)


def _add_matmul(plan: Plan, total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """`total` is fp32, and holds nothing yet if this is the first product."""
    if a.dtype == torch.float32:
        torch.addmm(total, a, b, beta=int(not first), out=total)
    elif plan.mixed_products and not (a.dtype == torch.float16 and _sums_in_fp16()):
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(not first), out=total)
    else:
        product = a @ b if a.dtype == torch.bfloat16 else a.float() @ b.float()  # a boosted sum would overflow fp16
        (total.copy_ if first else total.add_)(product)


def _sweep(
    plan: Plan, x: Tensor, weight: Tensor, target: Tensor, bias: Any, class_weight: Any, upstream: Tensor | None
) -> tuple[Any, ...]:
    """Each row's loss and, unless they must wait for `upstream`, the fp32 gradients of x, weight and bias."""
    wanted = [scale is not None and plan.each == (upstream is not None) for scale in plan.scales]
    head = ChunkedHead(x, weight, bias, wanted)
    whole, last = plan.again if plan.again and upstream is not None else (plan.whole, plan.last)
    target, class_weight, factors = plan.factors(target, class_weight)
    count, losses = x.shape[0], x.new_empty(x.shape[0], dtype=torch.float32)
    buffer = x.new_empty(plan.chunk, plan.width)

    def step(rows: slice, logits: Tensor) -> Tensor:
        launch, grads = whole if rows.stop < count else last, None if upstream is None else upstream[rows]
        launch(buffer, target[rows], class_weight, factors, grads, None, losses[rows], buffer if any(wanted) else None)
        return logits

    gradients = head.run(step, plan.chunk, buffer=buffer, add_matmul=partial(_add_matmul, plan))
    for gradient in gradients:
        if plan.boosted and gradient is not None:
            gradient.div_(factors[3])
    return losses, *gradients


def fused_linear_cross_entropy(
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
) -> tuple[Tensor | None, ...]:
    losses, *units = _sweep(plan, x, weight, target, bias, class_weight, None)
    return losses if plan.each else losses.sum(), *units


def fused_linear_cross_entropy_backward(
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
) -> tuple[Tensor | None, ...]:
    if plan.each:
        gradients = _sweep(plan, x, weight, target, bias, class_weight, grad_loss.contiguous())[1:]
        return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)

    def scaled(scale: Launch | None, unit: Tensor | None) -> Tensor | None:
        if scale is None or unit is None:
            return None
        out = x.new_empty(unit.shape)
        scale(unit.contiguous(), grad_loss, out)
        return out

    return tuple(map(scaled, plan.scales, (unit_x, unit_weight, unit_bias)))
