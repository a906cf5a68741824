"""Tests of whether a tensor or a module does only what its name says."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from opdock.integrations.patching import defined_in
from opdock.integrations.transformers import hub_kernels
from opdock.ops.floats import FLOATS
from opdock.runtime.base.torch_private import PLAIN_TYPES, has_global_module_hooks
from opdock.runtime.dispatch.sharded import is_dtensor, why_not_shardable

# Export's stand-ins, and the result of a collective that is still under way.
_TRANSPARENT = ("torch._subclasses.", "torch.distributed._functional_collectives")


def getter(path: str) -> Callable[[Any], Any]:
    """`operator.attrgetter`, in a form that Dynamo traces in every release."""
    names = tuple(path.split("."))
    return (
        (lambda owner: getattr(owner, path))
        if len(names) == 1
        else lambda owner: functools.reduce(getattr, names, owner)
    )


def is_ordinary(tensor: Any) -> bool:
    """Quantised and sharded tensors are subclasses with products of their own."""
    return type(tensor) in PLAIN_TYPES or type(tensor).__module__.startswith(_TRANSPARENT)


def are_plain(*values: Any) -> bool:
    """Whether each is a dense floating-point tensor of no subclass."""
    for value in values:
        if (
            type(value) not in PLAIN_TYPES
            or value.dtype not in FLOATS
            or value.is_nested
            or value.layout is not torch.strided
        ):
            return False
    return True


def why_op_declines(op: Any, *tensors: Any) -> str:
    """Why a row-wise op cannot take these tensors in the stock code's place, or an empty string."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES and not is_ordinary(tensor):
            return why_not_shardable(op, *tensors) if is_dtensor(tensor) else f"it is given a {type(tensor).__name__}"
        if tensor.dtype not in FLOATS or tensor.is_nested:
            return "it is given a nested tensor" if tensor.is_nested else f"it is given a tensor of {tensor.dtype}"
    return ""


def keeps_dtype(x: Tensor, other: Tensor, *, autocast_follows: bool) -> bool:
    """Whether an op may return x's dtype where transformers would promote it to the other tensor's.

    It may if an op under autocast follows, which would cast the result back down.
    """
    if x.dtype == other.dtype or x.dtype.itemsize > other.dtype.itemsize:
        return True
    kind = x.device.type
    is_on = autocast_follows and kind != "meta" and torch.is_autocast_enabled(kind)
    return is_on and x.dtype == torch.get_autocast_dtype(kind)


def why_weight_unsupported(weight: Any, *, may_be_sharded: bool = False) -> str:
    """Why an op cannot read this weight, or an empty string. A sharded one may be made whole or local for each call."""
    if not is_ordinary(weight) and not (may_be_sharded and is_dtensor(weight)):
        return f"its weights are of type {type(weight).__name__}"
    if weight.dtype not in FLOATS:
        return f"its weights are quantised to {weight.dtype}"
    return ""


def is_gathered_for_calls(module: nn.Module) -> bool:
    """Whether FSDP gives it whole weights. Under tensor parallelism, which sets a forward, they stay DTensors."""
    return hasattr(module, "_is_fsdp_managed_module") and "forward" not in vars(module)


def overrides(module: nn.Module, name: str, function: Any) -> bool:
    """Whether its method of this name is not `function`. Dynamo guards these look-ups, and none in `__dict__`."""
    method = getattr(module, name)
    is_bound = isinstance(method, MethodType) and method.__func__ is function and method.__self__ is module
    return not is_bound or getattr(type(module), name) is not function


def is_called_plainly(cls: Any) -> bool:
    """Whether its `__call__` is torch's, or the one with which some releases of transformers checkpoint a layer."""
    return any(defined_in(cls.__call__, home) for home in (nn.Module.__module__, "transformers.modeling_layers"))


def hooks_of(module: nn.Module) -> list[Any]:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def is_altered(*modules: nn.Module) -> bool:
    """Whether calling one of them may do more than its class's forward."""
    is_traced = is_dynamo_compiling()
    for each in modules:
        if each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks:
            return True
        if is_traced or "forward" in each.__dict__:
            forward = each.forward
            is_from_hub = isinstance(forward, MethodType) and hub_kernels.is_layer(forward.__func__)
            if not is_from_hub and overrides(each, "forward", type(each).forward):
                return True
    return has_global_module_hooks()
