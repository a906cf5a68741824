"""Tests of whether a tensor, a module or a function does only what its name says."""

import inspect
import sys
from typing import Any

from torch import Tensor, nn

from opdock.ops.floats import FLOATS
from opdock.runtime.torch_private import has_global_module_hooks


def is_ordinary(tensor: Any) -> bool:
    """Quantised and sharded tensors are subclasses with products of their own. Export's stand-ins are ordinary."""
    kind = type(tensor)
    return kind is Tensor or kind is nn.Parameter or kind.__module__.startswith("torch._subclasses.")


def weight_obstacle(weight: Any) -> str:
    """Why an op cannot read this weight, or an empty string."""
    if not is_ordinary(weight):
        return f"its weights are of type {type(weight).__name__}; patch the model before sharding it"
    if weight.dtype not in FLOATS:
        return f"its weights are quantised to {weight.dtype}"
    return ""


def is_altered(module: nn.Module) -> bool:
    """Whether calling it may do more than its class's forward."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return len(hooks) > 0 or "forward" in module.__dict__ or has_global_module_hooks()


def defined_in(function: Any, module_name: str) -> bool:
    return inspect.isfunction(function) and home_of(function) == module_name


def home_of(function: Any) -> str:
    """The module in whose file it is written. Empty if it was rebuilt from text, or on a copy of the globals.

    Unlike `__module__`, a function's globals are not copied by `functools.wraps`.
    """
    name = function.__globals__.get("__name__", "")
    is_own = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    return name if is_own and not function.__code__.co_filename.startswith("<") else ""
