"""Forwards for a layer's experts. Each keeps the stock code for a call that `moe.experts` would change."""

import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdock.integrations.patching import defined_in
from opdock.integrations.transformers.guards import is_altered, is_ordinary, overrides, why_weight_unsupported
from opdock.integrations.transformers.layers import activations, gated_op
from opdock.integrations.transformers.stock_code import Name, attribute
from opdock.ops import llm, moe
from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.function import autocast_dtype

_Forward = Callable[..., Any]
_SHARED = "transformers.integrations.moe"  # it wraps each family's forward, and holds the default gate
# These all compute the family's own formula. Any other was asked for by name, and may do more, such as communicate.
_REGISTERED = ("batched_mm", "grouped_mm")
_IMPLEMENTATIONS = (None, "eager", "auto", *_REGISTERED)
_GATE_NAMES = frozenset({"chunk", "act_fn", "clamp", "limit", "torch", "sigmoid", "alpha"})


class _Layer(NamedTuple):
    """A module as `moe.experts` takes it, or else the reason why it cannot."""

    why_unsupported: str = ""
    matrices: tuple[Tensor, ...] = ()
    options: Any = None


class _Registered(NamedTuple):
    table: Any  # in which the stock forward looks its implementation up
    originals: dict[str, Any]


def _read(module: Any, gate: Any, registered: _Registered, gpt_oss: bool) -> _Layer:
    """Done on each call, as all of this may change after the patch. A parametrised weight is computed only once."""
    implementation = module.config._experts_implementation
    if implementation not in _IMPLEMENTATIONS:
        return _Layer(f"the model asks for the experts implementation {implementation!r}")
    table, originals = registered
    if implementation in originals and table[implementation] is not originals[implementation]:
        return _Layer(f"another library has registered its own {implementation!r}")
    if overrides(module, "_apply_gate", gate):
        return _Layer("its gate has been overridden")
    layout = module.is_transposed, module.has_bias, not module.is_concatenated
    if layout != (gpt_oss,) * 3 or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return _Layer("its layout is not its family's")

    options: dict[str, Any]
    if gpt_oss:
        alpha, limit = module.alpha, module.limit
        numbers = isinstance(alpha, (int, float)) and isinstance(limit, (int, float))
        if not (numbers and -math.inf < alpha < math.inf and limit > 0):
            return _Layer("its alpha is not a finite number, or its limit not a positive one")
        options = {"activation": "gpt_oss", "interleaved": True, "alpha": float(alpha), "limit": float(limit)}
        biases = {"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
    else:
        activation = module.act_fn
        if (op := gated_op(activation)) is None:
            return _Layer(f"no op has its activation, {type(activation).__name__}")
        options, biases = {"activation": "silu" if op is llm.swiglu else "gelu_tanh"}, {}

    gate_up, down = module.gate_up_proj, module.down_proj
    for weight in (gate_up, down, *biases.values()):
        if reason := why_weight_unsupported(weight):
            return _Layer(reason)
    if gate_up.ndim != 3 or down.ndim != 3 or gate_up.shape[0] != module.num_experts:
        return _Layer("its weights are not one matrix for each expert")
    return _Layer("", (gate_up.mT, down.mT) if gpt_oss else (gate_up, down), {**options, **biases})


def why_module_unsupported(module: Any, stock: Any, gpt_oss: bool) -> str:
    """Why this module's calls would all keep their own code as it stands now, or an empty string."""
    return _read(module, stock._apply_gate, _registered(), gpt_oss).why_unsupported


def _registered() -> _Registered:
    shared = importlib.import_module(_SHARED)
    originals = {name: getattr(shared, f"{name}_experts_forward") for name in _REGISTERED}
    return _Registered(shared.ALL_EXPERTS_FUNCTIONS, originals)


def stands_for(stock: Any) -> list[Name]:
    shared = [attribute(importlib.import_module(_SHARED), f"{name}_experts_forward") for name in _REGISTERED]
    return [attribute(stock, "forward"), attribute(stock, "_apply_gate"), *shared, *activations()]


def why_class_unsupported(stock: Any, gpt_oss: bool) -> str:
    """What can be wrong with a class of experts, besides the body of its forward."""
    if not defined_in(stock.forward, _SHARED) or stock.forward.__wrapped__ is not inspect.unwrap(stock.forward):
        return "another library has replaced its class's forward"
    if not defined_in(stock._apply_gate, stock.__module__ if gpt_oss else _SHARED):
        return "its gate has been overridden"
    if not _GATE_NAMES.issuperset(stock._apply_gate.__code__.co_names):
        return "its gate differs in this release of transformers"
    return ""


def _serve(stock: _Forward, module: Any, layer: _Layer, x: Tensor, expert_ids: Any, weights: Any) -> Any:
    if layer.why_unsupported or not (is_ordinary(x) and is_ordinary(expert_ids) and is_ordinary(weights)):
        return stock(module, x, expert_ids, weights)
    if torch_private.transforms_active():  # our reference reads the routing on the host, so vmap cannot batch it
        return stock(module, x, expert_ids, weights)
    gate_up, down = layer.matrices
    if not _product_dtype(x) == _product_dtype(gate_up) == _product_dtype(down):
        return stock(module, x, expert_ids, weights)
    # Under autocast the op returns the autocast dtype, and transformers that of its input.
    return moe.experts(x, gate_up, down, expert_ids, weights, **layer.options).to(x.dtype)


def _product_dtype(tensor: Tensor) -> torch.dtype:
    return autocast_dtype(tensor) or tensor.dtype


def gated_experts(stock: Any) -> _Forward:
    own, gate, registered = stock.forward, stock._apply_gate, _registered()

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        activation = self.act_fn
        if not isinstance(activation, nn.Module) or is_altered(activation):
            return own(self, hidden_states, top_k_index, top_k_weights)
        return _serve(own, self, _read(self, gate, registered, False), hidden_states, top_k_index, top_k_weights)

    return forward


def gpt_oss_experts(stock: Any) -> _Forward:
    own, gate, registered = stock.forward, stock._apply_gate, _registered()

    def forward(self: Any, hidden_states: Tensor, router_indices: Any = None, routing_weights: Any = None) -> Any:
        return _serve(own, self, _read(self, gate, registered, True), hidden_states, router_indices, routing_weights)

    return forward
