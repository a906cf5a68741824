"""The log-probability of each row's target, the row's entropy, and their gradient, from rows of logits.

Every sum leaves out the largest logit and has terms of one sign, so a nearly certain row keeps its relative precision.
A row's statistics, which backward takes, are:

    top        its largest logit, before the scale, the cap and the temperature
    log_total  -log p of that class
    gap        the entropy less `log_total`, which is how far log p lies below that class's on average
    miss       1 - p of the target; negated if the target is in another shard of the vocabulary
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import widen

STATISTICS = 4


@dataclass(frozen=True)
class Transform:
    """What turns a head's logits into those of the softmax. It keeps their order."""

    temperature: float
    logit_scale: float
    softcap: float | None

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Transform":
        return Transform(options["temperature"], options["logit_scale"], options["softcap"])

    def below(self, logits: Tensor, top: Tensor) -> Tensor:
        """The transformed logits less the transformed `top`."""
        if self.softcap is None:
            return (logits - top) * (self.logit_scale / self.temperature)
        return (self._tanh(logits) - self._tanh(top)) * (self.softcap / self.temperature)

    def slope(self, logits: Tensor) -> Tensor | float:
        factor = self.logit_scale / self.temperature
        return factor if self.softcap is None else factor * (1 - self._tanh(logits).square())

    def _tanh(self, logits: Tensor) -> Tensor:
        assert self.softcap is not None
        return torch.tanh(logits * (self.logit_scale / self.softcap))


def _finite(below: Tensor) -> Tensor:
    """A class of probability 0 adds nothing to the entropy."""
    return torch.where(below == -torch.inf, 0, below)


def _rows(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """The wide logits, with zeros in ignored rows, then [rows, 1] of the targets and of whether each counts."""
    target = target.long()[:, None]
    kept = target != ignore_index
    return torch.where(kept, widen(logits), 0), target, kept


def results(logits: Tensor, target: Tensor, ignore_index: int, transform: Transform) -> tuple[Tensor, ...]:
    """log_probs, entropy, is_top1 and the statistics. Autograd can differentiate the first two."""
    logits, target, kept = _rows(logits, target, ignore_index)
    safe, best = target.clamp(0, logits.shape[1] - 1), logits.argmax(1, keepdim=True)
    top = logits.gather(1, best)
    below = transform.below(logits, top).scatter(1, best, -torch.inf)
    del logits  # a chunk's worth of memory
    powers = below.exp()
    rest = powers.sum(1, keepdim=True) + transform.below(top.detach(), top.detach())  # NaN if `top` is infinite
    log_total, gap = rest.log1p(), -(powers * _finite(below)).sum(1, keepdim=True) / (1 + rest)
    log_probs = torch.where(safe == best, 0, below.gather(1, safe)) - log_total
    log_probs = torch.where(safe == target, log_probs, torch.nan)
    stats = torch.cat([top, log_total, gap, -log_probs.expm1()], 1).detach()
    is_top1 = kept & (target == best) & ~log_probs.isnan()
    log_probs, entropy, stats = (torch.where(kept, each, 0) for each in (log_probs, log_total + gap, stats))
    return log_probs[:, 0], entropy[:, 0], is_top1[:, 0], stats


def gradient(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    transform: Transform,
    stats: Tensor,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
) -> Tensor:
    """With respect to the logits, in the working dtype."""
    logits, target, kept = _rows(logits, target, ignore_index)
    top, log_total, gap, miss = stats.split(1, 1)
    below = torch.where(logits == top, 0, transform.below(logits, top))
    p = (below - log_total).exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == torch.where(miss < 0, -1, target)
    is_good = (target >= 0) & (target < logits.shape[1])
    grad = torch.where(is_good, grad_log_probs[:, None], torch.nan) * torch.where(is_target, miss, -p)
    grad = grad - grad_entropy[:, None] * _finite(below).add_(gap).mul_(p)
    return torch.where(kept, grad * transform.slope(logits), 0)


def merged(shards: Tensor, owner: Tensor, transform: Transform) -> tuple[Tensor, ...]:
    """`results` for a whole vocabulary, from [shards, rows, 5] in its order. `owner` is the shard of each target.

    The five are a shard's top, log_total and gap, its target's log p less that of its top, and its is_top1. A shard
    whose classes all have probability 0 has a log_total of -inf.
    """
    tops, log_totals, gaps, targets, are_top1 = shards.unbind(2)
    best, owner = tops.argmax(0, keepdim=True), owner[None]
    top = tops.gather(0, best)
    below = torch.where(tops == top, 0, transform.below(tops, top))
    masses = (below + log_totals).exp()
    rest = masses.scatter(0, best, log_totals.gather(0, best).expm1()).sum(0)
    log_total, gap = rest.log1p(), (masses * (gaps - _finite(below))).sum(0) / (1 + rest)
    log_probs = (targets + below).gather(0, owner)[0] - log_total
    is_top1 = ((owner == best) & (are_top1.gather(0, owner) > 0))[0] & ~log_probs.isnan()
    return log_probs, log_total + gap, is_top1, torch.stack([top[0], log_total, gap, -log_probs.expm1()], 1)
