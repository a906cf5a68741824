"""What `install` puts in the place of DGL's kernels. Each takes DGL's own function, then that function's arguments."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opdock.integrations.dgl import extremes, graphs, matmuls, ops
from opdock.integrations.dgl.function import ALL
from opdock.ops import graph
from opdock.ops.graph.messages import used
from opdock.ops.indices import INT32_MAX
from opdock.runtime.base import environment, torch_private
from opdock.runtime.dispatch.function import autocast_operand
from opdock.runtime.kernel_lookup import has_kernel
from opdock.runtime.schema.call import dtype_name
from opdock.runtime.selection import policy

Stock = Callable[..., Any]
_TARGETS: dict[str, Any] = {"src": "u", "dst": "v", "edge": "e"}
# On fewer edges or rows the host's work decides, and DGL's is less. On a CPU, layers 64 wide broke even near here.
_LEAST_ROWS = 2**14
_checkpointed: dict[str, str] = {}
_logged: set[str] = set()


def gspmm(stock: Stock, index: Any, op: Any, reduce: Any, lhs: Any, rhs: Any) -> Any:
    operands = _cast(*used(op, lhs, rhs))
    skips_nan = reduce in extremes.START and not isinstance(index, graphs.GraphIndex)
    # Two operands can make a NaN, as 0 * inf does, so no change to either one keeps it from opdock's kernels.
    is_left_to_dgl = skips_nan and op not in ("copy_lhs", "copy_rhs")
    if is_left_to_dgl or (g := _graph_for("graph.spmm", index, operands)) is None:
        return stock(index, op, reduce, lhs, rhs)
    if skips_nan and g.num_edges:
        return extremes.spmm(g, op, reduce, operands[op == "copy_rhs"])
    out = graph.spmm(g, op, reduce, *operands)
    if reduce not in extremes.START or not g.num_edges:
        return out
    # DGL turns these into zeros later. Until then they keep an edge type without messages from winning across types.
    is_isolated = (g.in_degrees() == 0).view(-1, *[1] * (out.ndim - 1))
    return out.masked_fill(is_isolated, extremes.START[reduce])


def gsddmm(stock: Stock, index: Any, op: Any, lhs: Any, rhs: Any, lhs_target: Any = "u", rhs_target: Any = "v") -> Any:
    operands = _cast(*used(op, lhs, rhs))
    if (g := _graph_for("graph.sddmm", index, operands)) is None:
        return stock(index, op, lhs, rhs, lhs_target, rhs_target)
    left, right = (_TARGETS.get(target, target) for target in (lhs_target, rhs_target))
    return graph.sddmm(g, op, operands[0], operands[1], left, right)


def edge_softmax(stock: Stock, index: Any, logits: Any, eids: Any = ALL, norm_by: Any = "dst") -> Any:
    operands = _cast(logits)
    if (g := _graph_for("graph.edge_softmax", index, operands)) is None:
        return stock(index, logits, eids, norm_by)
    return ops.edge_softmax(g, operands[0], eids, norm_by)


def segment_reduce(stock: Stock, reduce: Any, values: Any, offsets: Tensor) -> Any:
    operands = _cast(values)
    if not graphs.eagerly(_is_for_opdock)("graph.segment_reduce", operands, len(values)):
        return stock(reduce, values, offsets)
    run = extremes.segment_reduce if reduce in extremes.START else graph.segment_reduce
    return run(offsets.diff(), operands[0], reduce)


# With no plugin these are a matmul for each type, as DGL's are. So they need not ask for one.
def segment_mm(stock: Stock, a: Any, b: Any, lengths: Any) -> Any:
    is_covered = _are_floating([a, b]) and isinstance(lengths, Tensor)
    return matmuls.segment_mm(a, b, lengths) if is_covered else stock(a, b, lengths)


def gather_mm(stock: Stock, a: Any, b: Any, idx_a: Any = None, idx_b: Any = None) -> Any:
    is_covered = _are_floating([a, b]) and idx_a is None and isinstance(idx_b, Tensor)
    return matmuls.gather_mm(a, b, idx_b=idx_b) if is_covered else stock(a, b, idx_a, idx_b)


def public_gather_mm(stock: Stock, a: Any, b: Any, *, idx_b: Any) -> Any:
    return gather_mm(lambda *_: stock(a, b, idx_b=idx_b), a, b, None, idx_b)


def get_relation_graph(stock: Stock, index: Any, etype: int) -> Any:
    relation = stock(index, etype)
    graphs.share_conversion(index, int(etype), relation)
    return relation


def copy_to(stock: Stock, index: Any, ctx: Any) -> Any:
    moved = stock(index, ctx)
    graphs.share_conversions(index, moved)
    return moved


def _cast(*operands: Any) -> list[Any]:
    """DGL's kernels follow autocast on CUDA alone."""
    return [autocast_operand(each) if isinstance(each, Tensor) and each.is_cuda else each for each in operands]


def _are_floating(operands: list[Any]) -> bool:
    return bool(operands) and all(isinstance(each, Tensor) and each.is_floating_point() for each in operands)


def _graph_for(op: str, index: Any, operands: list[Any]) -> graph.Graph | None:
    """None where DGL's kernel is to run. It cannot run on opdock's own DGLGraph."""
    if isinstance(index, graphs.GraphIndex):
        return index.structure
    if not graphs.eagerly(_is_for_opdock)(op, operands, index.num_edges(0)) or not graphs.is_convertible(index):
        return None
    return graphs.from_index(index)


def _is_for_opdock(op: str, operands: list[Any], rows: int) -> bool:
    """DGL's kernels mostly beat the references, and any kernel on few rows. A user's choice overrides both."""
    given = [each for each in operands if each is not None]
    if not _are_floating(given) or rows >= INT32_MAX:
        return False
    text, device, dtype = _policy_for(op), given[0].device.type, given[0].dtype
    chosen = policy.Policy.decode(text)
    if chosen.strict or chosen.backend_for(op) != policy.AUTO:
        return True
    if rows < _LEAST_ROWS:
        if op not in _logged and environment.log.isEnabledFor(logging.INFO):
            _logged.add(op)
            environment.log.info("DGL's own kernel runs for %s: it is faster below %d edges or rows", op, _LEAST_ROWS)
        return False
    if has_kernel(op, device, dtype, text):
        return True
    why = f"no plugin has {op} for {dtype_name(dtype)} on {device}"
    environment.warn_once(why, f"DGL's own kernel runs: {why}")
    return False


def _policy_for(op: str) -> str:
    """A checkpoint must take the same path when backward runs it again, where `use` may not reach."""
    text = policy.current()
    if torch_private.may_hook_saved_tensors():
        if torch_private.in_backward():
            return _checkpointed.get(op, text)
        _checkpointed[op] = text
    return text
