"""opdock's forms of PyG's `scatter`, `softmax` and `spmm`, and how a method comes to call them.

The method's own code runs, over globals in which those names lead here. PyG's modules and the user's are not changed.
"""

import dis
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, cast

import torch
import torch_geometric
from torch import Tensor, nn

from opdock.integrations.pyg import coverage, cutoffs, originals, small
from opdock.ops import graph as ops
from opdock.ops.graph.edge_index import Edges, Layout, apply
from opdock.runtime.base import torch_private

_REDUCERS: dict[Any, Any] = {"add": "sum", "amax": "max", "amin": "min"} | {r: r for r in coverage.REDUCERS.values()}
# Code that does these would notice that its globals are not its module's.
_WRITES_GLOBALS = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_NAME")
_READS_GLOBALS = frozenset({"globals", "eval", "exec"})
_STARTS_AN_ARGUMENT = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_GUESSED_WIDTH = 256


def scatter(
    module: Any, src: Any, index: Any, dim: Any = 0, dim_size: Any = None, reduce: Any = "sum"
) -> Tensor | None:
    if reduce not in _REDUCERS or (edges := _grouping(module, "scatter", src, index, dim)) is None:
        return None
    layout = _layout(edges, dim_size)
    return layout and apply(lambda g: ops.spmm(g, "copy_rhs", _REDUCERS[reduce], w=src, ties="split"), edges, layout)


def softmax(
    module: Any, src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: Any = 0
) -> Tensor | None:
    if (edges := _grouping(module, "softmax", src, index, dim)) is None:
        return None
    if ptr is not None:  # PyG then reads that, and not the index
        ptr = _plain(ptr)
        if not coverage.is_ids(ptr) or ptr.ndim != 1 or ptr.device != src.device:
            return None
        edges, num_nodes = Edges((ptr, *edges.ids), ptr.untyped_storage(), 0), len(ptr) - 1
    if (layout := _layout(edges, num_nodes)) is None:
        return None
    logits = src.to(softmax_dtype(src, src.dtype))
    weights = apply(lambda graph: ops.edge_softmax(graph, logits), edges, layout)
    return weights.clone() if weights.requires_grad else weights  # backward reads them, and the caller may write


def softmax_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Of PyG's softmax of logits with that dtype. Some devices' autocast takes an exponential in fp32."""
    return like.new_empty(0, dtype=dtype).exp().dtype if dtype.itemsize < 4 else dtype


def spmm(module: Any, src: Any, other: Any, reduce: Any = "sum") -> Tensor | None:
    edges, reduce = coverage.entries_of(src), _REDUCERS.get(reduce) if reduce not in ("amax", "amin") else None
    if edges is None or reduce is None or not coverage.is_rows(other, edges) or torch_private.any_autocast():
        return None
    if other.ndim != 2 or other.shape[0] != src.shape[1] or other.dtype != src.dtype:
        return None
    if reduce != "sum" and (src.layout != torch.sparse_csr or (reduce == "mean" and src.requires_grad)):
        return None
    if cutoffs.is_slower(module, "messages", other, coverage.count_of(edges), other.shape[1]):
        return None
    layout = Layout(src.shape[1], src.shape[0], src.layout != torch.sparse_csc, False)
    weight = src.values()[:, None]
    return apply(lambda graph: ops.spmm(graph, "mul", reduce, other, weight), edges, layout)


def _plain(ids: Any) -> Any:
    return ids.as_tensor() if type(ids) is torch_geometric.Index else ids


def _grouping(module: Any, work: cutoffs.Work, src: Any, index: Any, dim: Any) -> Edges | None:
    """The index is a new view on every call, so its graph is kept with its memory."""
    index = _plain(index)
    if not coverage.is_ids(index) or index.ndim != 1 or not coverage.is_rows(src, Edges((index,), None)):
        return None
    if dim not in (0, -src.ndim) or src.shape[0] != index.shape[0]:
        return None
    return None if is_slower(module, work, src) else Edges((index,), index.untyped_storage(), 0)


def is_slower(module: Any, work: cutoffs.Work, src: Any) -> bool:
    """Also for what is not a tensor with rows, and under a tracer, where a size is no int."""
    shape = src.shape if type(src) in (Tensor, nn.Parameter) else ()
    if not shape or type(shape[0]) is not int or src.is_meta or not src.is_floating_point():
        return True
    return cutoffs.is_slower(module, work, src, shape[0], math.prod(shape[1:]))


def has_small_inputs(module: Any, works: list[cutoffs.Work], values: tuple[Any, ...]) -> bool:
    """Whether a method's arguments are features and ids, too few for these utilities to be worth replacing.

    What it will give them is not known yet, so each id stands for a wide row.
    """
    like, rows = None, 0
    for value in values:
        if type(value) is not Tensor:
            continue
        if value.is_floating_point():
            like = value if like is None else like
        elif type(count := value.numel()) is not int:  # under a tracer
            return False
        elif count > rows:
            rows = count
    if like is None or not rows:
        return False
    rows = max(rows, like.numel() // _GUESSED_WIDTH)
    for work in works:
        if not cutoffs.is_small(module, work, like, rows, _GUESSED_WIDTH):
            is_covered = not like.is_meta and coverage.is_on(module)
            if not (is_covered and cutoffs.is_slower(module, work, like, rows, _GUESSED_WIDTH)):
                return False
    return True


def _layout(edges: Edges, size: Any) -> Layout | None:
    size = int(edges.ids[0].max()) + 1 if size is None else size
    return Layout(size, size, True, False) if type(size) is int and size > 0 else None


REPLACEMENTS: dict[str, Callable[..., Tensor | None]] = {"scatter": scatter, "softmax": softmax, "spmm": spmm}


def utility_named(value: Any) -> str:
    """Which of PyG's functions this is, or an empty string."""
    if type(value) is FunctionType:
        for name, watch in originals.utilities.items():
            if value is watch.others[0].function:
                return name
    return ""


def replacement(module: Any, name: str, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    out = None
    if coverage.accepted.get(name) and not originals.replaced(None, originals.utilities[name]):
        out = REPLACEMENTS[name](module, *args, **kwargs)
    return stock(*args, **kwargs) if out is None else out


def _small_softmax(*args: Any, **kwargs: Any) -> Any:
    watch = originals.utilities["softmax"]
    out = None if originals.replaced(None, watch) else small.softmax(*args, **kwargs)
    return watch.others[0].function(*args, **kwargs) if out is None else out


class _Globals(dict[str, Any]):
    """Reads another module's globals as they are at the time. Without a module, it is for a small graph."""

    __slots__ = ("called", "module", "real")
    called: frozenset[str]
    module: Any
    real: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        value = self.real[name]
        if type(value) is not FunctionType or name not in self.called or not (utility := utility_named(value)):
            return value
        if self.module is None:
            return _small_softmax if utility == "softmax" else value
        return functools.partial(replacement, self.module, utility, value)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@functools.lru_cache(1024)
def _globals_called_by(code: CodeType) -> frozenset[str]:
    """Not one that it also compares or stores, and none at all for code that must keep its own globals."""
    instructions = [instruction for each in _codes(code) for instruction in dis.get_instructions(each)]
    loads = [(each, after) for each, after in itertools.pairwise(instructions) if each.opname == "LOAD_GLOBAL"]
    names = frozenset(each.argval for each, _ in loads)
    if names & _READS_GLOBALS or any(each.opname in _WRITES_GLOBALS for each in instructions):
        return frozenset()
    if sys.version_info >= (3, 11):  # which marks the load of a callee
        return names - {each.argval for each, _ in loads if "NULL" not in each.argrepr}
    return names - {each.argval for each, after in loads if not after.opname.startswith(_STARTS_AN_ARGUMENT)}


def called_by(function: Any) -> set[str]:
    """The utilities that it calls by a global name."""
    if type(function) is not FunctionType:
        return set()
    return {utility_named(function.__globals__.get(name)) for name in _globals_called_by(function.__code__)} - {""}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(function: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(module, ...)`, with opdock's utilities."""
    return with_utilities(function, module)(module, *args, **kwargs)


def with_utilities(function: Any, module: Any) -> Any:
    """Without a module, only the softmax is opdock's, in its form for a small graph."""
    if type(function) is not FunctionType or not (called := _globals_called_by(function.__code__)):
        return function
    real = function.__globals__
    scope = _Globals(__name__=real.get("__name__"), __builtins__=cast(Any, function).__builtins__)
    scope.called, scope.module, scope.real = called, module, real
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
