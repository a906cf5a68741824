"""The eager lane: a cached Route, inside a plain autograd.Function when a gradient is needed."""

from collections.abc import Sequence
from typing import Any

import torch

from opdock.runtime import reference, torch_private
from opdock.runtime.call import Call
from opdock.runtime.results import Results
from opdock.runtime.route import Route
from opdock.runtime.spec import OpSpec


def spread(spec: OpSpec, call: Call, gradients: Results) -> list[Any]:
    """Backward's results as autograd wants them: one value for each of the op's parameters."""
    needs_grad, gradient_of = call.needs_grad, spec.gradient_of
    return [gradients[gradient_of[name]] if name in needs_grad else None for name in spec.names]


def _kernel_can_read(tensors: Sequence[Any]) -> bool:
    if torch_private.dispatch_modes() or torch_private.transforms_active():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator would cost more than the checks)
        if tensor is not None and not torch_private.is_plain(tensor):
            return False
    return True


def autograd_function(spec: OpSpec) -> type[torch.autograd.Function]:
    """A Function whose `apply(route, *arguments)` returns the op's outputs as a tuple."""
    count = len(spec.output_names)

    # In the ctx style: with `setup_context`, every `apply` would inspect a signature.
    def forward(ctx: Any, route: Route, *args: Any) -> Results:
        results = route.forward(*args)
        ctx.save_for_backward(*spec.saved(route.call, args + results))
        ctx.route = route  # backward may run on a thread that `use` does not reach
        return results[:count]

    def backward(ctx: Any, *grads: Any) -> Results:
        route, tensors = ctx.route, grads + ctx.saved_tensors
        if torch.is_grad_enabled():
            gradients = reference.backward_with_graph(spec, route.call, tensors)
        elif _kernel_can_read(tensors):
            gradients = route.backward(*tensors)
        else:  # batched or traced gradients
            with torch_private.without_autocast():
                gradients = reference.backward(spec, route.call, *tensors)
        return None, *spread(spec, route.call, gradients)

    name = "Opdock" + spec.name.title().replace(".", "").replace("_", "")
    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )
