"""The eager lane: a cached BoundKernel, inside a plain autograd.Function when a gradient is needed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.bound_kernel import BoundKernel
from opdock.runtime.execution import reference
from opdock.runtime.schema.call import Call
from opdock.runtime.schema.results import Results
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import note, recordings
from opdock.runtime.verify import purity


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


def applier(spec: OpSpec) -> Callable[..., Any]:
    """`apply(route, *arguments)`, for a route that `differentiates` or has an `open_forward`."""
    hidden = torch_private.direct_apply(_autograd_function(spec))

    def apply(route: BoundKernel, *args: Any) -> Any:
        # A checkpoint may recompute with a kernel or in the other lane, so there the spec must say what is saved.
        if route.open_forward is None or (route.differentiates and torch_private.may_hook_saved_tensors()):
            return hidden(route, *args)
        results = route.open_forward(*args)
        if recordings:
            note(route.decision)
        return results

    return hidden if spec.is_built_in else apply


def _autograd_function(spec: OpSpec) -> type[torch.autograd.Function]:
    """A Function whose `apply(route, *arguments)` returns the op's outputs as a tuple."""
    count, taken = len(spec.output_names), len(spec.backward_names)

    # In the ctx style: with `setup_context`, every `apply` would inspect a signature.
    def forward(ctx: Any, route: BoundKernel, *args: Any) -> Results:
        results = route.forward(*args)
        ctx.save_for_backward(*spec.saved(route.call, args + results))
        ctx.route = route  # backward may run on a thread that `use` does not reach
        return results[:count]

    def forward_keeping_outputs(ctx: Any, route: BoundKernel, *args: Any) -> Results:
        results = route.forward(*args)
        kept = results[:count] if route.recomputes or torch_private.may_hook_saved_tensors() else ()
        ctx.save_for_backward(*spec.saved(route.call, args + results), *(output.clone() for output in kept))
        ctx.route = route
        return results[:count]

    def backward(ctx: Any, *grads: Any) -> Results:
        route, tensors = ctx.route, grads + ctx.saved_tensors
        if torch.is_grad_enabled():
            guarded = purity.for_recomputing(spec, tensors[taken:])
            gradients = reference.backward_with_graph(guarded, route.call, tensors[:taken])
        elif _kernel_can_read(tensors):
            gradients = route.backward(*tensors)
        else:  # batched or traced gradients
            guarded = purity.for_recomputing(spec, tensors[taken:])
            with torch_private.without_autocast():
                gradients = reference.backward(guarded, route.call, *tensors[:taken])
        return None, *spread(spec, route.call, gradients)

    name = "Opdock" + spec.name.title().replace(".", "").replace("_", "")
    steps: dict[str, Any] = {
        "forward": forward_keeping_outputs if purity.keeps_outputs(spec) else forward,
        "backward": backward,
    }
    return type(name, (torch.autograd.Function,), {key: staticmethod(step) for key, step in steps.items()})
