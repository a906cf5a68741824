"""edge_softmax and segment_softmax: two reductions at the nodes, and then a term for each edge, all in fp32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdock.plugin import Call, Chip
from opdock_ascend.kernels.graph.edge_orders import EdgeOrder
from opdock_ascend.kernels.graph.steps import Steps
from opdock_ascend.kernels.graph.terms import EXP, LEFT, MUL, SUB, Operand, Term

Walks = tuple[EdgeOrder, EdgeOrder]  # by owner, and in edge order


@dataclass(frozen=True)
class Plan:
    steps: Steps
    end: int  # the row of `edges` that holds the owners


def plan(call: Call, chip: Chip) -> Plan:
    access = call.accesses[-1]
    return Plan(Steps.plan(chip, access.count, 1, access.width, call.accesses), int(call.args.get("norm_by") != "src"))


def _at_edges(values: Tensor) -> Operand:
    return Operand(values.float().reshape(values.shape[0], 1, -1), "e")


def _each(steps: Steps, walk: EdgeOrder, term: Term, like: Tensor) -> Tensor:
    return steps.each(walk, term, like.dtype, 1, steps.columns).view(like.shape)


def softmax(steps: Steps, walks: Walks, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, and each node's largest logit and sum of exponentials below that, which are 0 without edges."""
    values = _at_edges(logits)
    tops = Operand(steps.extremes(walks[0], Term(LEFT, values), torch.float32, "max")[0], "v")
    totals = steps.sums(walks[0], Term(EXP, values, tops), torch.float32)
    return _each(steps, walks[1], Term(EXP, values, tops, Operand(totals.reciprocal(), "v")), logits), tops.data, totals


def gradient(steps: Steps, walks: Walks, grad_out: Tensor, out: Tensor) -> Tensor:
    grad, weights = _at_edges(grad_out), _at_edges(out)
    means = steps.sums(walks[0], Term(MUL, grad, weights), torch.float32)
    totals = steps.sums(walks[0], Term(LEFT, weights), torch.float32)  # 1 only before `out` is rounded
    return _each(
        steps, walks[1], Term(SUB, grad, Operand(means / totals.masked_fill(totals == 0, 1), "v"), weights), out
    )


def _of_edges(plan: Plan, edges: Tensor, grouped: Tensor, offsets: Tensor) -> Walks:
    walk = EdgeOrder.grouped(grouped, offsets, "v")
    return walk, EdgeOrder(walk.count, {"v": edges[plan.end].contiguous()}, "v", walk.offsets)


def edge_softmax(
    plan: Plan, logits: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor, norm_by: str
) -> tuple[Tensor]:
    return softmax(plan.steps, _of_edges(plan, edges, grouped, offsets), logits)[:1]


def edge_softmax_backward(
    plan: Plan, grad_out: Tensor, out: Tensor, edges: Tensor, grouped: Tensor, offsets: Tensor
) -> tuple[Tensor]:
    return (gradient(plan.steps, _of_edges(plan, edges, grouped, offsets), grad_out, out),)


def segment_softmax(plan: Plan, lengths: Tensor, values: Tensor) -> tuple[Tensor]:
    walk = EdgeOrder.segments(lengths, values.shape[0])
    return softmax(plan.steps, (walk, walk), values)[:1]


def segment_softmax_backward(plan: Plan, grad_out: Tensor, out: Tensor, lengths: Tensor) -> tuple[Tensor]:
    walk = EdgeOrder.segments(lengths, out.shape[0])
    return (gradient(plan.steps, (walk, walk), grad_out, out),)
