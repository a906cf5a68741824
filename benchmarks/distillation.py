"""The workloads of a distillation loss, in bf16: a small student under a teacher with the same vocabulary."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import Workload
from benchmarks.llm import CLASSES, random, widened
from benchmarks.peers import optional
from opdock.ops import llm

_TOKENS, _BYTES, _IGNORED = 8192, torch.bfloat16.itemsize, -100
_LLAMA, _QWEN = (2048, 4096, CLASSES), (1024, 4096, 151936)  # the student's width, the teacher's, and the vocabulary
_NAMES = {0.0: "forward KL", 0.5: "JSD", 1.0: "reverse KL"}


def _kl(log_q: Tensor, log_p: Tensor, labels: Tensor | None) -> Tensor:
    if labels is None:
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
    kept = labels != _IGNORED
    return (F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1) * kept).sum() / kept.sum()


def _plain(
    x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor, labels: Tensor | None = None, *, beta: float
) -> Tensor:
    log_q, log_p = (widened(F.linear(*head)).log_softmax(1) for head in ((x, weight), (teacher_x, teacher_weight)))
    kl = partial(_kl, labels=labels)
    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
    return beta * kl(log_m, log_p) + (1 - beta) * kl(log_m, log_q)


def _exact(
    x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor, labels: Tensor | None = None, *, beta: float
) -> Tensor:
    """In parts, as all the logits would not fit in fp64."""
    if labels is not None:
        x, teacher_x = x[labels != _IGNORED], teacher_x[labels != _IGNORED]
    part, pairs = partial(checkpoint, _plain, use_reentrant=False), zip(x.chunk(16), teacher_x.chunk(16), strict=True)
    sums = [part(rows, weight, aims, teacher_weight, beta=beta) * len(rows) for rows, aims in pairs]
    return torch.stack(sums).sum() / len(x)


def _workload(hidden: int, teacher_hidden: int, classes: int, beta: float, ignored: float = 0) -> Workload:
    def inputs() -> list[Tensor]:
        student = random(_TOKENS, hidden).requires_grad_(), (random(classes, hidden) / 64).requires_grad_()
        heads = [*student, random(_TOKENS, teacher_hidden), random(classes, teacher_hidden) / 64]
        return [*heads, (torch.rand(_TOKENS, device="cuda") < ignored) * _IGNORED] if ignored else heads

    liger = "liger_kernel.transformers.functional:liger_fused_linear_jsd"
    others = {"compile": torch.compile(partial(_plain, beta=beta), dynamic=False, fullgraph=True)}
    others |= optional("liger", liger, lambda function, *tensors: function(*(*tensors, None)[:5], beta))
    name = f"fused_linear_distillation {_TOKENS}x{hidden}x{classes} from {teacher_hidden}, {_NAMES[beta]}"
    return Workload(
        name + f", {ignored:.0%} ignored" * bool(ignored),
        inputs,
        partial(llm.fused_linear_distillation, beta=beta),
        partial(_exact, beta=beta),
        others,
        least_bytes=(_TOKENS + classes) * (2 * hidden + teacher_hidden) * _BYTES,
        flops=round(_TOKENS * (1 - ignored) * classes * (6 * hidden + 2 * teacher_hidden)),
        eager_only=["liger"],
    )


def workloads() -> Iterator[Workload]:
    yield from (_workload(*_LLAMA, 0.5), _workload(*_LLAMA, 0.0), _workload(*_QWEN, 1.0))
    yield _workload(*_QWEN, 1.0, ignored=0.7)
