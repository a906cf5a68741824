"""sddmm."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opdock.plugin import Call, Refusal
from opdock.simt.common.launch import Profile
from opdock.simt.graph.formulas import LHS, RHS, Sizes, message
from opdock.simt.graph.steps import AtEdges, NodeGradient

_WIDE = 32  # features, from which reading each destination's row once outweighs writing out of order


@dataclass(frozen=True)
class Plan:
    forward: AtEdges
    by_destination: bool
    gradients: tuple[tuple[str, AtEdges | NodeGradient] | None, ...]  # each with its operand's target


def plan(call: Call, profile: Profile) -> Plan | Refusal:
    sizes, out = Sizes(call["num_src"], call["num_dst"], call["edges"].shape[1]), call.outputs[0]
    described = message(call["op"], call["lhs"], call["rhs"], (call["lhs_target"], call["rhs_target"], "e"), out, sizes)
    if isinstance(described, Refusal):
        return described
    term, result = described

    def gradient(name: str, side: int) -> tuple[str, AtEdges | NodeGradient] | None:
        own = (term.a, term.b)[side]
        if own is None or name not in call.needs_grad:
            return None
        slope = term.gradient(side, result)
        if own.at == "e":
            return own.at, AtEdges.plan(slope, own, sizes, call[name], profile, by_destination=False)
        return own.at, NodeGradient.plan(slope, own, sizes, call[name], profile)

    wide = any(operand.at == "v" and operand.heads * operand.columns >= _WIDE for operand in term.operands)
    by_destination = wide and call["by_dst"] is not None
    forward = AtEdges.plan(term, result, sizes, out, profile, by_destination=by_destination)
    return Plan(forward, by_destination, (gradient("lhs", LHS), gradient("rhs", RHS)))


def sddmm(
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
    return (plan.forward(by_dst if plan.by_destination else edges, None, lhs, rhs),)


def sddmm_backward(
    plan: Plan,
    grad_out: Tensor,
    lhs: Tensor | None,
    rhs: Tensor | None,
    edges: Tensor,
    by_dst: Tensor | None,
    dst_offsets: Tensor | None,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
) -> tuple[Tensor | None, ...]:
    ids: dict[str, tuple[Any, Any]] = {"u": (by_src, src_offsets), "v": (by_dst, dst_offsets), "e": (edges, None)}
    grad_out = grad_out.contiguous()
    return tuple(entry[1](*ids[entry[0]], lhs, rhs, grad_out) if entry else None for entry in plan.gradients)
