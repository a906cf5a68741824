"""gat_attention, gatv2_attention and dot_attention."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.plugin import Call, Kernel, TensorMeta
from opdock_cpu.graph import terms
from opdock_cpu.graph.terms import EDGE, OTHER, OWNER, POSITION, Features, Operand, Strides, Walk, fields_of
from opdock_cpu.library import allocate, dense, empty, run

Places = Mapping[str, int]  # the row of a walk's table for the source "u", the destination "v" and the edge "e"
_INWARD: Places = {"u": OTHER, "v": OWNER, "e": EDGE}
_OUTWARD: Places = {"u": OWNER, "v": OTHER, "e": EDGE}
_GAT, _GATV2, _DOT = range(3)  # as Kind in attention.cpp


class Operands(NamedTuple):
    """Of any of the three ops. The first three are scored, and the last two make the value."""

    kind: int
    src: Tensor
    dst: Tensor
    edge: Tensor | None
    att: Tensor | None
    value: Tensor
    edge_value: Tensor | None = None

    def alike(self) -> "Operands":
        """The kernels take one dtype for all that is [rows, heads, width], and `att` in fp32."""
        tensors: list[Any] = [*self._replace(att=None if self.att is None else self.att.float())[1:]]
        if len({t.dtype for t in tensors if t is not None and t.ndim == 3}) > 1:
            tensors = [None if t is None else t.float() for t in tensors]
        return Operands(self.kind, *tensors)


def _strides(tensor: Tensor) -> Strides:
    """Of [rows, heads, width], or of [rows, heads] as a factor for each head."""
    return (tensor.shape[1], 1, 0) if tensor.ndim == 2 else (tensor.shape[1] * tensor.shape[2], tensor.shape[2], 1)


def _operand(tensor: Tensor | None, at: int) -> Operand | None:
    return None if tensor is None else Operand(tensor, _strides(tensor), at)


def _scoring(call: Call, operands: Operands, places: Places) -> tuple[Any, ...]:
    kind, src, dst, edge, att, *_ = operands
    width = 1 if kind == _GAT else src.shape[2]
    option = call["negative_slope"] if kind != _DOT else width**-0.5 if call["scale"] is None else call["scale"]
    scored = _operand(src, places["u"]), _operand(dst, places["v"]), _operand(edge, places["e"])
    return kind, src.shape[1], width, option, *fields_of(scored), dense(att)


def _inward(call: Call, operands: Operands, keep: Tensor | None, walk: Walk) -> tuple[Any, ...]:
    """A `Scoring`, `Values` and the walk."""
    values = fields_of((_operand(operands.value, OTHER), _operand(operands.edge_value, EDGE)))
    kept_factor = 1 / (1 - call["dropout"]) if call["dropout"] < 1 else 0
    return *_scoring(call, operands, _INWARD), operands.value.shape[2], *values, dense(keep), kept_factor, *walk


def _forward(call: Call, operands: Operands, keep: Tensor | None, by_dst: Tensor, dst_offsets: Tensor) -> Any:
    out, stats, wanted = allocate(call.outputs[0]), allocate(call.residuals[0]), call.outputs[1]
    weights = wanted and empty(wanted.shape, torch.float32)
    run("attend", *_inward(call, operands, keep, Walk.grouped(by_dst, dst_offsets)), out, weights, stats)
    return out, wanted and weights.to(wanted.dtype), stats


class _Backward:
    """Holds the weights after dropout and the scores' gradient, from which each operand's gradient follows."""

    def __init__(
        self, call: Call, operands: Operands, grad_out: Tensor, grad_weights: Tensor | None, *saved: Any
    ) -> None:
        keep, by_dst, dst_offsets, by_src, src_offsets, stats = saved
        self.call, self.operands, self.grad_out = call, operands, grad_out.to(operands.value.dtype).contiguous()
        self.inward, self.outward = Walk.grouped(by_dst, dst_offsets), Walk.grouped(by_src, src_offsets)
        self.kept, self.grad_scores = (empty((self.inward.size, grad_out.shape[1]), torch.float32) for _ in range(2))
        at_nodes = fields_of((_operand(self.grad_out, OWNER), _operand(stats, OWNER)))
        results = dense(grad_weights), self.kept, self.grad_scores
        run("attend_backward", *_inward(call, operands, keep, self.inward), *at_nodes, *results)

    def of_value(self, meta: TensorMeta | None) -> Tensor | None:
        return _weighted_sums(meta, self.outward, self.grad_out, OTHER, self.kept)

    def of_node_score(self, meta: TensorMeta | None, walk: Walk) -> Tensor | None:
        if meta is None:
            return None
        heads = meta.shape[1]
        formula = terms.message("copy_lhs", Operand(self.grad_scores, (heads, 0, 1), EDGE), None)
        return terms.node_sums(formula, walk, Features(1, heads), allocate(meta), (heads, 0, 1))

    def of_edge_rows(self, meta: TensorMeta | None, rows: Tensor, factors: Tensor) -> Tensor | None:
        """Each edge gets its destination's row, times its factors."""
        if meta is None:
            return None
        formula = terms.message("mul", _operand(rows, OWNER), _operand(factors, EDGE))
        return terms.edge_terms(formula, self.inward, Features(*meta.shape[1:]), allocate(meta), _strides(rows))

    def of_gatv2(self, name: str, meta: TensorMeta | None) -> Tensor | None:
        if meta is None:
            return None
        walk, places = (self.outward, _OUTWARD) if name == "src" else (self.inward, _INWARD)
        if name == "att":  # one owner has every edge
            walk = walk._replace(offsets=torch.tensor([0, walk.size], dtype=torch.int32, device="cpu"), owners=1)
        grad = allocate(meta)
        out = Operand(grad, _strides(self.grad_out), EDGE if name == "edge" else POSITION)
        given = _operand(self.grad_scores, EDGE), _operand(self.kept, EDGE), _operand(self.grad_out, places["v"]), out
        which = ("src", "dst", "att", "edge").index(name)
        run("gatv2_gradient", which, *_scoring(self.call, self.operands, places), *walk, *fields_of(given))
        return out.data


def _weighted_sums(meta: TensorMeta | None, walk: Walk, rows: Tensor, at: int, factors: Tensor) -> Tensor | None:
    if meta is None:
        return None
    formula = terms.message("mul", _operand(rows, at), _operand(factors, EDGE))
    return terms.node_sums(formula, walk, Features(*meta.shape[1:]), allocate(meta), _strides(rows))


def _gat_gradients(back: _Backward) -> tuple[Tensor | None, ...]:
    value, src_score, dst_score, edge_score = back.call.gradients
    on_nodes = back.of_node_score(src_score, back.outward), back.of_node_score(dst_score, back.inward)
    return back.of_value(value), *on_nodes, edge_score and back.grad_scores.to(edge_score.dtype)


def _gatv2_gradients(back: _Backward) -> tuple[Tensor | None, ...]:
    return tuple(map(back.of_gatv2, ("src", "dst", "att", "edge"), back.call.gradients))


def _dot_gradients(back: _Backward) -> tuple[Tensor | None, ...]:
    (query, key, value, edge_key, edge_value), operands = back.call.gradients, back.operands
    if query is None or operands.edge is None:
        grad_query = _weighted_sums(query, back.inward, operands.src, OTHER, back.grad_scores)
    else:
        wide = TensorMeta.contiguous(query.shape, torch.float32)
        total: Any = _weighted_sums(wide, back.inward, operands.src, OTHER, back.grad_scores)
        total += _weighted_sums(wide, back.inward, operands.edge, EDGE, back.grad_scores)
        grad_query = total.to(query.dtype)
    return (
        grad_query,
        _weighted_sums(key, back.outward, operands.dst, OTHER, back.grad_scores),
        back.of_value(value),
        back.of_edge_rows(edge_key, operands.dst, back.grad_scores),
        back.of_edge_rows(edge_value, back.grad_out, back.kept),
    )


def _kernel(
    names: Sequence[str], option: str, operands: Callable[..., Operands], gradients: Callable[[_Backward], Any]
) -> Kernel:
    """The three ops differ only in their operands' `names` and their one `option`. Core reads the signatures."""
    count, graph = len(names), ("keep", "by_dst", "dst_offsets", "by_src", "src_offsets")

    def forward(call: Call, *arguments: Any) -> Any:
        return _forward(call, operands(*arguments[:count]).alike(), *arguments[count : count + 3])

    def backward(call: Call, grad_out: Tensor, grad_weights: Tensor | None, *saved: Any) -> Any:
        return gradients(_Backward(call, operands(*saved[:count]).alike(), grad_out, grad_weights, *saved[count:]))

    for function, taken in (
        (forward, (*names, *graph, "num_src", option, "dropout", "return_weights")),
        (backward, ("grad_out", "grad_weights", *names, *graph, "stats")),
    ):
        parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("call", *taken)]
        vars(function)["__signature__"] = Signature(parameters)
    return Kernel(lambda call, chip: call, forward, backward, checks_indices=True)


KERNELS = {
    "graph.gat_attention": _kernel(
        ("value", "src_score", "dst_score", "edge_score"),
        "negative_slope",
        lambda value, src, dst, edge: Operands(_GAT, src, dst, edge, None, value),
        _gat_gradients,
    ),
    "graph.gatv2_attention": _kernel(
        ("src", "dst", "att", "edge"),
        "negative_slope",
        lambda src, dst, att, edge: Operands(_GATV2, src, dst, edge, att, src),
        _gatv2_gradients,
    ),
    "graph.dot_attention": _kernel(
        ("query", "key", "value", "edge_key", "edge_value"),
        "scale",
        lambda query, key, value, edge_key, edge_value: Operands(_DOT, key, query, edge_key, None, value, edge_value),
        _dot_gradients,
    ),
}
