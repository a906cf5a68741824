"""The functions of PyG that opdock's code stands for, and whether other code has taken the place of one.

Only what a replacement skips is listed. Whatever still runs is looked up on each call, and needs no watching.
"""

import itertools
import operator
import sys
from types import CodeType, MethodType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from opdock.integrations.patching import defined_in, home_of

_NN, _UTILS, _FUNCTIONAL = "torch_geometric.nn", "torch_geometric.utils", "torch.nn.functional"
_BASE, _AGGREGATION, _GCN = f"{_NN}.conv.message_passing", f"{_NN}.aggr.base", f"{_NN}.conv.gcn_conv"
_LOOP, _NODES, _SCATTER, _SOFTMAX, _SPMM, _SEGMENT, _HETERO = (
    f"{_UTILS}.{name}" for name in ("loop", "num_nodes", "_scatter", "_softmax", "_spmm", "_segment", "hetero")
)

# Each is the module whose code looks a function up, its name, and the module that defines it.
_Helper = tuple[str, str, str]
_OF_SCATTER = [(_SCATTER, "scatter", _SCATTER), (_SCATTER, "broadcast", _SCATTER)]
_OF_SOFTMAX = [
    (_SOFTMAX, "softmax", _SOFTMAX),
    (_SOFTMAX, "scatter", _SCATTER),
    (_SOFTMAX, "segment", _SEGMENT),
    (_SOFTMAX, "maybe_num_nodes", _NODES),
    _OF_SCATTER[1],
]
_OF_UTILITY = {"scatter": _OF_SCATTER, "softmax": _OF_SOFTMAX, "spmm": [(_SPMM, "spmm", _SPMM)]}
_DROPOUT, _LEAKY_RELU = ((_FUNCTIONAL, name, _FUNCTIONAL) for name in ("dropout", "leaky_relu"))
_OF_MESSAGE = {
    "TransformerConv": [_DROPOUT],
    "HANConv": [_DROPOUT, _LEAKY_RELU],
    "HGTConv": [],
    "GATConv": [_DROPOUT, _LEAKY_RELU],
    "GATv2Conv": [_DROPOUT, _LEAKY_RELU],
}


def _of_self_loops(home: str) -> list[_Helper]:
    return [(home, "add_self_loops", _LOOP), (home, "remove_self_loops", _LOOP), (_LOOP, "maybe_num_nodes", _NODES)]


_OF_FORWARD = {
    "GCNConv": [
        (_GCN, "gcn_norm", _GCN),
        (_GCN, "add_remaining_self_loops", _LOOP),
        (_GCN, "scatter", _SCATTER),
        (_GCN, "maybe_num_nodes", _NODES),
        (_LOOP, "compute_loop_attr", _LOOP),
        (_LOOP, "maybe_num_nodes", _NODES),
    ],
    "GATConv": _of_self_loops(f"{_NN}.conv.gat_conv"),
    "GATv2Conv": _of_self_loops(f"{_NN}.conv.gatv2_conv"),
    "HGTConv": [(f"{_NN}.conv.hgt_conv", "construct_bipartite_edge_index", _HETERO)],
}


class _Original(NamedTuple):
    owner: Any  # a class or a Python module
    name: str
    function: Any  # None while only a replacement has been seen
    code: CodeType | None  # which a hot patch swaps, leaving the function


class _Lookups(NamedTuple):
    """A watch for the instances of one class, in columns, which `map` compares without running any Python."""

    owners: tuple[Any, ...]
    names: tuple[str, ...]
    values: tuple[Any, ...]
    methods: tuple[str, ...]  # which an instance must not have of its own


class Watch:
    def __init__(self, methods: tuple[_Original, ...] = (), others: tuple[_Original, ...] = ()) -> None:
        self.methods, self.others = methods, others  # the first are looked up on the instance
        self.lookups: dict[type, _Lookups] = {}


class LayerWatches(NamedTuple):
    """What is skipped where a replacement starts at each of these steps, less what the one before lists."""

    propagate: Watch
    message: Watch
    forward: Watch


layers: dict[Any, LayerWatches] = {}
aggregations: dict[Any, Watch] = {}
utilities: dict[str, Watch] = {}  # the function itself comes first
_seen: dict[tuple[Any, str], _Original] = {}
_ABSENT = itertools.repeat(object())  # not None, which stands for a function that has not been seen


def remember_layer(stock: Any, known: Any) -> None:
    """`known` is the class of PyG's that `stock` derives from, if opdock has code for one.

    PyG generates some of a class's functions when it builds or loads the class's first layer.
    """
    gathers = _inherited(stock, "aggregate", "_index_select", "_index_select_safe")
    propagate, message, forward = Watch((*_steps(stock, "propagate", "collect"), *gathers)), Watch(), Watch()
    if known is not None:
        home, name = known.__module__, known.__name__
        attends = [(home, "softmax", _SOFTMAX), *_OF_SOFTMAX, *_OF_MESSAGE[name]] if name in _OF_MESSAGE else []
        message = Watch((_original(stock, "message", home, name),), _helpers(attends))
        methods = _inherited(stock, "update", "_check_input", "_set_size")
        if name in ("GATConv", "GATv2Conv"):
            methods += [_original(stock, "edge_update", home, name), *_steps(stock, "edge_updater", "edge_collect")]
        if name == "HGTConv":
            methods.append(_original(stock, "_construct_src_node_feat", home, name))
        forward = Watch(tuple(methods), (_original(stock, "forward", home, name), *_helpers(_OF_FORWARD.get(name, []))))
    layers[stock] = LayerWatches(propagate, message, forward)


def remember_aggregation(kind: Any) -> None:
    methods = (
        _original(kind, "forward", kind.__module__, kind.__name__),
        _original(kind, "reduce", _AGGREGATION, "Aggregation"),
    )
    call = _original(kind, "__call__", "torch_geometric.experimental", "Aggregation")  # its decorator's home
    user = kind.__module__ if kind.__name__ == "FusedAggregation" else _AGGREGATION
    aggregations[kind] = Watch(methods, (call, *_helpers([(user, "scatter", _SCATTER), _OF_SCATTER[1]])))


def remember_utilities() -> None:
    utilities.update({name: Watch((), _helpers(helpers)) for name, helpers in _OF_UTILITY.items()})


def aggregate_of(stock: Any) -> _Original:
    return _inherited(stock, "aggregate")[0]


def function_of(module: Any, name: str) -> Any:
    """The function behind this method, past a patched class's own. None if it is not a method of `module`."""
    cls: Any = type(module)
    method = getattr(module, name, None)  # bound, whether the class holds it or, after an explanation, the layer
    if not isinstance(method, MethodType) or method.__self__ is not module:
        return None
    is_ours = method.__func__ is getattr(cls, "opdock_methods", {}).get(name)
    return getattr(cls.opdock_stock, name) if is_ours else method.__func__


def replaced(module: Any, watch: Watch) -> str:
    """The name of a function that is no longer PyG's, or an empty string."""
    if not is_dynamo_compiling() and (found := watch.lookups.get(type(module)) or _lookups(type(module), watch)):
        owners, names, values, methods = found
        is_intact = all(map(operator.is_, map(getattr, owners, names, _ABSENT), values))
        if is_intact and module.__dict__.keys().isdisjoint(methods):
            return ""
    for _, name, function, code in watch.methods:
        if function is None or function.__code__ is not code:
            return name
        method = getattr(module, name, None)  # every call asks about a dozen, and most are simply inherited
        is_inherited = isinstance(method, MethodType) and method.__func__ is function and method.__self__ is module
        if not is_inherited and function_of(module, name) is not function:
            return name
    for owner, name, function, code in watch.others:
        if function is None or getattr(owner, name) is not function or function.__code__ is not code:
            return name
    return ""


def _lookups(cls: Any, watch: Watch) -> _Lookups | None:
    """Only for a patched class itself. Others may come and go, as a parametrization's do."""
    if "opdock_methods" not in vars(cls):
        return None
    rows: list[tuple[Any, str, Any]] = [(cls, "__getattribute__", object.__getattribute__)]
    for _, name, function, _ in watch.methods:
        ours = cls.opdock_methods.get(name)
        rows += [(cls, name, ours), (cls.opdock_stock, name, function)] if ours else [(cls, name, function)]
    rows += [(owner, name, function) for owner, name, function, _ in watch.others]
    rows += [(function, "__code__", code) for _, _, function, code in (*watch.methods, *watch.others)]
    owners, names, values = zip(*rows, strict=True)
    watch.lookups[cls] = _Lookups(owners, names, values, tuple(each.name for each in watch.methods))
    return watch.lookups[cls]


def _helpers(helpers: list[_Helper]) -> tuple[_Original, ...]:
    return tuple(_original(sys.modules.get(user), name, home) for user, name, home in helpers)


def _inherited(stock: Any, *names: str) -> list[_Original]:
    return [_original(stock, name, _BASE, "MessagePassing") for name in names]


def _steps(stock: Any, step: str, collect: str) -> list[_Original]:
    """`step`, and the methods with which it collects its arguments."""
    if not hasattr(stock, collect):
        return _inherited(stock, step, "_collect", "_lift")
    homes = [f"{cls.__module__}_{cls.__name__}_{step}" for cls in stock.__mro__]
    function = getattr(stock, collect)
    home = home_of(function) if hasattr(function, "__globals__") else ""
    return [_original(stock, name, home if home in homes else homes[0]) for name in (step, collect)]


def _original(owner: Any, name: str, home: str, class_name: str = "") -> _Original:
    """The function that `home` defines under this name, if `owner` has it now or had it at an earlier look."""
    function: Any = getattr(owner, name, None)
    if defined_in(function, home) and function.__qualname__ == (f"{class_name}.{name}" if class_name else name):
        _seen[owner, name] = _Original(owner, name, function, function.__code__)
    return _seen.get((owner, name), _Original(owner, name, None, None))
