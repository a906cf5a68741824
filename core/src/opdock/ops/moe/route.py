"""route: the stable sort of a router's choices by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from opdock.ops.indices import INTEGERS, check_at_least, check_countable, check_integer, sort_ids
from opdock.ops.moe import index_samples
from opdock.plugin import Call, RowAccess, TensorMeta
from opdock.runtime.base import torch_private
from opdock.runtime.define import define_op


class Routing(NamedTuple):
    """All int32. Assignment `t * top_k + j` is choice j of token t."""

    indices: Tensor  # the assignment at each sorted position
    bin_ids: Tensor  # its expert, or num_experts if it has none on this rank
    counts: Tensor  # assignments per expert
    bins: Tensor  # the end offset of each expert


torch_private.name_for_export(Routing, "opdock.ops.moe.Routing")


def sort_by_expert(expert_ids: Tensor, num_experts: int) -> Routing:
    ids = expert_ids.reshape(-1).long()
    keys = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).int()
    bin_ids, indices = sort_ids(keys, num_experts)
    experts = torch.arange(num_experts, dtype=torch.int32, device=ids.device)
    starts, bins = (torch.searchsorted(bin_ids, experts, right=right).int() for right in (False, True))
    return Routing(indices.int(), bin_ids, bins - starts, bins)


def _check(call: Call) -> None:
    check_integer(call, "expert_ids")
    if call["expert_ids"].ndim not in (1, 2):
        raise call.error(
            "expert_ids", f"has shape {list(call['expert_ids'].shape)}", "[tokens, top_k] or [assignments]"
        )
    check_countable(call, "expert_ids")
    check_at_least(call, "num_experts", 1)


def per_assignment(call: Call) -> TensorMeta:
    return TensorMeta.contiguous([call["expert_ids"].numel], torch.int32)


def _per_expert(call: Call) -> TensorMeta:
    return TensorMeta.contiguous([call["num_experts"]], torch.int32)


def _describe(call: Call) -> list[RowAccess]:
    count = call["expert_ids"].numel
    return [
        RowAccess("scatter", call["num_experts"], 1, count, torch.int32, combine="sum"),
        RowAccess("scatter", count, 1, count, torch.int32, order="unique"),
    ]


@define_op(
    "moe.route",
    check=_check,
    outputs={"indices": per_assignment, "bin_ids": per_assignment, "counts": _per_expert, "bins": _per_expert},
    describe=_describe,
    differentiable=(),
    dtypes=INTEGERS,
    samples=index_samples.route,
    workload=index_samples.route_workload,
)
def route(expert_ids: Tensor, num_experts: int) -> Routing:
    """Sort the assignments by expert, stably. An id outside [0, num_experts) is not counted, and sorts last."""
    return sort_by_expert(expert_ids, num_experts)
