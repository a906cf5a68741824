"""The eager path: a bound kernel, inside a plain autograd.Function when a gradient is needed."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from types import NoneType
from typing import Any

import torch

from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.bound_kernel import BoundKernel
from opdock.runtime.dispatch.user_kernel import BoundUserKernel
from opdock.runtime.execution import reference
from opdock.runtime.plugins import wrapped
from opdock.runtime.schema import nested
from opdock.runtime.schema.results import Results
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import note, recordings
from opdock.runtime.verify import purity


def applier(spec: OpSpec) -> Callable[..., Any]:
    """`apply(bound, *arguments)`, for a bound that `differentiates` or `is_open`."""
    hidden = torch_private.direct_apply(_autograd_function(spec))
    if spec.list_names:
        hidden = partial(_with_flat_lists, hidden)

    def apply(bound: BoundUserKernel, *args: Any) -> Any:
        # A checkpoint may recompute with a kernel or in compiled code, so there the spec must say what is saved.
        if not bound.is_open or (bound.differentiates and torch_private.may_hook_saved_tensors()):
            return hidden(bound, *args)
        results = bound.open_forward(*args)
        if recordings:
            note(bound.decision)
        return results

    return hidden if spec.is_built_in else apply


def _with_flat_lists(apply: Callable[..., Any], bound: BoundKernel, *args: Any) -> Any:
    """Autograd sees only the tensors that are arguments themselves."""
    return apply(bound, *nested.flat(args))


def _leave_out(ctx: Any, outputs: Results, positions: Sequence[int]) -> None:
    if positions:
        ctx.mark_non_differentiable(*[outputs[position] for position in positions if outputs[position] is not None])
    ctx.set_materialize_grads(False)  # or each of them would get a gradient of zeros


def _taped_forward(ctx: Any, bound: BoundKernel, args: tuple[Any, ...]) -> Results:
    """Keep an existing function's own graph, so that backward need not run it again.

    Under a checkpoint or a user's hook, the spec alone must say what is saved.
    """
    if torch_private.may_hook_saved_tensors():
        return bound.forward(*args)
    tape = wrapped.Tape(bound.spec.name)
    results = bound.forward_on(tape, *args)
    if tape.is_fresh():
        ctx.tape = tape
    return results


def _autograd_function(spec: OpSpec) -> type[torch.autograd.Function]:
    """A Function whose `apply(bound, *arguments)` returns the op's outputs as a tuple."""
    count, taken = len(spec.output_names), len(spec.backward_names)
    has_lists, keeps_outputs = bool(spec.list_names), purity.keeps_outputs(spec)
    positions, has_own_inputs = spec.saved_positions, bool(spec.own_inputs)
    pick = itemgetter(*positions) if len(positions) > 1 else partial(spec.saved, unread=())

    # In the ctx style: with `setup_context`, every `apply` would inspect a signature.
    def forward(ctx: Any, bound: BoundKernel, *args: Any) -> Results:
        results = _taped_forward(ctx, bound, args) if bound.wraps_backward else bound.forward(*args)
        ctx.save_for_backward(*spec.saved(args + results, bound.unread) if bound.unread else pick(args + results))
        ctx.bound = bound  # backward may run on a thread that `use` does not reach
        if bound.ungraded or has_own_inputs:
            _leave_out(ctx, results, bound.ungraded)
        return results[:count]

    def general_forward(ctx: Any, bound: BoundUserKernel, *args: Any) -> Results:
        """It also takes flattened lists, and keeps the outputs for a backward that recomputes them."""
        if has_lists:
            args = nested.grouped(args, nested.lengths(bound.call.args.values()))
        results = _taped_forward(ctx, bound, args) if bound.wraps_backward else bound.forward(*args)
        saved = spec.saved(args + results, bound.unread)
        if keeps_outputs and (bound.recomputes or torch_private.may_hook_saved_tensors()):
            saved += [None if output is None else output.clone() for output in results[:count]]
        if has_lists:
            ctx.lengths, saved = nested.lengths(saved), nested.flat(saved)
        ctx.save_for_backward(*saved)
        ctx.bound = bound
        if bound.ungraded or has_own_inputs:
            _leave_out(ctx, results, bound.ungraded)
        return results[:count]

    def backward(ctx: Any, *grads: Any) -> Results:
        bound, given = ctx.bound, grads
        has_unused = has_own_inputs and NoneType in map(type, grads)
        if bound.ungraded or has_unused:
            grads = spec.output_gradients(bound.call, grads)
        tensors = grads + (nested.grouped(ctx.saved_tensors, ctx.lengths) if has_lists else ctx.saved_tensors)
        tape = ctx.tape
        if tape is not None and not tape.is_fresh():
            tape.empty()
            tape, tensors = None, wrapped.with_residuals(spec, bound.call, tensors)
        if torch.is_grad_enabled():
            guarded = purity.for_recomputing(spec, tensors[taken:])
            gradients = reference.backward_with_graph(guarded, bound.call, tensors[:taken])
        elif torch_private.kernel_can_read(nested.flat(tensors) if has_lists else tensors):
            gradients = bound.backward(*tensors) if tape is None else bound.backward_on(tape, *tensors)
        else:  # batched or traced gradients
            tensors = tensors if tape is None else wrapped.with_residuals(spec, bound.call, tensors)
            guarded = purity.for_recomputing(spec, tensors[taken:])
            with torch_private.without_autocast():
                gradients = reference.backward(guarded, bound.call, *tensors[:taken])
        if has_unused:
            gradients = spec.without_unused(gradients, given)
        spread: Results = bound.spread((*gradients, None))
        if not has_lists:
            return spread
        pairs = zip(spread[1:], nested.lengths(bound.call.args.values()), strict=True)
        return None, *nested.flat([(None,) * n if found is None and n is not None else found for found, n in pairs])

    name = "Opdock" + spec.name.title().replace(".", "").replace("_", "")
    steps: dict[str, Any] = {
        "forward": general_forward if has_lists or keeps_outputs else forward,
        "backward": backward,
    }
    function: Any = type(name, (torch.autograd.Function,), {key: staticmethod(step) for key, step in steps.items()})
    torch_private.context_class(function).tape = None  # so that the usual forward need not set it
    return function  # type: ignore[no-any-return]
