"""Forwards for norms and gated MLPs. Each keeps the stock arithmetic for a call that opdock's op would change."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opdock.integrations.patching import defined_in
from opdock.integrations.transformers.guards import is_altered, overrides
from opdock.integrations.transformers.stock_code import Name, attribute
from opdock.ops import llm
from opdock.runtime.base import torch_private

_Forward = Callable[..., Any]
_LLAMA4_NAMES = frozenset({"torch", "rsqrt", "pow", "mean", "eps", "variance_epsilon"})
_GELU = torch_private.gelu  # F.gelu may already be someone's replacement
_GATED_OPS = {
    ("torch.nn.modules.activation", "SiLU"): llm.swiglu,
    ("transformers.activations", "SiLUActivation"): llm.swiglu,
    ("transformers.activations", "GELUTanh"): llm.geglu,
    ("transformers.activations", "NewGELUActivation"): llm.geglu,
}


def keeps_dtype(x: Tensor, other: Tensor) -> bool:
    """Whether an op may return x's dtype where transformers would promote it to the other tensor's.

    Under autocast it may: the matrix product that follows casts the result back down.
    """
    if x.dtype == other.dtype or x.dtype.itemsize > other.dtype.itemsize:
        return True
    kind = x.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype == torch.get_autocast_dtype(kind)


def llama_norm(stock: _Forward) -> _Forward:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        weight = self.weight
        if keeps_dtype(hidden_states, weight):
            return llm.rms_norm(hidden_states, weight, self.variance_epsilon)
        return weight * llm.rms_norm(hidden_states, None, self.variance_epsilon)

    return forward


def norm_before_experts(stock: _Forward) -> _Forward:
    """Experts return their input's dtype, so even under autocast only a per-head norm may return a narrower one."""

    def forward(self: Any, hidden_states: Tensor) -> Any:
        weight, dtype = self.weight, hidden_states.dtype
        per_head = hidden_states.ndim == 4
        if torch.promote_types(dtype, weight.dtype) == dtype or (per_head and keeps_dtype(hidden_states, weight)):
            return llm.rms_norm(hidden_states, weight, self.variance_epsilon)
        return weight * llm.rms_norm(hidden_states, None, self.variance_epsilon)

    return forward


def gpt_oss_norm(stock: _Forward) -> _Forward:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        return llm.rms_norm(hidden_states, self.weight, self.variance_epsilon, casting="gemma")

    return forward


def why_norm_unsupported(module: Any, stock: Any) -> str:
    """For the norms that do their work in `_norm`."""
    return "its _norm has been overridden" if overrides(module, "_norm", stock._norm) else ""


def gemma_norm(stock: Any) -> _Forward:
    own, norm = stock.forward, stock._norm

    def forward(self: Any, x: Tensor) -> Any:
        if overrides(self, "_norm", norm):
            return own(self, x)
        return llm.rms_norm(x, self.weight, self.eps, offset=1.0, casting="gemma")

    return forward


def llama4_obstacle(stock: Any) -> str:
    """Llama 4's norms do their work in `_norm`."""
    function = getattr(stock, "_norm", None)
    if not defined_in(function, stock.__module__) or not _LLAMA4_NAMES.issuperset(stock._norm.__code__.co_names):
        return "its _norm has been replaced, or differs in this release of transformers"
    return ""


def llama4_norm(stock: Any) -> _Forward:
    eps = "eps" if "eps" in stock._norm.__code__.co_names else "variance_epsilon"
    weighted = "weight" in stock.forward.__code__.co_names
    own, norm = stock.forward, stock._norm

    def forward(self: Any, x: Tensor) -> Any:
        if overrides(self, "_norm", norm):
            return own(self, x)
        weight = self.weight if weighted else None
        if weight is None or keeps_dtype(x, weight):
            return llm.rms_norm(x, weight, getattr(self, eps))
        return weight * llm.rms_norm(x, None, getattr(self, eps))

    return forward


def gated_op(activation: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    kind = type(activation)
    name = kind.__name__
    if name == "GELUTanh" and not _is_tanh_gelu(getattr(activation, "act", None)):  # its forward only calls that
        return None
    return _GATED_OPS.get((kind.__module__, name))


def _is_tanh_gelu(act: Any) -> bool:
    return type(act) is functools.partial and act.func is _GELU and act.keywords == {"approximate": "tanh"}


def activations() -> list[Name]:
    """The forward of each activation that has an op."""
    return [attribute(getattr(importlib.import_module(module), name), "forward") for module, name in _GATED_OPS]


def _gate(activation: nn.Module, gate: Tensor, up: Tensor) -> Any:
    """Checked on each call, as the activation may be swapped or hooked after the patch."""
    op = gated_op(activation)
    if op is None or is_altered(activation) or gate.dtype != up.dtype:
        return activation(gate) * up
    return op(gate, up)


def gated_mlp(stock: _Forward) -> _Forward:
    def forward(self: Any, x: Tensor) -> Any:
        return self.down_proj(_gate(self.act_fn, self.gate_proj(x), self.up_proj(x)))

    return forward


def llama4_mlp(stock: _Forward) -> _Forward:
    def forward(self: Any, x: Tensor) -> Any:
        return self.down_proj(_gate(self.activation_fn, self.gate_proj(x), self.up_proj(x)))

    return forward


def llama4_experts(stock: _Forward) -> _Forward:
    """Every expert gets every token, already weighted, so there is no routing for `moe.experts` to do."""

    def forward(self: Any, hidden_states: Tensor) -> Any:
        gate_up = self.gate_up_proj
        gate, up = (hidden_states.view(gate_up.shape[0], -1, self.hidden_size) @ gate_up).chunk(2, dim=-1)
        return (_gate(self.act_fn, gate, up) @ self.down_proj).flatten(0, 1)

    return forward


def fused_gated_mlp(stock: _Forward) -> _Forward:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        gate, up = self.gate_up_proj(hidden_states).chunk(2, dim=-1)
        return self.down_proj(_gate(self.activation_fn, gate, up))

    return forward
