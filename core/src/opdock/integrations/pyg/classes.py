"""The patched subclasses of layers and aggregations."""

import functools
import inspect
import logging
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch_geometric.nn import Aggregation, MessagePassing

from opdock.integrations import patching, wrappers
from opdock.integrations.pyg import acceptance, coverage, cutoffs, known, linear, originals, propagate, small, utilities
from opdock.runtime.base.environment import log

Restore = Callable[[Any], nn.Module]
_OPS = {"scatter": "graph.spmm", "softmax": "graph.edge_softmax", "spmm": "graph.spmm"}
_ON_IDS: tuple[cutoffs.Work, ...] = ("scatter", "softmax")


def prepare(stock: Any, restore: Restore) -> None:
    """Note the functions that this class has now, and try opdock's code against those of this release of PyG."""
    _remember(stock)
    base = known.base_of(stock)
    names = [*utilities.REPLACEMENTS, *(["propagate"] if issubclass(stock, MessagePassing) else [])]
    for name in names:
        acceptance.try_out(name, None, functools.partial(patch_module, restore=restore))
    if base is not None:
        acceptance.try_out(base.__name__, base, functools.partial(patch_module, restore=restore))


def _remember(stock: Any) -> None:
    originals.remember_utilities()
    for kind in coverage.WATCHED_AGGREGATIONS:
        originals.remember_aggregation(kind)
    if issubclass(stock, MessagePassing):
        originals.remember_layer(stock, known.base_of(stock))


def patch_module(module: Any, restore: Restore) -> None:
    """For a layer or an aggregation. One in which there is nothing to replace is left alone."""
    stock = stock_of(module)
    _remember(stock)
    if not isinstance(module, patching.Patched) and (isinstance(module, MessagePassing) or ops_of_methods(stock)):
        drop_own_propagate(module)
        wrappers.set_inner_class(module, patched_class(stock, restore))


def stock_of(module: nn.Module) -> Any:
    return module.opdock_stock if isinstance(module, patching.Patched) else patching.own_class(module)


def with_aggregations(module: Any) -> list[nn.Module]:
    """A layer and its aggregations, or an aggregation and its parts."""
    inside = getattr(module, "aggr_module", None) if isinstance(module, MessagePassing) else module
    return [module, *(each for each in (() if inside is None else inside.modules()) if isinstance(each, Aggregation))]


def drop_own_propagate(module: Any) -> None:
    """PyG leaves the class's `propagate` on a layer after an explanation, where it would outlive a change of class."""
    if "propagate" in vars(module) and module.propagate == MethodType(type(module).propagate, module):
        del module.propagate


def _callers(stock: Any) -> dict[str, set[str]]:
    """The methods that call PyG's utilities, and which."""
    names = {name for cls in stock.__mro__ if cls not in nn.Module.__mro__ for name in vars(cls) if name[:2] != "__"}
    return {name: found for name in names if (found := utilities.called_by(inspect.getattr_static(stock, name)))}


def ops_of_methods(stock: Any) -> set[str]:
    """The ops that its own code may come to run. Every aggregation inherits `reduce`, but not all use it."""
    callers = _callers(stock)
    forward = getattr(stock.forward, "__code__", None)
    if issubclass(stock, Aggregation) and "reduce" not in getattr(forward, "co_names", ()):
        callers.pop("reduce", None)
    callers.pop("message_and_aggregate", None)
    return {_OPS[name] for names in callers.values() for name in names}


def inspect_layer(layer: Any) -> tuple[str, str]:
    """The fused op that a patched layer would run as it stands now, or else why there is none."""
    stock, name = layer.opdock_stock, layer.opdock_known
    if name in ("GATConv", "GATv2Conv"):
        reason = coverage.why_forward_unsupported(layer, stock, name)
        return "" if reason else known.LAYERS[name].op, reason
    fusion, reason = propagate.fusion_of(layer, stock)
    if fusion is None or (reason := coverage.why_propagate_unsupported(layer, stock)):
        return "", reason
    return fusion.op, ""


def why_own_forward(module: Any) -> str:
    """For a patched layer whose forward opdock would otherwise replace."""
    name = getattr(module, "opdock_known", "")
    is_replaced = name in ("GCNConv", "GINConv", "SAGEConv")
    return coverage.why_forward_unsupported(module, module.opdock_stock, name) if is_replaced else ""


# Each method below looks the stock one up on each call, so that a later change to that takes effect. The host sets the
# time of a small graph's step, so each starts with the cheapest test that can send it to PyG's code.


def _as_stock(stock: Any) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stock.forward(self, *args, **kwargs)

    return _named(stock, "forward", forward)


def _method(stock: Any, name: str, called: set[str]) -> Callable[..., Any]:
    """For one that calls these utilities. A compiler fuses them with the code around them."""
    works = [] if "spmm" in called else [work for work in _ON_IDS if work in called]

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(stock, name)
        if is_dynamo_compiling():
            return function(self, *args, **kwargs)
        if works and utilities.has_small_inputs(self, works, (*args, *kwargs.values())):
            if "softmax" in called and coverage.accepted.get("softmax") and coverage.is_on(self):
                function = utilities.with_utilities(function, None)
        elif coverage.is_on(self):
            return utilities.run(function, self, args, kwargs)
        return function(self, *args, **kwargs)

    return _named(stock, name, method)


def _reduce(stock: Any) -> Callable[..., Any]:
    def reduce(self: Any, /, x: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or cutoffs.has_few_rows(self, x)
            or not coverage.is_on(self)
            or utilities.is_slower(self, "scatter", x)
        ):
            return stock.reduce(self, x, *args, **kwargs)
        return utilities.run(stock.reduce, self, (x, *args), kwargs)

    return _named(stock, "reduce", reduce)


def _aggregate(stock: Any, function: Any, code: Any) -> Callable[..., Any]:
    """For a class whose `aggregate` is PyG's function, with that code."""

    def aggregate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_pygs = not is_dynamo_compiling() and stock.aggregate is function and function.__code__ is code
        out = small.aggregated(self, *args, **kwargs) if is_pygs else None
        return stock.aggregate(self, *args, **kwargs) if out is None else out

    return _named(stock, "aggregate", aggregate)


def _forward(stock: Any, name: str, on_graph_ops: Callable[..., Any]) -> Callable[..., Any]:
    declines = known.LAYERS[name].declines

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (is_dynamo_compiling() or declines is None or not declines(self, *args, **kwargs)) and coverage.is_on(self):
            if reason := coverage.why_forward_unsupported(self, stock, name):
                cutoffs.say_why(stock.__name__, f"{reason}, so only its later steps can be replaced")
            elif (out := on_graph_ops(self, *args, **kwargs)) is not None:
                return out
        return stock.forward(self, *args, **kwargs)

    return _named(stock, "forward", forward)


def _propagate(stock: Any, fusion: propagate.Fusion | None) -> Callable[..., Any]:
    """Its shortcuts hold for the `message` that the class has now. One without a source can never be fused."""
    code = getattr(stock.message, "__code__", None)
    source = (fusion.source if fusion else linear.source_of(code) if code else "").removesuffix("_j")
    work: cutoffs.Work = fusion.work if fusion else "messages"

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or getattr(stock.message, "__code__", None) is not code or "message" in self.__dict__:
            runs_as_stock = False
        elif source:
            edge_index = args[0] if args else kwargs.get("edge_index")
            runs_as_stock = propagate.is_small(self, work, edge_index, kwargs.get(source))
        else:
            runs_as_stock = not log.isEnabledFor(logging.INFO)
        if runs_as_stock:
            return stock.propagate(self, *args, **kwargs)
        return propagate.propagate(self, stock, args, kwargs)

    return _named(stock, "propagate", method)


def _named(stock: Any, name: str, method: Any) -> Callable[..., Any]:
    # The compiler limits the programs that it keeps for one code object, so each class has its own.
    method.__code__ = method.__code__.replace(co_name=f"{stock.__name__}_{name}")
    return patching.with_signature_of(getattr(stock, name), method)


def _build(stock: Any, restore: Restore) -> type[nn.Module]:
    callers, base = _callers(stock), known.base_of(stock)
    methods = {"forward": _as_stock(stock)} | {name: _method(stock, name, called) for name, called in callers.items()}
    members: dict[str, Any] = {}
    if "reduce" in callers and stock.reduce is Aggregation.reduce:
        methods["reduce"] = _reduce(stock)
    if issubclass(stock, MessagePassing):
        name = "" if base is None else base.__name__
        own = known.LAYERS.get(name)
        if own and own.forward and not (stock is not base and "forward" in callers):
            methods["forward"] = _forward(stock, name, own.forward)
        if isinstance(stock.propagate, FunctionType) and "propagate" not in callers:
            # PyG sets the second on a layer when an explanation ends.
            methods["propagate"] = members["_jinja_propagate"] = _propagate(stock, own.fusion if own else None)
        if (pygs := originals.aggregate_of(stock)).function is stock.aggregate:
            methods["aggregate"] = _aggregate(stock, pygs.function, pygs.code)
        members |= {"opdock_known": name, "opdock_fusion": own and own.fusion}
        members["_set_jittable_templates"] = _generate_as_stock
    forward = methods.pop("forward")
    patched: Any = patching.subclass(stock, forward, restore, **methods, **members)
    patched.opdock_methods, patched.opdock_patched = {**methods, "forward": forward}, patched
    return patched  # type: ignore[no-any-return]


patched_class: Callable[[Any, Restore], type[nn.Module]] = functools.cache(_build)


def _generate_as_stock(layer: Any, *args: Any, **kwargs: Any) -> None:
    """On loading a layer, PyG generates its class's `propagate`. That belongs on the stock class, for `unpatch`."""
    patched = type(layer)
    layer.__class__ = layer.opdock_stock
    try:
        layer._set_jittable_templates(*args, **kwargs)
    finally:
        layer.__class__ = patched
    _remember(layer.opdock_stock)
