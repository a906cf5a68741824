"""Tests of whether a tensor or a module does only what its name says."""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from opdock.ops.floats import FLOATS
from opdock.runtime.base.torch_private import has_global_module_hooks


def is_ordinary(tensor: Any) -> bool:
    """Quantised and sharded tensors are subclasses with products of their own. Export's stand-ins are ordinary."""
    kind = type(tensor)
    return kind is Tensor or kind is nn.Parameter or kind.__module__.startswith("torch._subclasses.")


def why_weight_unsupported(weight: Any) -> str:
    """Why an op cannot read this weight, or an empty string."""
    if not is_ordinary(weight):
        return f"its weights are of type {type(weight).__name__}; patch the model before sharding it"
    if weight.dtype not in FLOATS:
        return f"its weights are quantised to {weight.dtype}"
    return ""


def overrides(module: nn.Module, name: str, function: Any) -> bool:
    """Whether its method of this name is not `function`. Dynamo guards these look-ups, and none in `__dict__`."""
    method = getattr(module, name)
    is_bound = isinstance(method, MethodType) and method.__func__ is function and method.__self__ is module
    return not is_bound or getattr(type(module), name) is not function


def is_altered(module: nn.Module) -> bool:
    """Whether calling it may do more than its class's forward."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    if len(hooks) > 0 or "forward" in module.__dict__ or has_global_module_hooks():
        return True
    return is_dynamo_compiling() and overrides(module, "forward", type(module).forward)
