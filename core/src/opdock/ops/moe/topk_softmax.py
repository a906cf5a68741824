"""topk_softmax: a router's choice of experts, their weights, and how many tokens each gets."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.ops.floats import check_floating, widen, working_dtype
from opdock.ops.indices import check_countable
from opdock.plugin import Call, TensorMeta
from opdock.runtime.define import define_op


def _check(call: Call) -> None:
    check_floating(call, "logits")
    if call["logits"].ndim == 0:
        raise call.error("logits", "has no dimensions", "shape [..., experts]")
    if not 1 <= call["top_k"] <= (experts := call["logits"].shape[-1]):
        raise call.error("top_k", f"is {call['top_k']}", f"1 to {experts}, the number of experts")
    if call["count"]:
        check_countable(call, "logits")


def _chosen(call: Call, dtype: torch.dtype) -> TensorMeta:
    return TensorMeta.contiguous((*call["logits"].shape[:-1], call["top_k"]), dtype)


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "plain", {"logits": make(9, 16), "top_k": 4}
    yield "normalised", {"logits": make(2, 70, 128), "top_k": 8, "normalize": True, "count": True}
    yield "ties", {"logits": make(11, 60).round(), "top_k": 6, "normalize": True}
    yield "all of an odd number", {"logits": make(7, 5).T * 8, "top_k": 7, "count": True}
    yield "masked", {"logits": make(3, 8).index_fill(1, torch.arange(1, 7), -torch.inf), "top_k": 3}
    yield "one token", {"logits": make(300), "top_k": 1}
    yield "no tokens", {"logits": make(0, 4), "top_k": 2, "count": True}


@define_op(
    "moe.topk_softmax",
    check=_check,
    outputs={
        "weights": lambda call: _chosen(call, working_dtype(call.dtype)),
        "expert_ids": lambda call: _chosen(call, torch.int64),
        "counts": lambda call: TensorMeta.contiguous(call["logits"].shape[-1:], torch.int32) if call["count"] else None,
    },
    non_differentiable=["expert_ids", "counts"],
    saves=["logits"],
    samples=_samples,
    workload=lambda make, rows, width=128: {"logits": make(rows, width), "top_k": min(width, 8), "normalize": True},
)
def topk_softmax(
    logits: Tensor, top_k: int, *, normalize: bool = False, count: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `top_k` largest of `softmax(logits)` in fp32 (fp64 for fp64), in descending order, and their indices.

    Of equal logits, the first comes first. With `normalize`, each token's weights are divided by their sum.
    With `count`, the third result is the number of tokens that chose each expert, in int32.
    """
    wide = widen(logits)
    ids = wide.detach().sort(dim=-1, descending=True, stable=True).indices.narrow_copy(-1, 0, top_k)
    weights = wide.gather(-1, ids).softmax(-1) if normalize else wide.softmax(-1).gather(-1, ids)
    if not count:
        return weights, ids, None
    is_chosen = torch.zeros_like(wide, dtype=torch.bool).scatter(-1, ids, True)
    return weights, ids, is_chosen.reshape(-1, logits.shape[-1]).sum(0, dtype=torch.int32)
