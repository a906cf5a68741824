"""moe.gather and moe.scatter. Each is the other's gradient."""

from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_tpu import bridge, steps
from opdock_tpu.bridge import as_ids
from opdock_tpu.plans import GatherScatterPlan


def plan_gather(gather: steps.PlanGather, scatter: steps.PlanScatter, call: Call, chip: Chip) -> GatherScatterPlan:
    (access,) = call.accesses
    both = gather(access, chip), scatter(steps.transposed(access), chip) if call.needs_grad else None
    return GatherScatterPlan(chip["device_kind"], *both, None, call["bins"].numel, call["top_k"])


def plan_scatter(scatter: steps.PlanScatter, call: Call, chip: Chip) -> GatherScatterPlan:
    (access,) = call.accesses
    own, back = scatter(access, chip), steps.transposed(access)
    gather = steps.gather(back, chip) if "x" in call.needs_grad else None
    dots = steps.dots(None, back, chip) if "weights" in call.needs_grad else None
    return GatherScatterPlan(chip["device_kind"], gather, own, dots, call["bins"].numel, call["top_k"])


def gather(
    plan: GatherScatterPlan, x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int
) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import gather_scatter

    return bridge.run(gather_scatter.gather, plan, x, as_ids(indices), as_ids(bin_ids), None)


def gather_backward(
    plan: GatherScatterPlan, grad_out: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor
) -> tuple[Tensor, ...]:
    return scatter(plan, grad_out, indices, bin_ids, None, bins, plan.top_k)


def scatter(
    plan: GatherScatterPlan,
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    top_k: int,
) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import gather_scatter

    return bridge.run(gather_scatter.scatter, plan, x, as_ids(indices), as_ids(bin_ids), weights)


def scatter_backward(
    plan: GatherScatterPlan,
    grad_out: Tensor,
    x: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
) -> tuple[Tensor | None, ...]:
    from opdock_tpu.pallas import gather_scatter

    tensors = grad_out, x if plan.dots else None, as_ids(indices), as_ids(bin_ids), weights
    return bridge.run(gather_scatter.scatter_backward, plan, *tensors, wanted=(bool(plan.gather), bool(plan.dots)))
