"""The workloads of `embedding` and `tvd`, in bf16 with Llama 3's vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Workload
from benchmarks.llm import CLASSES, peers, random, widened
from benchmarks.peers import Peers, optional
from opdock.ops import llm

_HIDDEN, _BYTES = 4096, torch.bfloat16.itemsize


def _plain_tvd(p: Tensor, q: Tensor) -> Tensor:
    return (widened(p) - widened(q)).abs().sum() / (2 * p.shape[0])


def embedding(count: int) -> Workload:
    def inputs() -> list[Tensor]:
        return [torch.randint(CLASSES, (count,), device="cuda"), random(CLASSES, _HIDDEN).requires_grad_()]

    others: Peers = {"aten": F.embedding, "compile": torch.compile(F.embedding, dynamic=False)}
    liger = "liger_kernel.ops.experimental.embedding:LigerEmbeddingFunction.apply"
    others |= optional("liger", liger, lambda function, indices, weight: function(weight, indices))
    least = (3 * count + CLASSES) * _HIDDEN * _BYTES
    return Workload(f"embedding {count} of {CLASSES}x{_HIDDEN}", inputs, llm.embedding, F.embedding, others, least, 1.0)


def tvd(rows: int) -> Workload:
    def inputs() -> list[Tensor]:
        return [random(rows, CLASSES).softmax(1).requires_grad_(), random(rows, CLASSES).softmax(1)]

    others, least = peers(_plain_tvd, "tvd", None, "batchmean"), 3 * rows * CLASSES * _BYTES
    return Workload(f"tvd {rows}x{CLASSES}", inputs, llm.tvd, _plain_tvd, others, least, 1.3, eager_only=("liger",))
