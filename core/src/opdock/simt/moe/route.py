"""route: one pass of the counting sort, with the expert ids as keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdock.ops.moe.route import sort_by_expert
from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Profile, power_of_two
from opdock.simt.moe.counting_sort import Pass, plan_pass

MAX_EXPERTS = 2048  # each warp keeps a count for every expert in its registers
# Counting takes time in proportion to the assignments times the bins. Past these, torch's sort wins on an H100.
_FREE_BINS, _MOST_COUNTING = 256, 2**30


@dataclass(frozen=True)
class Router:
    sort: Pass
    assignments: int
    experts: int
    with_rows: bool

    def __call__(self, expert_ids: Tensor) -> tuple[Tensor, Any, Any, Tensor, Any]:
        """`indices, bin_ids, counts, bins, rows`. With `rows`, `bin_ids` and `counts` are None; otherwise it is.

        `rows` holds each assignment's sorted position, or -1 if its expert is not on this rank.
        """
        indices = expert_ids.new_empty(self.assignments, dtype=torch.int32)
        bins = indices.new_empty(self.experts)
        if self.with_rows:
            outputs: Any = indices, None, None, bins, torch.empty_like(indices)
        else:
            outputs = indices, torch.empty_like(indices), torch.empty_like(bins), bins, None
        self.sort(expert_ids, None, *outputs)
        return outputs  # type: ignore[no-any-return]


def plan_router(ids: TensorMeta, num_experts: int, profile: Profile, *, with_rows: bool) -> Router | Refusal:
    if num_experts > MAX_EXPERTS:
        return Refusal(f"{num_experts} experts are more than the {MAX_EXPERTS} that it can count")
    return Router(plan_pass(ids, num_experts, profile), ids.numel, num_experts, with_rows)


@dataclass(frozen=True)
class TorchSort:
    """The reference's steps, for where they are faster. Refusing instead would make a strict program raise."""


def plan(call: Call, profile: Profile) -> Router | TorchSort | Refusal:
    ids, experts = call["expert_ids"], call["num_experts"]
    if experts <= MAX_EXPERTS and ids.numel * (power_of_two(experts) - _FREE_BINS) > _MOST_COUNTING:
        return TorchSort()
    return plan_router(ids, experts, profile, with_rows=False)


def route(router: Router | TorchSort, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    return router(expert_ids)[:4] if isinstance(router, Router) else tuple(sort_by_expert(expert_ids, num_experts))
