"""What the fused attention ops share: their checks, their reference, and what a kernel takes and returns.

Each op scores every edge for each of H heads, takes a softmax over the edges into each node, and sums their values:

    weights[e] = softmax(scores)[e]                                             [edges, H]
    out[v] = sum of weights[e] * keep[e] / (1 - dropout) * values[e]            [num_dst, H, width]

Forward takes the op's operands and then `keep, by_dst, dst_offsets, by_src, src_offsets, num_src`, the op's one option,
`dropout` and `return_weights`. Operands have any strides. They have one dtype, or mix float32 with one half type.
`keep` is bool [edges, H], or None if `dropout` is 0. With a `dropout` of 1 the factor is 0, not infinite. Data on edges
is in the order of the edge ids. `by_src` and `src_offsets` are there whenever an operand needs a gradient.

Forward returns `(out, weights, stats)`:

- `out` has the dtype of the value on the sources. A node without edges gets 0.
- `weights` is None without `return_weights`. It has the promoted dtype of the operands of the score.
- `stats` is [num_dst, H, 2] in fp32 (fp64 for fp64), and may be None if nothing needs a gradient. It holds the largest
  score into a node, and the log of the sum of exp(score - largest). Both are 0 for a node without edges.

Backward takes `grad_out`, `grad_weights` (None without `return_weights`), and by name any tensor argument and `stats`.
`out` is not saved. It computes the scores again, and returns a gradient for each operand, in order, from

    grad_values[e] = weights[e] * keep[e] / (1 - dropout) * grad_out[v]
    pull[e] = keep[e] / (1 - dropout) * (grad_out[v] . values[e]) + grad_weights[e]
    grad_scores[e] = weights[e] * (pull[e] - sum of weights * pull over the edges into v)

A score of -inf has a weight of 0. A NaN or +inf score, or scores that are all -inf, make that node's head NaN.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_floating, working_dtype
from opdock.ops.graph.csr import DST, SRC, check_grouping, require_grouping
from opdock.ops.graph.edge_chunks import EdgeChunks, Operand, Target, Term
from opdock.ops.graph.edge_softmax import softmax_gradient
from opdock.ops.graph.messages import Message
from opdock.ops.graph.structure import Graph, grouped, grouped_for_gradient
from opdock.ops.indices import check_shape
from opdock.plugin import Call, RowAccess, TensorMeta, Tolerance
from opdock.runtime.base import torch_private

Results = tuple[Tensor, Tensor | None]
# The gradients of a node's scores add up to 0, so sums of them cancel. Autograd in fp32 is up to 100 units off there.
_TOLERANCE = Tolerance(half=2, full=256)


@dataclass(frozen=True)
class Operands:
    """An op's floating-point arguments, from which its checks and the shapes of its results follow."""

    shapes: Mapping[str, tuple[str, ...]]  # "u", "v" and "e" are the graph's sizes; another name's first use sets it
    value: str
    scored: tuple[str, ...]
    option: str

    def check(self, call: Call) -> None:
        check_grouping(call, "by_dst", "dst_offsets", "edges", None, True)
        sizes = {"u": call["num_src"], "v": call["dst_offsets"].shape[0] - 1, "e": call["by_dst"].shape[1]}
        given = [name for name in self.shapes if call[name] is not None]
        check_floating(call, *given)
        for place, name in enumerate(given):
            check_shape(call, name, *[sizes.get(dim, dim) for dim in self.shapes[name]])
            sizes |= zip(self.shapes[name], call[name].shape, strict=True)
            for other in given[:place]:
                _check_mixes(call, name, other)
        if call[self.option] is not None and not math.isfinite(call[self.option]):
            raise call.error(self.option, f"is {call[self.option]}", "a finite number")
        if not 0 <= call["dropout"] <= 1:
            raise call.error("dropout", f"is {call['dropout']}", "a probability, from 0 to 1")
        if call["keep"] is not None:
            check_shape(call, "keep", sizes["e"], sizes["heads"])
        elif call["dropout"]:
            raise call.error("keep", "is None", "a tensor, as `dropout` is not 0", TypeError)
        check_grouping(call, "by_src", "src_offsets", sizes["e"], sizes["u"], bool(call.needs_grad))

    def out(self, call: Call) -> TensorMeta:
        value = call[self.value]
        return TensorMeta.contiguous((call["dst_offsets"].shape[0] - 1, *value.shape[1:]), value.dtype)

    def weights(self, call: Call) -> TensorMeta | None:
        if not call["return_weights"]:
            return None
        dtype = promoted([call[name] for name in self.scored])
        return TensorMeta.contiguous((call["by_dst"].shape[1], call[self.value].shape[1]), dtype)

    def stats(self, call: Call) -> TensorMeta:
        return TensorMeta.contiguous((*self.out(call).shape[:2], 2), working_dtype(call.dtype))

    def describe(self, call: Call) -> list[RowAccess]:
        count, out = call["by_dst"].shape[1], self.out(call)
        tables = [call[name] for name, dims in self.shapes.items() if dims[0] != "heads" and call[name] is not None]
        reads = [RowAccess("gather", meta.shape[0], math.prod(meta.shape[1:]), count, meta.dtype) for meta in tables]
        return [*reads, RowAccess("scatter", out.shape[0], math.prod(out.shape[1:]), count, out.dtype, "sum", "sorted")]

    def declaration(self) -> dict[str, Any]:
        """Keywords for `define_op`."""
        return {
            "check": self.check,
            "check_indices": _check_indices,
            "argument_dtypes": {"keep": [torch.bool]},
            "outputs": {"out": self.out, "weights": self.weights},
            "residuals": {"stats": self.stats},
            "describe": self.describe,
            "differentiable": list(self.shapes),
            "tolerance": _TOLERANCE,
        }


def _check_mixes(call: Call, name: str, other: str) -> None:
    dtypes = {call[name].dtype, call[other].dtype}
    if len(dtypes) > 1 and (torch.float32 not in dtypes or torch.float64 in dtypes):
        expected = f"{call[other].dtype}, as `{other}` has; only float32 mixes with a half type"
        raise call.error(name, f"has dtype {call[name].dtype}", expected, TypeError)


def _check_indices(call: Call, *arguments: Any) -> None:
    given = dict(zip(call.args, arguments, strict=True))
    require_grouping(call, "by_dst", given["by_dst"], given["dst_offsets"], call["num_src"])
    require_grouping(call, "by_src", given["by_src"], given["src_offsets"], given["dst_offsets"].shape[0] - 1)


def promoted(tensors: Sequence[Any]) -> torch.dtype:
    dtype: torch.dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors if tensor is not None])
    return dtype


def summed(walk: EdgeChunks, part: slice, *operands: tuple[Tensor | None, Target]) -> Tensor:
    """The rows that these edges pick, added from left to right. An operand that is None is left out."""
    return reduce(torch.add, [walk.read(Operand(data, at), part) for data, at in operands if data is not None])


def weighted_sums(walk: EdgeChunks, rows: Tensor, at: Target, weights: Tensor) -> Tensor:
    """For each owner, the sum of [.., H, width] rows times [edges, H] weights, in the working dtype."""
    return walk.checked(Message.of("mul", rows, at, weights[:, :, None], "e").sums(walk))


def outer_products(walk: EdgeChunks, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """For each edge, its destination's row times its weights."""
    message = Message.of("mul", rows, "v", weights[:, :, None], "e")
    return walk.each(lambda part: message.values(walk, part), message.features, dtype)


@dataclass(frozen=True)
class Attention:
    """One call's reference. It holds a few [edges, H] tensors, and features for only a part of the edges at a time."""

    walk: EdgeChunks  # by destination
    score: Term
    scored: Sequence[Tensor | None]  # the operands of the score, the widest first
    value: Tensor
    edge_value: Tensor | None
    keep: Tensor | None
    dropout: float

    def forward(self, return_weights: bool) -> tuple[Tensor, Tensor | None, Tensor]:
        walk, scores, heads = self.walk, self._scores(), self.value.shape[1:2]
        tops = walk.fold(lambda part: walk.read(Operand(scores.detach(), "e"), part), heads, "max")
        powers = self._each(lambda part: (summed(walk, part, (scores, "e")) - summed(walk, part, (tops, "v"))).exp())
        totals = walk.fold(lambda part: walk.read(Operand(powers, "e"), part), heads, "sum")
        weights = self._each(lambda part: summed(walk, part, (powers, "e")) / summed(walk, part, (totals, "v")))
        kept = self._dropped(weights)
        out = weighted_sums(walk, self.value, "u", kept)
        if self.edge_value is not None:
            out = out + weighted_sums(walk, self.edge_value, "e", kept)
        stats = torch.where(walk.degrees(3) > 0, torch.stack([tops, totals.detach().log()], 2), 0)
        return out.to(self.value.dtype), weights.to(promoted(self.scored)) if return_weights else None, stats

    def backward(self, grad_out: Tensor, grad_weights: Tensor | None, stats: Tensor) -> tuple[Tensor, Tensor]:
        """The weights after dropout, and the gradient of the scores."""
        walk, scores = self.walk, self._scores()

        def weight(part: slice) -> Tensor:
            top, log_sum = walk.read(Operand(stats, "v"), part).unbind(2)
            return (walk.read(Operand(scores, "e"), part) - top).exp() / log_sum.exp()

        def pull(part: slice) -> Tensor:
            values = summed(walk, part, (self.value, "u"), (self.edge_value, "e"))
            return (walk.read(Operand(grad_out, "v"), part) * values).sum(2)

        weights, pulls = self._each(weight), self._dropped(self._each(pull, self.value))
        pulls = pulls if grad_weights is None else pulls + grad_weights
        return self._dropped(weights), softmax_gradient(walk, pulls, weights)

    def _scores(self) -> Tensor:
        return self._each(self.score, self.scored[0])

    def _each(self, term: Term, widest: Tensor | None = None) -> Tensor:
        features = self.value.shape[1:2] if widest is None else widest.shape[1:]
        return self.walk.each(term, features, working_dtype(self.value.dtype))

    def _dropped(self, weights: Tensor) -> Tensor:
        if self.keep is None:
            return weights
        return weights * self.keep * (1 / (1 - self.dropout) if self.dropout < 1 else 0)


def gradients(call: Call, **formulas: Callable[[], Tensor]) -> tuple[Tensor | None, ...]:
    """Those that are needed, each in its operand's dtype."""
    return tuple(find().to(call[name].dtype) if name in call.needs_grad else None for name, find in formulas.items())


def graph_arguments(op: str, g: Graph, *operands: Any) -> tuple[Any, ...]:
    return *grouped(op, g, DST), *grouped_for_gradient(g, SRC, *operands), g.num_src


def dropout_mask(g: Graph, dropout: float, scored: Sequence[Any], draw: bool) -> Tensor | None:
    """What `F.dropout` would keep of the weights. None where an argument is bad, which the op then names.

    Without `draw` the generator is left alone, for a call that is only described.
    """
    if not isinstance(dropout, (float, Real)) or not 0 < dropout <= 1:  # float first, as an ABC is slow to ask
        return None
    first, given = scored[0], [tensor for tensor in scored if tensor is not None]
    if not (isinstance(first, Tensor) and first.ndim > 1 and all(isinstance(tensor, Tensor) for tensor in given)):
        return None
    # On a GPU the stream depends on the dtype, and autocast computes a softmax in fp32.
    dtype = promoted(given)
    dtype = working_dtype(dtype) if torch_private.any_autocast() or not dtype.is_floating_point else dtype
    ones = torch.ones(g.num_edges, first.shape[1], dtype=dtype, device=first.device)
    return (F.dropout(ones, float(dropout)) if draw else ones) != 0


def returned(results: Results) -> Any:
    return results[0] if results[1] is None else results
