"""edge_softmax and segment_softmax: one pass for each node's maximum and sum, and one to divide, in edge order."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Profile
from opdock.simt.graph.formulas import Sizes, message
from opdock.simt.graph.offsets import Offsets
from opdock.simt.graph.steps import AtEdges, AtNodes


@dataclass(frozen=True)
class Plan:
    forward: tuple[AtNodes, AtEdges]
    backward: tuple[AtNodes, AtEdges] | None
    offsets: Offsets | None = None


def _plan(call: Call, profile: Profile, owner: str, nodes: int, *, segments: bool) -> Plan | Refusal:
    out = call.outputs[0]
    sizes = Sizes(nodes, nodes, out.shape[0])
    described = message("copy_lhs", out, None, "eee", out, sizes) if nodes else Refusal("the graph has no nodes")
    if isinstance(described, Refusal):
        return described
    logits, on_edges = described
    on_nodes, totals = (
        on_edges._replace(at=owner, itemsize=4),
        TensorMeta.contiguous((nodes, logits.columns), torch.float32),
    )

    normalised = replace(logits, form="exp(a-b)/g", b=on_nodes, g=on_nodes)
    forward = (
        AtNodes.plan(logits, owner, sizes, totals, profile, "softmax"),
        AtEdges.plan(normalised, on_edges, sizes, out, profile, by_destination=segments),
    )
    if not call.needs_grad:
        return Plan(forward, None)
    centred = replace(logits, form="a*(g-b)", b=on_nodes, g=on_edges)
    backward = (
        AtNodes.plan(replace(logits, form="g*a", g=on_edges), owner, sizes, totals, profile, "weighted"),
        AtEdges.plan(centred, on_edges, sizes, out, profile, by_destination=segments),
    )
    return Plan(forward, backward)


def _forward(
    plan: Plan, logits: Tensor, edges: Tensor | None, grouped: Tensor | None, offsets: Tensor
) -> tuple[Tensor]:
    (reduce, write), logits = plan.forward, logits.contiguous()
    tops, totals, _ = reduce(grouped, offsets, logits)
    return (write(edges, offsets, logits, tops, totals),)


def _backward(
    plan: Plan, grad_out: Tensor, out: Tensor, edges: Tensor | None, grouped: Tensor | None, offsets: Tensor
) -> tuple[Tensor]:
    assert plan.backward
    (reduce, write), grad_out = plan.backward, grad_out.contiguous()
    means = reduce(grouped, offsets, out, None, grad_out)[0]
    return (write(edges, offsets, out, means, grad_out),)


def plan_edges(call: Call, profile: Profile) -> Plan | Refusal:
    return _plan(call, profile, "v" if call["norm_by"] == "dst" else "u", call["offsets"].shape[0] - 1, segments=False)


def edge_softmax(
    plan: Plan, logits: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor, norm_by: str
) -> tuple[Tensor]:
    return _forward(plan, logits, edges, grouped, offsets)


def edge_softmax_backward(
    plan: Plan, grad_out: Tensor, out: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor
) -> tuple[Tensor]:
    return _backward(plan, grad_out, out, edges, grouped, offsets)


def plan_segments(call: Call, profile: Profile) -> Plan | Refusal:
    segments, count = call["lengths"].shape[0], call["values"].shape[0]
    plan = _plan(call, profile, "v", segments, segments=True)
    return plan if isinstance(plan, Refusal) else replace(plan, offsets=Offsets.plan(segments, count, profile))


def segment_softmax(plan: Plan, lengths: Tensor, values: Tensor) -> tuple[Tensor]:
    assert plan.offsets
    return _forward(plan, values, None, None, plan.offsets(lengths))


def segment_softmax_backward(plan: Plan, grad_out: Tensor, out: Tensor, lengths: Tensor) -> tuple[Tensor]:
    assert plan.offsets
    return _backward(plan, grad_out, out, None, None, plan.offsets(lengths))
