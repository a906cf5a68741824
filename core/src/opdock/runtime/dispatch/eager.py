"""The eager path: a bound kernel, inside a plain autograd.Function when a gradient is needed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.bound_kernel import BoundKernel
from opdock.runtime.dispatch.user_kernel import BoundUserKernel
from opdock.runtime.execution import reference
from opdock.runtime.schema.results import Results
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import note, recordings
from opdock.runtime.verify import purity


def _kernel_can_read(tensors: Sequence[Any]) -> bool:
    if torch_private.dispatch_modes() or torch_private.transforms_active():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator would cost more than the checks)
        if tensor is not None and not torch_private.is_plain(tensor):
            return False
    return True


def applier(spec: OpSpec) -> Callable[..., Any]:
    """`apply(bound, *arguments)`, for a bound that `differentiates` or `is_open`."""
    hidden = torch_private.direct_apply(_autograd_function(spec))

    def apply(bound: BoundUserKernel, *args: Any) -> Any:
        # A checkpoint may recompute with a kernel or in compiled code, so there the spec must say what is saved.
        if not bound.is_open or (bound.differentiates and torch_private.may_hook_saved_tensors()):
            return hidden(bound, *args)
        results = bound.open_forward(*args)
        if recordings:
            note(bound.decision)
        return results

    return hidden if spec.is_built_in else apply


def _autograd_function(spec: OpSpec) -> type[torch.autograd.Function]:
    """A Function whose `apply(bound, *arguments)` returns the op's outputs as a tuple."""
    count, taken = len(spec.output_names), len(spec.backward_names)

    # In the ctx style: with `setup_context`, every `apply` would inspect a signature.
    def forward(ctx: Any, bound: BoundKernel, *args: Any) -> Results:
        results = bound.forward(*args)
        ctx.save_for_backward(*spec.saved(args + results, bound.unread))
        ctx.bound = bound  # backward may run on a thread that `use` does not reach
        return results[:count]

    def forward_keeping_outputs(ctx: Any, bound: BoundUserKernel, *args: Any) -> Results:
        results = bound.forward(*args)
        kept = results[:count] if bound.recomputes or torch_private.may_hook_saved_tensors() else ()
        ctx.save_for_backward(*spec.saved(args + results, bound.unread), *(output.clone() for output in kept))
        ctx.bound = bound
        return results[:count]

    def backward(ctx: Any, *grads: Any) -> Results:
        bound, tensors = ctx.bound, grads + ctx.saved_tensors
        if torch.is_grad_enabled():
            guarded = purity.for_recomputing(spec, tensors[taken:])
            gradients = reference.backward_with_graph(guarded, bound.call, tensors[:taken])
        elif _kernel_can_read(tensors):
            gradients = bound.backward(*tensors)
        else:  # batched or traced gradients
            guarded = purity.for_recomputing(spec, tensors[taken:])
            with torch_private.without_autocast():
                gradients = reference.backward(guarded, bound.call, *tensors[:taken])
        return None, *[None if position is None else gradients[position] for position in bound.gradient_positions]

    name = "Opdock" + spec.name.title().replace(".", "").replace("_", "")
    steps: dict[str, Any] = {
        "forward": forward_keeping_outputs if purity.keeps_outputs(spec) else forward,
        "backward": backward,
    }
    return type(name, (torch.autograd.Function,), {key: staticmethod(step) for key, step in steps.items()})
