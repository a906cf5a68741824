"""The divergence between rows of a student's and a teacher's logits, and its gradient.

With q for the student's probabilities and p for the teacher's, every term is a function of `d = log(q / p)`. Where the
two nearly agree the divergence is of order d², and `sum(p * log(p / q))` would leave it to terms of order d that cancel
across classes, each with a rounding error of order 1. Here each class's term is itself of order d², and not negative.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def softened(logits: Tensor, scale: float, softcap: float | None, temperature: float) -> Tensor:
    if softcap is None:
        return logits * (scale / temperature)
    return torch.tanh(logits * (scale / softcap)) * (softcap / temperature)


def _kl_terms(u: Tensor, v: Tensor, d: Tensor) -> Tensor:
    """Those of KL(u || v), where `d = log(v / u)`. Each has `v - u` added, which sums to 0."""
    near = d.clamp(-1, 1)
    return torch.where(d.abs() < 1, u * (near.expm1() - near), v - u - u * torch.where(u == 0, 0, d))


def _mixture_logs(d: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """log(m / q) and log(m / p) for the mixture m. The heavier side's is the smaller, so the other follows from it."""
    far = -2 * math.log(torch.finfo(d.dtype).eps)  # beyond it, the smaller probability adds nothing
    d = d.clamp(-far, far)
    if beta < 0.5:
        over_q = torch.log1p(beta * torch.expm1(-d))
        return over_q, over_q + d
    over_p = torch.log1p((1 - beta) * torch.expm1(d))
    return over_p - d, over_p


@dataclass(frozen=True)
class Divergence:
    q: Tensor
    p: Tensor
    d: Tensor  # 0 for a class that both rule out
    beta: float

    @staticmethod
    def of(student: Tensor, teacher: Tensor, beta: float) -> "Divergence":
        s, t = (z - z.detach().amax(1, keepdim=True) for z in (student, teacher))
        q, p = s.exp(), t.exp()
        total_q, total_p = q.sum(1, keepdim=True), p.sum(1, keepdim=True)
        d = torch.where(s.isneginf() & t.isneginf(), 0, s - t - (total_q / total_p).log())
        return Divergence(q / total_q, p / total_p, d, beta)

    def losses(self) -> Tensor:
        q, p, d, beta = self.q, self.p, self.d, self.beta
        if beta in (0, 1):
            return (_kl_terms(q, p, -d) if beta else _kl_terms(p, q, d)).sum(1)
        over_q, over_p = _mixture_logs(d, beta)
        return ((beta - 1) * q * over_q - beta * p * over_p).sum(1)

    def gradient(self) -> Tensor:
        """With respect to the student's logits."""
        q, p, d, beta = self.q, self.p, self.d, self.beta
        if beta == 0:
            return torch.where(d.abs() < 1, p * d.expm1(), q - p)
        pulls = q * (torch.where(q == 0, 0, d) if beta == 1 else (beta - 1) * _mixture_logs(d, beta)[0])
        return pulls - q * pulls.sum(1, keepdim=True)
