"""Runs one op's backward on its own.

MegaBlocks writes its own autograd functions, so it calls directly what are gradients to opdock: a weighted gather is
the gradient of a scatter, and a product over rows is that of `grouped_mm`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.cache import CACHES
from opdock.runtime.schema.call import TensorMeta
from opdock.runtime.schema.spec import OpSpec, find_spec
from opdock.runtime.selection import policy
from opdock.runtime.selection.decision import note, recordings


def backward_only(op: Callable[..., Tensor], name: str, grad: Tensor, *args: Any) -> Tensor:
    """The gradient of the input `name`, given that of the output. `args` are the op's, in order.

    The op must be linear in that input, so only its shape and dtype matter.
    """
    spec = find_spec(op)
    args = spec.clean(args)
    tensors = [grad, *(value for value in args if isinstance(value, Tensor))]
    if _needs_autograd(spec, tensors):
        return _through_autograd(op, spec, name, grad, args)

    metas = [TensorMeta.of(value) if isinstance(value, Tensor) else value for value in args]
    bound = CACHES[spec.name].find_for(policy.current(), metas, spec.device_of(args), frozenset([name]))
    call, (output,) = bound.call, bound.call.outputs
    if (grad.shape, grad.dtype, grad.device) != (output.shape, output.dtype, call.device):
        found = f"{grad.dtype} {list(grad.shape)} on {grad.device}"
        expected = f"{output.dtype} {list(output.shape)} on {call.device}"
        raise ValueError(f"the gradient of {spec.name}: got {found}; expected {expected}, to fit the other arguments")
    if bound.check_indices:
        bound.check_indices(*args)
    gradients = bound.backward_as_declared(grad, *(args[position] for position in spec.saved_positions))
    if recordings:
        note(bound.decision)
    result: Tensor = gradients[spec.gradient_of[name]]
    return result


def _needs_autograd(spec: OpSpec, tensors: list[Tensor]) -> bool:
    """Whether backward needs a result of forward, or its own result has to be traced or differentiated."""
    return bool(
        torch_private.tracing()
        or any(saved not in spec.names for saved in spec.saves)
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or torch_private.dispatch_modes()
        or not all(map(torch_private.is_plain, tensors))
    )


def _through_autograd(op: Callable[..., Tensor], spec: OpSpec, name: str, grad: Tensor, args: Any) -> Tensor:
    create_graph, given = torch.is_grad_enabled(), dict(zip(spec.names, args, strict=True))
    with torch.enable_grad():
        given[name] = torch.zeros_like(given[name], requires_grad=True)
        result: Tensor = torch.autograd.grad(op(**given), given[name], grad, create_graph=create_graph)[0]
    return result
