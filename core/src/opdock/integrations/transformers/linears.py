"""Linear layers that share their input, as q, k and v do, and those of a whole gated MLP."""

import ast
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opdock.integrations.transformers import fusion, lora
from opdock.integrations.transformers.guards import are_plain, is_altered
from opdock.integrations.transformers.source import (
    Source,
    always_evaluated,
    mentions,
    only_assign,
    overwrite,
    statements,
)
from opdock.integrations.transformers.stock_code import Assumptions, attribute
from opdock.integrations.transformers.verdicts import Verdict
from opdock.ops import llm
from opdock.runtime.dispatch.function import autocast_dtype

_ACTIVATIONS = {"llm.swiglu": "silu", "llm.geglu": "gelu_tanh"}


def _trust_linear(module: Any, stock: Any, assumptions: Assumptions) -> bool:
    assumptions.trust(attribute(stock, "forward"), attribute(stock, "__call__"))
    return True


class Linears:
    """Made when a module is matched. It fuses nothing once another library has changed what nn.Linear does."""

    def __init__(self) -> None:
        self._verdict = Verdict(_trust_linear, nn.Linear.__new__(nn.Linear))

    def _tensors(self, owner: nn.Module, x: Tensor, layers: Sequence[Any]) -> Any:
        """Their weights, then their biases, if they are all plain. Otherwise None."""
        for layer in layers:
            if type(layer) is not nn.Linear:
                return None
        if is_altered(*layers):  # a hook may be what gives a layer its weight
            return None
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        tensors = weights + [bias for bias in biases if bias is not None]
        if not are_plain(x, *tensors) or x.ndim < 2 or self._verdict.reason or self._verdict.why_not_now(owner):
            return None
        cast = autocast_dtype(x)
        dtype = cast or x.dtype
        for tensor in tensors:
            # In decoding, nn.Linear finds its weight in autocast's cache.
            if tensor.dtype != dtype and not (cast and autocast_dtype(tensor) and x.shape[-2] > 1):
                return None
        return weights, biases

    def project(self, owner: nn.Module, x: Any, *layers: Any) -> list[Any] | None:
        """Each layer's result, or None if they must be called."""
        if type(layers[0]) is not nn.Linear:
            return lora.project(owner, x, layers)
        has_backward = torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad  # only that gains
        found: Any = has_backward and self._tensors(owner, x, layers)
        if not fusion.runs(fusion.PROJECTIONS, owner, x, found):
            return None
        absent = [None] * (3 - len(layers))
        return list(llm.multi_linear(x, *found[0], *absent, *found[1])[: len(layers)])

    def mlp(self, owner: nn.Module, x: Tensor, gated_op: Any, *layers: Any) -> Tensor | None:
        """From the op for the activation, if it has one, and the gate's, the up and the down projection."""
        found: Any = gated_op is not None and self._tensors(owner, x, layers)
        fits = found and all(bias is None for bias in found[1]) and found[0][0].shape == found[0][1].shape
        if not fusion.runs(fusion.MLP, owner, x, fits):
            return None
        return llm.gated_mlp(x, *found[0], activation=_ACTIVATIONS[gated_op.opdock_name])  # type: ignore[arg-type]

    def fuse_in(self, source: Source) -> None:
        """Edit the first two or three calls `self.layer(x)` of one x, with nothing but assignments between them."""
        for start in range(len(source.body)):
            if not (first := _calls(source, source.body[start])):
                continue
            x, calls = first[0].args[0].id, list[Any]()
            for statement in source.body[start:]:
                own = [call for call in _calls(source, statement) if call.args[0].id == x]
                is_simple = mentions(statement, x) == len(own) and only_assign([statement])
                if not is_simple or len(calls) + len(own) > 3:
                    break
                calls += own
            if len(calls) > 1:
                arguments = ", ".join([source.parameters[0], x, *(ast.unparse(call.func) for call in calls)])
                text = f"_opdock_results = {source.name_for(self.project)}({arguments})"
                source.body[start:start] = statements(text, source.body[start])
                for call in calls:
                    overwrite(call, f"{ast.unparse(call)} if _opdock_results is None else _opdock_results.pop(0)")
                return


def _calls(source: Source, statement: ast.stmt) -> list[Any]:
    nodes: Any = always_evaluated(statement.value) if isinstance(statement, ast.Assign) else ()
    return [node for node in nodes if source.child_called(node) and source.local(node.args[0])]
