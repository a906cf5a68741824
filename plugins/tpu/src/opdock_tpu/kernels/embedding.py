"""embedding: a gather, whose gradient is a scatter."""

from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_tpu import bridge, steps
from opdock_tpu.plans import EmbeddingPlan


def plan(gather: steps.PlanGather, scatter: steps.PlanScatter, call: Call, chip: Chip) -> EmbeddingPlan:
    (access,), padding = call.accesses, call["padding_idx"]
    both = gather(access, chip), scatter(steps.transposed(access), chip) if call.needs_grad else None
    return EmbeddingPlan(chip["device_kind"], *both, access.rows, None if padding is None else padding % access.rows)


def forward(plan: EmbeddingPlan, indices: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import embedding

    return bridge.run(embedding.forward, plan, bridge.as_ids(indices), weight)


def backward(plan: EmbeddingPlan, grad_out: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    from opdock_tpu.pallas import embedding

    return bridge.run(embedding.backward, plan, grad_out, bridge.as_ids(indices))
