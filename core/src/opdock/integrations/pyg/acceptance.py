"""Accepts a release of PyG by what it computes: each replacement must agree with the code that it stands for.

The trial runs once in a process, on a tiny graph, in fp64 on the CPU. One that fails is repeated by the next `patch`.
"""

import contextlib
import copy
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import utils
from torch_geometric.nn import MessagePassing

from opdock.integrations.pyg import coverage, known, utilities
from opdock.runtime.base import torch_private
from opdock.runtime.base.environment import log
from opdock.runtime.selection import decision, policy

_NODES, _WIDTH = 5, 4
_EDGES = [
    [0, 0, 1, 2, 3, 4, 2, 1],
    [1, 1, 1, 0, 0, 2, 3, 3],
]  # with a parallel edge, a self-loop and a node that gets nothing
_METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "b"), ("b", "to", "a")]
_lock = threading.RLock()

Case = tuple[Any, tuple[Any, ...]]  # a layer or a function, and its arguments


class _Weighted(MessagePassing):  # type: ignore[misc]
    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Any:
        # propagate_type: (x: Tensor, edge_weight: Tensor)
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight.view(-1, 1) * x_j


def try_out(name: str, cls: Any, patch: Callable[[nn.Module], None]) -> None:
    """`name` is a utility, "propagate", or the known layer `cls`."""
    with _lock:
        if coverage.accepted.get(name):
            return
        coverage.accepted[name], agrees = True, False
        try:
            with _plain_torch():
                op = known.LAYERS[name].op if cls else "graph.edge_softmax" if name == "softmax" else "graph.spmm"
                agrees = _takes_known_arguments(name, cls) and all(
                    _agrees(stock, _twin(name, stock, patch), args, op) for stock, args in _cases(name, cls)
                )
        except Exception:  # whatever moved, PyG's own code still runs
            log.debug("the trial of PyG's %s raised", name, exc_info=True)
        finally:
            coverage.accepted[name] = agrees


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """The caller's modes, generator, policy and recordings neither reach a trial nor see it."""
    with contextlib.ExitStack() as stack:
        for context in (
            torch_private.without_function_modes(),
            torch_private.without_any_mode(),
            torch_private.without_transforms(),
            torch_private.without_autocast(),
            torch_private.with_autograd(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            torch.device("cpu"),
            torch.random.fork_rng([], device_type="cpu"),
            policy.use("reference", strict=False),
            decision.unrecorded(),
            warnings.catch_warnings(),
        ):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def _takes_known_arguments(name: str, cls: Any) -> bool:
    if cls is None:
        ours = utilities.REPLACEMENTS.get(name)
        return ours is None or _parameters(ours)[1:] == _parameters(getattr(utils, name))
    own = known.LAYERS[name]
    options = set(inspect.signature(cls.__init__).parameters) - {"self", "kwargs"}
    if not options <= set(own.options.split()):
        return False
    return own.forward is None or _parameters(own.forward)[1:] == _parameters(cls.forward)[1:]


def _parameters(function: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def _floats(*shape: int) -> Tensor:
    return (torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_()


def _cases(name: str, cls: Any) -> list[Case]:
    edges = torch.tensor(_EDGES)
    x, other, weights, rows = _floats(_NODES, _WIDTH), _floats(_NODES, _WIDTH), _floats(8), _floats(8, _WIDTH)
    reducers, sizes = list(coverage.REDUCERS.values()), (_WIDTH, _WIDTH)
    by_type = {"a": x, "b": other}, dict.fromkeys(_METADATA[1], edges)
    match name:
        case "scatter":
            return [(utils.scatter, (rows, edges[1], 0, _NODES, reduce)) for reduce in reducers]
        case "softmax":
            return [(utils.softmax, (rows, edges[1], None, _NODES))]
        case "spmm":
            matrix = torch.rand(_NODES, _NODES, dtype=x.dtype).triu(1).to_sparse_csr()
            return [(utils.spmm, (matrix, x, reduce)) for reduce in reducers]
        case "propagate":
            layers = [_Weighted(reducers, flow="target_to_source"), *map(_Weighted, reducers)]
            return [(layer, (x, edges, weights)) for layer in layers]
        case "GCNConv":
            options = itertools.product((False, True), (None, weights))
            return [(cls(*sizes, improved=improved), (x, edges, weight)) for improved, weight in options]
        case "GINConv":
            return [(cls(nn.Linear(*sizes), train_eps=True), ((x, other), edges))]
        case "SAGEConv":
            full = cls(sizes, _WIDTH, "sum", normalize=True)
            return [
                (cls(*sizes), (x, edges)),
                (cls(*sizes, root_weight=False), (x, edges)),
                (full, ((x, other), edges)),
            ]
        case "GATConv" | "GATv2Conv" | "TransformerConv":
            more = {"beta": True} if name == "TransformerConv" else {"residual": True}
            full = cls(sizes, _WIDTH, heads=2, concat=False, dropout=0.3, edge_dim=_WIDTH, **more)
            return [(cls(*sizes, heads=2), (x, edges)), (full, ((x, other), edges, rows))]
        case "HGTConv":
            return [(cls(*sizes, _METADATA, heads=2), by_type)]
        case "HANConv":
            return [(cls(*sizes, _METADATA, heads=2, dropout=0.3), by_type)]
        case _:
            return [(cls(*sizes, 2), (x, edges, edges[0] % 2))]


def _twin(name: str, stock: Any, patch: Callable[[nn.Module], None]) -> Any:
    if not isinstance(stock, nn.Module):
        return lambda *args: utilities.REPLACEMENTS[name](nn.Identity(), *args)
    for parameter in stock.double().parameters():
        parameter.data.normal_()
    patch(twin := copy.deepcopy(stock))
    return twin


def _agrees(stock: Any, twin: Any, args: tuple[Any, ...], op: str) -> bool:
    expected = _outcome(stock, args)
    with decision.record() as calls:
        found = _outcome(twin, args)
    same = all(a.shape == b.shape and torch.allclose(a, b, 1e-9, 1e-9) for a, b in zip(found, expected, strict=True))
    return same and any(call.op == op for call in calls)


def _outcome(run: Any, args: tuple[Any, ...]) -> list[Tensor]:
    """The results, and the gradients of the inputs and parameters."""
    torch.default_generator.manual_seed(1)
    results = _tensors(run(*args))
    leaves = [t for t in _tensors(args) if t.requires_grad] + list(
        run.parameters() if isinstance(run, nn.Module) else ()
    )
    loss = torch.cat([result.flatten() for result in results]).sin().sum()
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, dict)):
        return [tensor for each in (value.values() if isinstance(value, dict) else value) for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []
