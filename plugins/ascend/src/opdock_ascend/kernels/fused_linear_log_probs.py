"""fused_linear_log_probs: torch's matrix products on the cube cores, around one pass over the logits each way."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip, ChunkedHead, KeptRows
from opdock_ascend.kernels.device.log_probs import log_prob_gradient, log_prob_rows
from opdock_ascend.kernels.fused_linear_cross_entropy import INPUTS, chunk_rows
from opdock_ascend.kernels.launch import Launch, Tiling
from opdock_ascend.kernels.layouts import as_ids, in_plain_format

ROWS = Tiling(log_prob_rows, (128, 1024), 96, indexes=True)
GRADIENT = Tiling(log_prob_gradient, (128, 2048), 96)


@dataclass(frozen=True)
class Plan:
    chunk: int  # rows
    rows: Launch
    gradient: Launch
    ignore_index: int
    options: tuple[float, float, float, int]  # the kernels' rate, scale, cap and capped
    wanted: tuple[bool, ...]
    drops_ignored: bool


def plan(call: Call, chip: Chip) -> Plan:
    chunk, classes, scale, cap = chunk_rows(call), call["weight"].shape[0], call["logit_scale"], call["softcap"]
    return Plan(
        chunk,
        ROWS.launch(chip, chunk, ROWS.block_for(chip, classes)),
        GRADIENT.by_tiles(chip, chunk, classes),
        call["ignore_index"],
        ((scale if cap is None else 1) / call["temperature"], scale, cap or 1.0, int(cap is not None)),
        tuple(name in call.needs_grad for name in INPUTS),
        KeptRows.worth_a_sync(call),
    )


def _targets(plan: Plan, target: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each target within range, whether its row counts, and whether it was within range."""
    ids = as_ids(target, classes)
    safe = ids.clamp(0, classes - 1)
    return safe, target.long() != plan.ignore_index, safe == ids


def forward(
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
    multiplied = KeptRows(x, target, ignore_index, plan.drops_ignored)
    x, target = multiplied.gather(x, target)
    safe, kept, good = _targets(plan, target, weight.shape[0])
    top, rest, moment, below = found = x.new_empty(4, x.shape[0], dtype=torch.float32).unbind()
    best = torch.empty_like(safe)

    def step(rows: slice, logits: Tensor) -> None:
        of_rows = [each[rows] for each in (safe, *found, best)]
        plan.rows(in_plain_format(logits).contiguous(), *of_rows, *logits.shape, *plan.options)

    ChunkedHead(x, weight, bias, [False] * 3).run(step, plan.chunk)
    log_total, total = rest.log1p(), rest + 1
    log_probs, gap = torch.where(good, below - log_total, torch.nan), moment / total
    stats = None
    if any(plan.wanted):
        stats = torch.where(kept[:, None], torch.stack([top, log_total, gap, -log_probs.expm1()], 1), 0)
    is_top1 = kept & (safe == best) & ~log_probs.isnan()
    return multiplied.scatter(torch.where(kept, log_probs, 0), torch.where(kept, log_total + gap, 0), is_top1, stats)


def backward(
    plan: Plan,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    stats: Tensor,
) -> tuple[Tensor | None, ...]:
    multiplied = KeptRows(x, target, plan.ignore_index, plan.drops_ignored)
    x, target, stats, grad_log_probs, grad_entropy = multiplied.gather(x, target, stats, grad_log_probs, grad_entropy)
    safe, kept, good = _targets(plan, target, weight.shape[0])
    top, log_total, gap, miss = stats.t().contiguous().unbind()
    column = torch.where(kept, torch.where(miss < 0, -2, safe), -1)
    of_rows = column, top, log_total, gap, miss, torch.where(good, grad_log_probs, torch.nan), grad_entropy.contiguous()
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # a confident row's gradients are too small for fp16

    def step(rows: slice, logits: Tensor) -> Tensor:
        logits = in_plain_format(logits).contiguous()
        out = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
        plan.gradient(logits, *[each[rows] for each in of_rows], out, *logits.shape, *plan.options)
        return out

    of_x, *others = ChunkedHead(x, weight, bias, plan.wanted).run(step, plan.chunk, dtype=dtype)
    gradients = *multiplied.scatter(of_x), *others
    return tuple(None if gradient is None else gradient.to(x.dtype) for gradient in gradients)
