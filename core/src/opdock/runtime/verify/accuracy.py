"""What a call should give, from the op's reference in fp64 on the CPU, and how far from that a result may be."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.execution import reference
from opdock.runtime.schema import nested
from opdock.runtime.schema.samples import in_order
from opdock.runtime.schema.spec import OpSpec, Tolerance


def exact_results(
    spec: OpSpec, args: Sequence[Any], needs_grad: frozenset[str], grads: Sequence[Tensor | None]
) -> dict[str, Tensor]:
    """Outputs, residuals and gradients by name. Autograd gives the gradients, so the spec's backward has no say."""
    if spec.before_widening:
        args = in_order(spec, spec.before_widening(dict(zip(spec.names, args, strict=True))))
    wide = nested.mapped(Tensor, _widened, args)
    call = dataclasses.replace(spec, argument_dtypes={}).call(wide, needs_grad)  # the op itself need not take fp64
    results: dict[str, Any] = dict(zip(spec.output_names, spec.run_reference(wide), strict=True))
    if needs_grad:
        if spec.forward:
            results |= zip(spec.residuals, spec.forward(call, *wide)[len(spec.output_names) :], strict=True)
        inputs = dict(zip(spec.names, wide, strict=True))
        with torch_private.with_autograd():
            wide_grads = nested.mapped(Tensor, _widened, grads)
            gradients = reference.differentiate(spec, call, inputs, wide_grads, create_graph=False)
        results |= zip(spec.gradient_names, gradients, strict=True)
    return dict(nested.named(Tensor, results.items()))


def first_mismatch(
    spec: OpSpec, dtype: torch.dtype, found: Mapping[str, Tensor], exact: Mapping[str, Tensor]
) -> str | None:
    """What is wrong with the first of `found` that is out of tolerance. `dtype` is the data's."""
    problems = ((name, mismatch(tensor, exact[name], dtype, spec.tolerance)) for name, tensor in found.items())
    return next((f"`{name}` {problem}" for name, problem in problems if problem), None)


def mismatch(found: Tensor, exact: Tensor, dtype: torch.dtype, tolerance: Tolerance) -> str | None:
    """A result is as precise as the coarser of its own dtype and the data's. Integers, NaN and inf must be equal."""
    found, exact = found.detach().cpu(), exact.detach()
    if found.shape != exact.shape:
        return f"has shape {list(found.shape)}; expected {list(exact.shape)}"
    if found.is_complex():
        found, exact = torch.view_as_real(found.resolve_conj()), torch.view_as_real(exact.resolve_conj())
    # Few aten ops take fp8, and a dtype parameter may have made `exact` that narrow too.
    own, found, exact = found.dtype, _widened(found), _widened(exact)
    wrong, allowed = found != exact, torch.zeros_like(exact)
    if found.is_floating_point():
        info = max((torch.finfo(t) for t in (own, dtype) if t.is_floating_point), key=lambda info: info.eps)
        # One unit of fp8 is an eighth of the value or more, and is all that another rounding can cost.
        units = tolerance.full if info.bits > 16 else tolerance.half if info.bits == 16 else min(tolerance.half, 1)
        finite = exact.isfinite()
        scale = exact[finite].square().mean().sqrt().item() if finite.any() else 0.0
        allowed = (units * info.eps * (exact.abs() + max(scale, info.smallest_normal))).where(finite, 0)
        wrong &= ~((found - exact).abs() <= allowed) & ~(found.isnan() & exact.isnan())
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    style = ".7g" if found.is_floating_point() else ""
    return (
        f"is wrong in {int(wrong.sum())} of {wrong.numel()} elements: {list(index)} is {found[index].item():{style}}; "
        f"expected {exact[index].item():{style}} within {allowed[index].item():.2g}"
    )


def _widened(tensor: Tensor) -> Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().cpu().to(wide)
