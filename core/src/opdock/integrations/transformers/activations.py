"""The activations that a gated op can stand for."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute
from opdock.ops import llm
from opdock.runtime.base import torch_private

_GELU = torch_private.gelu  # F.gelu may already be someone's replacement
_GATED_OPS = {
    ("torch.nn.modules.activation", "SiLU"): llm.swiglu,
    ("transformers.activations", "SiLUActivation"): llm.swiglu,
    ("transformers.activations", "GELUTanh"): llm.geglu,
    ("transformers.activations", "NewGELUActivation"): llm.geglu,
}


def gated_op(activation: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    kind = type(activation)
    name = kind.__name__
    if name == "GELUTanh" and not _is_tanh_gelu(getattr(activation, "act", None)):  # its forward only calls that
        return None
    op = _GATED_OPS.get((kind.__module__, name))
    return None if op and name == "SiLU" and activation.inplace else op


def _is_tanh_gelu(act: Any) -> bool:
    return type(act) is functools.partial and act.func is _GELU and act.keywords == {"approximate": "tanh"}


def assume_unchanged(assumptions: Assumptions) -> None:
    classes = [getattr(importlib.import_module(module), name) for module, name in _GATED_OPS]
    assumptions.trust(*(attribute(cls, "forward") for cls in classes))


def by_name() -> Any:
    """transformers' table, which makes a new module at each look-up."""
    return importlib.import_module("transformers.activations").ACT2FN


def assume_entry(name: str, assumptions: Assumptions) -> None:
    """For a forward that looks its activation up in that table."""
    entry, hooked = by_name().get(name), torch_private.has_global_module_hooks
    assumptions.require(f"the activation {name!r}", "{}.get({}) is {}", by_name(), name, entry)
    assumptions.require("the global module hooks", f"{{}}() is {hooked()}", hooked)
    if hooked():
        raise NoMatch("a global module hook would see its activation")
    if isinstance(entry, type):
        assumptions.trust(attribute(entry, "forward"))
    elif entry is not None:
        raise NoMatch(f"no op has its activation, {name}")
