"""sddmm."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from opdock.plugin import Call, Chip, Kernel, Refusal
from opdock_cpu.graph import terms
from opdock_cpu.graph.terms import EDGE, LHS, OTHER, OWNER, POSITION, RHS, Layout, Operand, Walk
from opdock_cpu.library import allocate

# For the walk that each target owns, where its table has every target.
_ROWS = {
    "e": {"u": 0, "v": 1, "e": POSITION},
    "u": {"u": OWNER, "v": OTHER, "e": EDGE},
    "v": {"u": OTHER, "v": OWNER, "e": EDGE},
}
_WIDE = 32  # features, from which reading one operand in order repays writing the results out of order


class Plan(NamedTuple):
    call: Call
    layout: Layout
    owner: str  # of forward's walk


def plan(call: Call, chip: Chip) -> Plan | Refusal:
    layout = terms.layout(call["lhs"], call["rhs"], is_dot=call["op"] == "dot")
    if isinstance(layout, Refusal):
        return layout
    gathers_twice = {call["lhs_target"], call["rhs_target"]} == {"u", "v"} and call["op"] == "dot"
    if gathers_twice and layout.lhs[0] >= _WIDE and (call["by_dst"] or call["by_src"]):
        return Plan(call, layout, "v" if call["by_dst"] else "u")
    return Plan(call, layout, "e")


def _walk(owner: str, edges: Tensor, by_dst: Any, dst_offsets: Any, by_src: Any, src_offsets: Any) -> Walk:
    if owner == "e":
        return Walk.by_id(edges)
    return Walk.grouped(by_dst, dst_offsets) if owner == "v" else Walk.grouped(by_src, src_offsets)


def _operands(plan: Plan, lhs: Tensor | None, rhs: Tensor | None, rows: Mapping[str, int]) -> tuple[Any, Any]:
    call, layout, _ = plan
    left = None if lhs is None else Operand(lhs, layout.lhs, rows[call["lhs_target"]])
    return left, None if rhs is None else Operand(rhs, layout.rhs, rows[call["rhs_target"]])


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
    call, layout, owner = plan
    formula = terms.message(op, *_operands(plan, lhs, rhs, _ROWS[owner]))
    walk = _walk(owner, edges, by_dst, dst_offsets, by_src, src_offsets)
    return (terms.edge_terms(formula, walk, layout.features, allocate(call.outputs[0]), layout.out),)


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
) -> tuple[Any, ...]:
    call, layout, _ = plan
    gradients, grad_out = tuple(map(allocate, call.gradients)), grad_out.contiguous()
    for side, owner, strides in ((LHS, call["lhs_target"], layout.lhs), (RHS, call["rhs_target"], layout.rhs)):
        if gradients[side] is not None:
            rows, walk = _ROWS[owner], _walk(owner, edges, by_dst, dst_offsets, by_src, src_offsets)
            grad = Operand(grad_out, layout.out, rows["e"])
            formula = terms.gradient(call["op"], side, *_operands(plan, lhs, rhs, rows), grad)
            step = terms.edge_terms if owner == "e" else terms.node_sums
            step(formula, walk, layout.features, gradients[side], strides)
    return gradients


KERNELS = {"graph.sddmm": Kernel(plan, forward, backward, checks_indices=True)}
