"""sddmm."""

from dataclasses import dataclass

from torch import Tensor

from opdock.plugin import Call, Chip, Refusal, TensorMeta
from opdock_ascend.kernels.graph.edge_orders import EdgeOrder
from opdock_ascend.kernels.graph.steps import Steps
from opdock_ascend.kernels.graph.terms import Features, Operand, Term, features_of, operand


@dataclass(frozen=True)
class Plan:
    steps: Steps
    features: list[Features]  # of lhs and rhs
    result: Features
    out: TensorMeta
    op: str
    targets: str
    wanted: tuple[bool, bool]


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    op, out = call["op"], call.outputs[0]
    features = features_of(op, call["lhs"], call["rhs"])
    if isinstance(features, Refusal):
        return features
    heads, columns = map(max, *features)
    steps, result = (
        Steps.plan(chip, out.shape[0], heads, columns, call.accesses),
        (heads, 1 if op == "dot" else columns),
    )
    wanted = "lhs" in call.needs_grad, "rhs" in call.needs_grad
    return Plan(steps, features, result, out, op, call["lhs_target"] + call["rhs_target"], wanted)


def _operands(plan: Plan, lhs: Tensor | None, rhs: Tensor | None) -> list[Operand | None]:
    return list(map(operand, (lhs, rhs), plan.features, plan.targets))


def forward(
    plan: Plan,
    lhs: Tensor | None,
    rhs: Tensor | None,
    edges: Tensor,
    by_dst: Tensor | None,
    dst_offsets: Tensor | None,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    num_dst: int,
    op: str,
    lhs_target: str,
    rhs_target: str,
) -> tuple[Tensor]:
    term = Term.of(op, *_operands(plan, lhs, rhs))
    return (plan.steps.each(EdgeOrder.by_id(edges), term, plan.out.dtype, *plan.result).view(plan.out.shape),)


def backward(
    plan: Plan,
    grad_out: Tensor,
    lhs: Tensor | None,
    rhs: Tensor | None,
    edges: Tensor,
    by_dst: Tensor | None,
    dst_offsets: Tensor | None,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    operands, groupings = _operands(plan, lhs, rhs), {"u": (by_src, src_offsets), "v": (by_dst, dst_offsets)}
    message, grad = Term.of(plan.op, *operands), Operand(grad_out.reshape(-1, *plan.result), "e")

    def gradient(side: int, like: Tensor | None) -> Tensor | None:
        own = operands[side]
        if not plan.wanted[side] or own is None or like is None:
            return None
        walk = EdgeOrder.by_id(edges) if own.at == "e" else EdgeOrder.grouped(*groupings[own.at], own.at)
        return plan.steps.gradient(walk, message.gradient(side, grad), own).view(like.shape)

    return gradient(0, lhs), gradient(1, rhs)
