"""An op's reference as a kernel, and the gradients that only the reference can give."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.execution import index_checks
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import Call, takes_gradient
from opdock.runtime.schema.results import Results
from opdock.runtime.schema.spec import OpSpec


def forward(spec: OpSpec, call: Call, *args: Any) -> Any:
    return spec.forward(call, *args) if spec.forward else spec.run_reference(args)


def backward(spec: OpSpec, call: Call, *tensors: Any) -> Any:
    if spec.backward:
        count = len(spec.output_names)
        if count > 1:
            tensors = (*[tensors[position] for position in spec.graded(call)], *tensors[count:])
        return spec.backward(call, *tensors)
    with torch_private.with_autograd():
        return _from_saved(spec, call, tensors, create_graph=False)


def backward_with_graph(spec: OpSpec, call: Call, tensors: Sequence[Any]) -> Results:
    """Gradients under `create_graph`. Residuals carry no history, so they are never used."""
    with torch_private.without_autocast():
        if set(spec.tensor_names) <= set(spec.saves):
            return _from_saved(spec, call, tensors, create_graph=True)
        if spec.backward is None or not spec.differentiable_backward:
            raise RuntimeError(f"{spec.name} does not support create_graph: it does not save its inputs")
        names = (*spec.output_names, *spec.saves)
        kept = [None if name in spec.residuals else tensor for name, tensor in zip(names, tensors, strict=True)]
        return tuple(backward(spec, call, *kept))


def run_transformed(spec: OpSpec, args: Sequence[Any]) -> Results:
    """The reference as plain aten ops, for torch.func, forward-mode AD and rare gradients. Dynamo traces it."""
    arguments, kind = {}, "cpu"
    for position, name in enumerate(spec.names):
        arguments[name] = value = args[position]
        for tensor in nested.only(Tensor, [value]):
            kind = tensor.device.type
    arguments = index_checks.as_aten(spec, arguments)
    if torch_private.any_autocast() and kind != "meta":
        with torch.autocast(kind, enabled=False):
            return spec.apply_reference(arguments)
    return spec.apply_reference(arguments)


def _from_saved(spec: OpSpec, call: Call, tensors: Sequence[Any], create_graph: bool) -> Results:
    count = len(spec.output_names)
    saved = dict(zip(spec.saves, tensors[count:], strict=True))
    inputs = {name: saved.get(name, value) for name, value in call.args.items()}
    return differentiate(spec, call, inputs, tensors[:count], create_graph)


def differentiate(
    spec: OpSpec, call: Call, arguments: Mapping[str, Any], output_grads: Sequence[Any], create_graph: bool
) -> Results:
    """Backward's results, from autograd on the reference."""

    def own_node(trains: bool, tensor: Tensor) -> Tensor:
        """One tensor may be passed twice, or be computed from another input."""
        if create_graph and trains and tensor.requires_grad:
            return tensor.view_as(tensor)
        return tensor.detach().requires_grad_(trains and takes_gradient(tensor.dtype))

    args = dict(arguments)
    for name in spec.tensor_names:
        args[name] = nested.each(Tensor, partial(own_node, name in call.needs_grad), args[name])
    outputs = zip(spec.run_reference(list(args.values())), output_grads, strict=True)
    pairs = [(output, grad) for output, grad in outputs if grad is not None and output.requires_grad]
    wanted = [name for name in spec.names if name in call.needs_grad]
    given = [args[name] for name in wanted]
    inputs = [tensor for tensor in nested.flat(given) if tensor.requires_grad]
    if pairs:
        roots, grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(roots, inputs, grads, create_graph=create_graph, materialize_grads=True)
    else:
        found = tuple(map(torch.zeros_like, inputs))
    rest = iter(found)
    spread = nested.mapped(Tensor, lambda tensor: next(rest) if tensor.requires_grad else None, given)
    gradients = {spec.gradient_of[name]: gradient for name, gradient in zip(wanted, spread, strict=True)}
    return tuple(gradients.get(position) for position in range(len(spec.differentiable)))
