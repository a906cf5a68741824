"""gat_attention and dot_attention, as a few launches of the two graph kernels. Between them lie [edges, heads] in fp32.

gatv2_attention is not here: its score needs an activation of each feature of each edge, which no term has.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.plugin import Call, Chip, TensorMeta
from opdock_ascend.kernels.graph import edge_softmax
from opdock_ascend.kernels.graph.edge_orders import EdgeOrder
from opdock_ascend.kernels.graph.steps import Steps
from opdock_ascend.kernels.graph.terms import ADD, EXP, LEFT, MUL, Operand, Term

_Results = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Plan:
    scores: Steps  # whose columns are the heads
    values: Steps
    keys: Steps
    option: float  # the slope or the scale
    boost: float  # of the weights that dropout keeps
    weights: TensorMeta | None
    wanted: Mapping[str, torch.dtype]  # the gradients


def plan(call: Call, chip: Chip) -> Plan:
    count, (_, heads, width), dropout = call["by_dst"].shape[1], call["value"].shape, call["dropout"]
    key_width = call["key"].shape[2] if "key" in call.args else width
    option = call["scale" if "key" in call.args else "negative_slope"]
    return Plan(
        Steps.plan(chip, count, 1, heads),
        Steps.plan(chip, count, heads, width),
        Steps.plan(chip, count, heads, key_width),
        key_width**-0.5 if option is None else option,
        1 / (1 - dropout) if dropout < 1 else 0.0,
        call.outputs[1],
        {name: call[name].dtype for name in call.needs_grad},
    )


def _walks(by_dst: Tensor, dst_offsets: Tensor) -> edge_softmax.Walks:
    inward = EdgeOrder.grouped(by_dst, dst_offsets, "v")
    return inward, inward.in_edge_order("u", "v")


def _of_heads(data: Tensor, at: str) -> Operand:
    return Operand(data.float().unsqueeze(1), at)


def _times(rows: Tensor, at: str, weights: Tensor) -> Term:
    return Term(MUL, Operand(rows, at), Operand(weights.unsqueeze(2), "e"))


def _dots(steps: Steps, edges: EdgeOrder, at_dst: Tensor, at_src: Tensor, at_edges: Tensor | None) -> Tensor:
    """`at_dst[v] . (at_src[u] + at_edges[e])` for each edge and head."""

    def with_rows(rows: Tensor, at: str) -> Tensor:
        term = Term(MUL, Operand(at_dst, "v"), Operand(rows, at))
        return steps.each(edges, term, torch.float32, steps.heads, 1).squeeze(2)

    return with_rows(at_src, "u") if at_edges is None else with_rows(at_src, "u") + with_rows(at_edges, "e")


def _sums(
    steps: Steps, inward: EdgeOrder, at_src: Tensor, at_edges: Tensor | None, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    """Of `(at_src[u] + at_edges[e]) * weights[e]` at each destination."""
    if at_edges is None:
        return steps.sums(inward, _times(at_src, "u", weights), dtype)
    first = steps.sums(inward, _times(at_src, "u", weights), torch.float32)
    return first.add_(steps.sums(inward, _times(at_edges, "e", weights), torch.float32)).to(dtype)


def _dropped(plan: Plan, weights: Tensor, keep: Tensor | None) -> Tensor:
    return weights if keep is None else weights * keep * plan.boost


def _attend(
    plan: Plan, walks: edge_softmax.Walks, scores: Tensor, value: Tensor, edge_value: Tensor | None, keep: Tensor | None
) -> _Results:
    weights, tops, totals = edge_softmax.softmax(plan.scores, walks, scores)
    out = _sums(plan.values, walks[0], value, edge_value, _dropped(plan, weights, keep), value.dtype)
    stats = torch.stack([tops, totals.masked_fill(totals == 0, 1).log()], 3).squeeze(1)
    return out, None if plan.weights is None else weights.to(plan.weights.dtype), stats


def _score_gradient(
    plan: Plan,
    walks: edge_softmax.Walks,
    scores: Tensor,
    stats: Tensor,
    pulls: Tensor,
    grad_weights: Tensor | None,
    keep: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The weights after dropout, and the gradient of the scores. `pulls` is that of those weights."""
    tops, log_totals = stats.unbind(2)
    term = Term(EXP, _of_heads(scores, "e"), _of_heads(tops, "v"), _of_heads(log_totals.neg().exp(), "v"))
    weights, pulls = plan.scores.each(walks[1], term, torch.float32, 1, scores.shape[1]), _dropped(plan, pulls, keep)
    weights, pulls = weights.squeeze(1), pulls if grad_weights is None else pulls + grad_weights
    return _dropped(plan, weights, keep), edge_softmax.gradient(plan.scores, walks, pulls, weights)


def _gradients(plan: Plan, **formulas: Callable[[torch.dtype], Tensor]) -> _Results:
    return tuple(find(plan.wanted[name]) if name in plan.wanted else None for name, find in formulas.items())


def _gat_sums(plan: Plan, edges: EdgeOrder, src: Tensor, dst: Tensor, edge: Tensor | None) -> Tensor:
    term = Term(ADD, _of_heads(src, "u"), _of_heads(dst, "v"))
    sums = plan.scores.each(edges, term, torch.float32, 1, src.shape[1]).squeeze(1)
    return sums if edge is None else sums + edge


def gat_attention(
    plan: Plan,
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    edge_score: Tensor | None,
    keep: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    negative_slope: float,
    dropout: float,
    return_weights: bool,
) -> _Results:
    walks = _walks(by_dst, dst_offsets)
    scores = F.leaky_relu(_gat_sums(plan, walks[1], src_score, dst_score, edge_score), plan.option)
    return _attend(plan, walks, scores, value, None, keep)


def gat_attention_backward(
    plan: Plan,
    grad_out: Tensor,
    grad_weights: Tensor | None,
    value: Tensor,
    src_score: Tensor,
    dst_score: Tensor,
    edge_score: Tensor | None,
    keep: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    stats: Tensor,
) -> _Results:
    walks, outward = _walks(by_dst, dst_offsets), EdgeOrder.grouped(by_src, src_offsets, "u")
    sums = _gat_sums(plan, walks[1], src_score, dst_score, edge_score)
    pulls = _dots(plan.values, walks[1], grad_out, value, None)
    kept, grad = _score_gradient(plan, walks, F.leaky_relu(sums, plan.option), stats, pulls, grad_weights, keep)
    grad = torch.where(sums > 0, grad, grad * plan.option)
    each = Term(LEFT, _of_heads(grad, "e"))
    return _gradients(
        plan,
        value=lambda dtype: plan.values.sums(outward, _times(grad_out, "v", kept), dtype),
        src_score=lambda dtype: plan.scores.sums(outward, each, dtype).squeeze(1),
        dst_score=lambda dtype: plan.scores.sums(walks[0], each, dtype).squeeze(1),
        edge_score=grad.to,
    )


def dot_attention(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_key: Tensor | None,
    edge_value: Tensor | None,
    keep: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    num_src: int,
    scale: float | None,
    dropout: float,
    return_weights: bool,
) -> _Results:
    walks = _walks(by_dst, dst_offsets)
    return _attend(plan, walks, _dots(plan.keys, walks[1], query, key, edge_key) * plan.option, value, edge_value, keep)


def dot_attention_backward(
    plan: Plan,
    grad_out: Tensor,
    grad_weights: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_key: Tensor | None,
    edge_value: Tensor | None,
    keep: Tensor | None,
    by_dst: Tensor,
    dst_offsets: Tensor,
    by_src: Tensor | None,
    src_offsets: Tensor | None,
    stats: Tensor,
) -> _Results:
    walks, outward = _walks(by_dst, dst_offsets), EdgeOrder.grouped(by_src, src_offsets, "u")
    keys, values, (inward, edges) = plan.keys, plan.values, walks
    scores, pulls = _dots(keys, edges, query, key, edge_key), _dots(values, edges, grad_out, value, edge_value)
    kept, grad = _score_gradient(plan, walks, scores * plan.option, stats, pulls, grad_weights, keep)
    grad = grad * plan.option
    return _gradients(
        plan,
        query=lambda dtype: _sums(keys, inward, key, edge_key, grad, dtype),
        key=lambda dtype: keys.sums(outward, _times(query, "v", grad), dtype),
        value=lambda dtype: values.sums(outward, _times(grad_out, "v", kept), dtype),
        edge_key=lambda dtype: keys.each(edges, _times(query, "v", grad), dtype, keys.heads, keys.columns),
        edge_value=lambda dtype: values.each(edges, _times(grad_out, "v", kept), dtype, values.heads, values.columns),
    )
