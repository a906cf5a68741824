"""fused_linear_log_probs: torch's matrix products around one pass over each chunk's logits, in each direction."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import Call, ChunkedHead, KeptRows, Refusal
from opdock.simt.common.launch import Launch, Profile, ceil_div, power_of_two
from opdock.simt.llm import head
from opdock.simt.llm.cross_entropy import too_large
from opdock.simt.llm.log_probs_kernels import log_prob_gradient, log_prob_rows

_LEAST_TILE, _USUAL_TILE = 1024, 4096
_TILE_OF_TRL = 4096, 32768  # rows and classes of the logits that TRL holds, whose memory this op must not exceed
_LEAST_ROWS = 256  # with fewer in a chunk, its products wait for the weight to be read
_LARGEST_BOOSTED = 2.0**14  # of fp16's 2^16
_LEAST_BOUND = 2.0**-60  # keeps the boost finite. No sum of gradients this small reaches fp16's range


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    forward: tuple[Launch, Launch]  # for a whole chunk, and for the last
    mixed_products: bool
    drops_ignored: bool
    ignore_index: int = field(repr=False)
    backward: tuple[Launch, Launch] | None = field(repr=False)
    width: int = field(repr=False)  # of the logits' buffer
    slope: float = field(repr=False)  # the most by which the softmax's logits change with the head's
    scales: tuple[Launch | None, ...] = field(repr=False)  # for each input that needs a gradient


def _chunk(call: Call, width: int) -> int:
    """The logits may also take the room of the rounded gradients, as they are freed before those are made."""
    rows, size = call["x"].shape[0], call.dtype.itemsize
    rounded = sum(call[name].numel for name in head.INPUTS if name in call.needs_grad) if size == 2 else 0
    elements = max(rounded + min(rows, _TILE_OF_TRL[0]) * _TILE_OF_TRL[1], _LEAST_ROWS * width)
    return head.chunk_rows(rows, width * size, elements * size)


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    rows, classes, softcap = call["x"].shape[0], call["weight"].shape[0], call["softcap"]
    width, slope = head.buffer_width(classes), call["logit_scale"] / call["temperature"]
    chunk, block = _chunk(call, width), min(power_of_two(width), _USUAL_TILE)
    height, rate = max(_LEAST_TILE // block, 1), slope if softcap is None else 1 / call["temperature"]
    scalars = classes, width, call["ignore_index"], rate, call["logit_scale"], softcap or 1.0
    constants = {"CAPPED": softcap is not None, "ROWS": height, "BLOCK": block}
    warps = profile.warps(height * block, 32 if call.dtype.itemsize == 2 and softcap is None else 16)

    def launches(kernel: Any, across: int, options: dict[str, bool]) -> tuple[Launch, Launch]:
        whole, last = (
            profile.launch(
                kernel, (ceil_div(n, height) * across, 1, 1), (n, *scalars), constants, warps, options=options
            )
            for n in (chunk, (rows - 1) % chunk + 1)
        )
        return whole, last

    return too_large(rows, classes) or Plan(
        chunk,
        launches(log_prob_rows, 1, profile.asserting),
        profile.mixed_products,
        KeptRows.worth_a_sync(call),
        call["ignore_index"],
        launches(log_prob_gradient, ceil_div(width, block), {}) if call.needs_grad else None,
        width,
        slope,
        tuple(head.plan_scaling(call[n].numel, profile) if n in call.needs_grad else None for n in head.INPUTS),
    )


def fused_linear_log_probs(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
) -> tuple[Tensor | None, ...]:
    kept = KeptRows(x, target, ignore_index, plan.drops_ignored)
    x, target = kept.gather(x, target.contiguous())
    count, chunk = x.shape[0], min(plan.chunk, x.shape[0])
    outputs = [x.new_empty(count, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.bool)]
    stats = x.new_empty(count, 4, dtype=torch.float32) if plan.backward else None

    def step(rows: slice, logits: Tensor) -> None:
        launch = head.for_rows(plan.forward, logits.shape[0])
        launch(logits, target[rows], *[output[rows] for output in outputs], None if stats is None else stats[rows])

    ChunkedHead(x, weight, bias, [False] * 3).run(step, chunk, buffer=x.new_empty(chunk, plan.width))
    return kept.scatter(*outputs, stats)


def _boost(plan: Plan, grad_log_probs: Tensor, grad_entropy: Tensor, stats: Tensor) -> Tensor:
    """What lifts the logits' largest possible gradient to the top of fp16's range.

    No derivative of a row's log-probability exceeds `miss`, and none of its entropy exceeds the entropy.
    """
    _, log_total, gap, miss = stats.unbind(1)
    bounds = (grad_log_probs * miss).abs_().addcmul_(grad_entropy.abs(), log_total + gap)
    return _LARGEST_BOOSTED / (bounds.nan_to_num_(0, 0).amax() * plan.slope).clamp_(min=_LEAST_BOUND)


def _sweep(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, of_rows: list[Tensor], boost: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The fp32 gradients. The chunks are forward's, so that the logits are rounded as they were for the statistics."""
    assert plan.backward
    launches, kept = plan.backward, KeptRows(x, of_rows[0], plan.ignore_index, plan.drops_ignored)
    x, *of_rows = kept.gather(x, *of_rows)

    def step(rows: slice, logits: Tensor) -> Tensor:
        head.for_rows(launches, logits.shape[0])(logits, *[each[rows] for each in of_rows], boost)
        return logits

    chunked = ChunkedHead(x, weight, bias, [scale is not None for scale in plan.scales])
    chunk, add = min(plan.chunk, x.shape[0]), partial(head.add_matmul, plan.mixed_products)
    of_x, *others = chunked.run(step, chunk, buffer=x.new_empty(chunk, plan.width), add_matmul=add)
    return *kept.scatter(of_x), *others


def fused_linear_log_probs_backward(
    plan: Plan,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    stats: Tensor,
) -> tuple[Tensor | None, ...]:
    boost = _boost(plan, grad_log_probs, grad_entropy, stats) if x.dtype == torch.float16 else None
    of_rows = [each.contiguous() for each in (target, stats, grad_log_probs, grad_entropy)]
    gradients = _sweep(plan, x, weight, bias, of_rows, boost)
    if boost is None:
        return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
    return tuple(map(partial(head.scaled, factor=boost.reciprocal(), dtype=x.dtype), plan.scales, gradients))
