"""The traced path: opaque torch.library ops, inside which plugins are loaded, chosen and planned for.

`opdock::FAMILY__NAME` is what graphs and exported programs hold. It works out which inputs need a gradient and calls
`..._forward`, which also returns the residuals and whose gradient is `..._backward`. Each takes the policy as a
constant, so that a graph's backward and its recomputation follow the policy of its forward.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.cache import KernelCache, describe_call
from opdock.runtime.dispatch.template import Sizes
from opdock.runtime.execution import reference
from opdock.runtime.schema.call import Call, TensorMeta, dtype_name
from opdock.runtime.schema.results import Results, as_tuple
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.verify import purity

Key = Callable[..., tuple[tuple[Hashable, ...], Sizes]]  # from an op's arguments to their layout and sizes
_library = torch.library.Library("opdock", "FRAGMENT")  # the ops last only while this is referenced
# Plans and output layouts depend on strides, so a compiler must not change them.
_KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)


class TracedOp:
    """Registers an op with torch.library. `op(policy, *arguments)` is the result."""

    def __init__(self, spec: OpSpec, cache: KernelCache, key: Key) -> None:
        self._spec, self._cache, self._key = spec, cache, key
        self._needed = functools.cache(self._names_in)
        self._options = [parameter for parameter in spec.parameters if not parameter.is_tensor]
        name, arguments = spec.name.replace(".", "__"), _schema_arguments(spec)
        outputs, results = len(spec.output_names), len(spec.output_names) + len(spec.residuals)

        self.op = _define(name, f"str opdock_policy, {arguments}", outputs)
        _library.impl(name, self._composite, "CompositeImplicitAutograd")

        header = "str opdock_policy, int opdock_needs"
        self._forward_op = _define(f"{name}__forward", f"{header}, {arguments}", results)
        _implement(self._forward_op, self._forward, self._fake_forward)
        torch_private.register_autograd(_library, self._forward_op, self._gradients, self._save)
        if spec.outputs and not spec.is_built_in:
            # Only a real call may show that this op writes, so one with unused results must not be dropped.
            torch.fx.node.has_side_effect(self.op)
            torch.fx.node.has_side_effect(self._forward_op)

        if spec.differentiable:
            count = len(spec.backward_names) + outputs * purity.keeps_outputs(spec)
            tensors = [f"Tensor? opdock_tensor{i}" for i in range(count)]
            fields = [header, "str opdock_kinds", "SymInt[] opdock_sizes", *tensors, *(p.schema for p in self._options)]
            self._backward_op = _define(f"{name}__backward", ", ".join(fields), len(spec.differentiable))
            _implement(self._backward_op, self._backward, self._fake_backward)

    def _composite(self, policy: str, *args: Any) -> Any:
        spec = self._spec
        args = spec.clean(args)
        if spec.why_aten(args):
            spec.call(args, frozenset())
            return _one_or_all(reference.run_transformed(spec, args))
        needs_grad = spec.needs_grad(args)
        spec.call(args, needs_grad)  # a subclass would report a bad argument in its own words
        needs = sum(1 << position for position, name in enumerate(spec.names) if name in needs_grad)
        return _one_or_all(as_tuple(self._forward_op(policy, needs, *args))[: len(spec.output_names)])

    def _names_in(self, needs: int) -> frozenset[str]:
        return frozenset(name for position, name in enumerate(self._spec.names) if needs >> position & 1)

    def _forward(self, policy: str, needs: int, *args: Any) -> Any:
        args = self._spec.clean(args)
        layout, sizes = self._key(*args)
        describe = partial(describe_call, self._spec, args, self._needed(needs))
        bound = self._cache.find(policy, (policy, "forward", needs, layout), sizes, describe)
        return _filled(bound.forward(*args), bound.call)

    def _fake_forward(self, policy: str, needs: int, *args: Any) -> Any:
        call = self._spec.call(self._spec.clean(args), self._needed(needs))
        if self._spec.outputs and not self._spec.is_built_in:
            purity.check_traced(self._spec, call)
        return _empties((*call.outputs, *call.residuals), call)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        spec, (ctx.policy, ctx.needs, *args), results = self._spec, inputs, as_tuple(output)
        ctx.call = call = spec.call(spec.clean(args), self._needed(ctx.needs))
        named = zip(spec.names, args, strict=True)
        ctx.unplanned = [
            name
            for name, value in named
            if isinstance(value, Tensor) and value.requires_grad and name not in call.needs_grad
        ]
        count = len(spec.output_names)
        residuals = [tensor if meta else None for tensor, meta in zip(results[count:], call.residuals, strict=True)]
        everything = (*args, *results[:count], *residuals)
        ctx.mark_non_differentiable(*results[count:])
        ctx.set_materialize_grads(False)  # or each residual would get a gradient of zeros
        kept = results[:count] if purity.keeps_outputs(spec) else ()
        ctx.save_for_backward(
            *spec.saved(everything, spec.unread_positions(call)), *(output.detach().clone() for output in kept)
        )

    def _gradients(self, ctx: Any, *grads: Tensor | None) -> Results:
        spec, call = self._spec, ctx.call
        if ctx.unplanned:
            raise RuntimeError(
                f"{spec.name}: `{ctx.unplanned[0]}` needs a gradient, but this graph was decomposed while it needed "
                "none; train the exported program before run_decompositions"
            )
        pairs = zip(grads, call.outputs, strict=False)
        tensors = (*(m.empty(call.device).zero_() if g is None else g for g, m in pairs), *ctx.saved_tensors)
        if not call.needs_grad:
            gradients: Results = ()
        elif torch.is_grad_enabled():
            taken = len(spec.backward_names)
            guarded = purity.for_recomputing(spec, tensors[taken:])
            gradients = reference.backward_with_graph(guarded, call, tensors[:taken])
        else:
            layouts = _flatten([call[name] for name in spec.tensor_names])
            options = [call[parameter.name] for parameter in self._options]
            gradients = as_tuple(self._backward_op(ctx.policy, ctx.needs, *layouts, *tensors, *options))
        spread = [gradients[spec.gradient_of[name]] if name in call.needs_grad else None for name in spec.names]
        return (None, None, *spread)[: len(ctx.needs_input_grad)]

    def _forward_call(self, needs: int, kinds: str, sizes: Sequence[int], rest: Sequence[Any]) -> Call:
        """The forward's Call again, so that backward arrives at the same kernel and plan without keeping the inputs."""
        spec = self._spec
        args: dict[str, Any] = dict(zip(spec.tensor_names, _unflatten(kinds, sizes), strict=True))
        options = zip(self._options, rest[len(rest) - len(self._options) :], strict=True)
        args |= {parameter.name: parameter.clean(spec.name, value) for parameter, value in options}
        return spec.call_from_metas([args[name] for name in spec.names], rest[0].device, self._needed(needs))

    def _backward(self, policy: str, needs: int, kinds: str, sizes: Sequence[int], *rest: Any) -> Any:
        split = len(rest) - len(self._options)
        tensors, options = rest[:split], rest[split:]

        def describe(numbers: Sizes) -> tuple[Call, dict[str, Any]]:
            given = [option if number is None else number for option, number in zip(options, numbers[1], strict=True)]
            return self._forward_call(needs, kinds, numbers[0], (*tensors, *given)), {}

        ints, others = [n if type(n) is int else None for n in options], [n for n in options if type(n) is not int]
        layout = policy, "backward", needs, kinds, repr(others), rest[0].device, torch_private.deterministic()
        bound = self._cache.find(policy, layout, (tuple(sizes), tuple(ints)), describe)
        return _filled(bound.backward_as_declared(*tensors), bound.call)

    def _fake_backward(self, policy: str, needs: int, kinds: str, sizes: Sequence[int], *rest: Any) -> Any:
        call = self._forward_call(needs, kinds, sizes, rest)
        return _empties(call.gradients, call)


def _schema_arguments(spec: OpSpec) -> str:
    """With defaults, so that a program exported before the op gained a keyword still loads."""
    fields, trailing = [], True
    for parameter in reversed(spec.parameters):
        trailing = trailing and parameter.schema_default is not None
        fields.append(f"{parameter.schema}={parameter.schema_default}" if trailing else parameter.schema)
    return ", ".join(reversed(fields))


def _define(name: str, arguments: str, results: int) -> Any:
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    _library.define(f"{name}({arguments}) -> {returns}", tags=(_KEEP_STRIDES, torch.Tag.pt2_compliant_tag))
    return getattr(torch.ops.opdock, name).default


def _implement(op: Any, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.impl(op, real, "CompositeExplicitAutograd")  # one key for every device type
    torch.library.register_fake(op, fake, lib=_library)


def _one_or_all(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _filled(results: Sequence[Tensor | None], call: Call) -> Any:
    """A schema's results cannot be None, so an empty tensor stands for each that is not needed."""
    return _one_or_all([torch.empty(0, dtype=call.dtype, device=call.device) if t is None else t for t in results])


def _empties(metas: Sequence[TensorMeta | None], call: Call) -> Any:
    return _filled([meta.empty(call.device) if meta else None for meta in metas], call)


def _flatten(metas: Sequence[TensorMeta | None]) -> tuple[str, list[int]]:
    kinds = ",".join(f"{dtype_name(meta.dtype)}:{meta.ndim}" if meta else "" for meta in metas)
    return kinds, [size for meta in metas if meta for size in (*meta.shape, *meta.strides)]


def _unflatten(kinds: str, sizes: Sequence[int]) -> list[TensorMeta | None]:
    metas: list[TensorMeta | None] = []
    remaining = iter(sizes)
    for kind in kinds.split(","):
        dtype, _, ndim = kind.partition(":")
        shape, strides = (tuple(next(remaining) for _ in range(int(ndim or 0))) for _ in range(2))
        metas.append(TensorMeta(shape, getattr(torch, dtype), strides) if kind else None)
    return metas
