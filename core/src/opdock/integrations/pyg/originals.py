"""The functions that a patched layer stands for, and whether other code has taken the place of one.

Only what PyG runs for a call that the patch covers is listed. `message_and_aggregate` is not: the sparse inputs that
reach it always run PyG's code.
"""

import sys
from types import CodeType, MethodType
from typing import Any, NamedTuple

from torch_geometric.nn import MessagePassing

from opdock.integrations.patching import defined_in

_NN, _UTILS = "torch_geometric.nn", "torch_geometric.utils"
_AGGREGATION, _GCN = f"{_NN}.aggr.base", f"{_NN}.conv.gcn_conv"
_LOOP, _NODES, _SCATTER, _SOFTMAX = (f"{_UTILS}.{name}" for name in ("loop", "num_nodes", "_scatter", "_softmax"))

_STEPS = ("propagate", "aggregate", "update", "_check_input", "_set_size", "_index_select", "_index_select_safe")
_INTERPRETED = ("_collect", "_lift")  # the steps of a `propagate` that PyG did not generate


def _attention_helpers(home: str) -> list[tuple[str, str, str]]:
    return [
        (home, "softmax", _SOFTMAX),
        (home, "add_self_loops", _LOOP),
        (home, "remove_self_loops", _LOOP),
        (_SOFTMAX, "scatter", _SCATTER),
        (_SOFTMAX, "maybe_num_nodes", _NODES),
        (_LOOP, "maybe_num_nodes", _NODES),
    ]


# Each is the module whose code looks a function up, its name, and the module that defines it.
_SUM_HELPERS = [(_AGGREGATION, "scatter", _SCATTER), (_SCATTER, "broadcast", _SCATTER)]
_HELPERS = {
    "GCNConv": [
        (_GCN, "gcn_norm", _GCN),
        (_GCN, "add_remaining_self_loops", _LOOP),
        (_GCN, "scatter", _SCATTER),
        (_GCN, "maybe_num_nodes", _NODES),
        (_LOOP, "compute_loop_attr", _LOOP),
        (_LOOP, "maybe_num_nodes", _NODES),
    ],
    "GATConv": _attention_helpers(f"{_NN}.conv.gat_conv"),
    "GATv2Conv": [
        *_attention_helpers(f"{_NN}.conv.gatv2_conv"),
        ("torch.nn.functional", "leaky_relu", "torch.nn.functional"),  # the patch calls it in place
    ],
}


class _Original(NamedTuple):
    owner: Any  # a class or a Python module
    name: str
    function: Any  # None while only a replacement has been seen
    code: CodeType | None  # which a hot patch swaps, leaving the function


class _Originals(NamedTuple):
    methods: tuple[_Original, ...]  # looked up on the instance
    others: tuple[_Original, ...]


_by_class: dict[Any, _Originals] = {}
_seen: dict[tuple[Any, str], _Original] = {}


def remember_layer(stock: Any) -> None:
    """Note this class's functions. PyG generates some of them when it builds or loads the class's first layer."""
    home, name = stock.__module__, stock.__name__
    methods = [_original(stock, "message", home, name), *_steps(stock, "propagate", "collect", _STEPS)]
    if name in ("GATConv", "GATv2Conv"):
        methods += [_original(stock, "edge_update", home, name)]
        methods += _steps(stock, "edge_updater", "edge_collect", ("edge_updater",))
    helpers = [_original(sys.modules[user], *rest) for user, *rest in _SUM_HELPERS + _HELPERS.get(name, [])]
    _by_class[stock] = _Originals(tuple(methods), (_original(stock, "forward", home, name), *helpers))


def remember_aggregation(kind: Any) -> None:
    forward = _original(kind, "forward", f"{_NN}.aggr.basic", kind.__name__)
    call = _original(kind, "__call__", "torch_geometric.experimental", "Aggregation")  # its decorator's home
    _by_class[kind] = _Originals((forward, _original(kind, "reduce", _AGGREGATION, "Aggregation")), (call,))


def replaced(module: Any, stock: Any) -> str:
    """The name of a function of this layer or aggregation that is no longer PyG's, or an empty string."""
    methods, others = _by_class[stock]
    for _, name, function, code in methods:
        method = getattr(module, name)  # bound, whether the class holds it or, after an explanation, the layer
        if not isinstance(method, MethodType) or method.__func__ is not function or method.__self__ is not module:
            return name
        if function.__code__ is not code:
            return name
    return _first_replaced(others)


def replaced_in_class(stock: Any) -> str:
    """As `replaced`, for every layer of this class."""
    methods, others = _by_class[stock]
    return _first_replaced(methods + others)


def _first_replaced(originals: tuple[_Original, ...]) -> str:
    for owner, name, function, code in originals:
        if function is None or getattr(owner, name) is not function or function.__code__ is not code:
            return name
    return ""


def _steps(stock: Any, step: str, collect: str, names: tuple[str, ...]) -> list[_Original]:
    """The methods in `names`, and those with which `step` collects its arguments."""
    generated = f"{stock.__module__}_{stock.__name__}_{step}"
    own = (step, collect) if hasattr(stock, collect) else ()
    inherited = [name for name in (*names, *(() if own else _INTERPRETED)) if name not in own]
    found = [_original(stock, name, MessagePassing.__module__, "MessagePassing") for name in inherited]
    return found + [_original(stock, name, generated) for name in own]


def _original(owner: Any, name: str, home: str, class_name: str = "") -> _Original:
    """The function that `home` defines under this name, if `owner` has it now or had it at an earlier look."""
    function = getattr(owner, name)
    if defined_in(function, home) and function.__qualname__ == (f"{class_name}.{name}" if class_name else name):
        _seen[owner, name] = _Original(owner, name, function, function.__code__)
    return _seen.get((owner, name), _Original(owner, name, None, None))
