"""The traced path: opaque torch.library ops, inside which plugins are loaded, chosen and planned for.

`opdock::FAMILY__NAME` is what graphs and exported programs hold. It works out which inputs need a gradient and calls
`..._forward`, which also returns the residuals and whose gradient is `..._backward`. Each takes the policy as a
constant, so that a graph's backward and its recomputation follow the policy of its forward.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.cache import KernelCache, describe_call, replaced_error
from opdock.runtime.dispatch.template import Sizes
from opdock.runtime.execution import reference
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import Call, TensorMeta, dtype_name
from opdock.runtime.schema.results import Results, as_tuple, present
from opdock.runtime.schema.signature import INTS, TENSORS
from opdock.runtime.schema.spec import CATALOGUE, OpSpec, requires_grad
from opdock.runtime.verify import purity

Key = Callable[..., tuple[tuple[Hashable, ...], Sizes]]  # from an op's arguments to their layout and sizes
_library = torch.library.Library("opdock", "FRAGMENT")  # the ops last only while this is referenced
# Plans and output layouts depend on strides, so a compiler must not change them.
_KEEP_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)


_current: dict[str, "TracedOp"] = {}  # by op name
_fronts: dict[tuple[str, str], str] = {}  # the name of the op that graphs hold, by op name and schema


class TracedOp:
    """Registers an op with torch.library. `op(policy, *arguments)` is the result.

    An op that is defined again gets new overloads, as removing the old ones would leave graphs with dangling pointers.
    Only the op that exported programs hold is shared, where its schema is the same.
    """

    def __init__(self, spec: OpSpec, cache: KernelCache, key: Key) -> None:
        self._spec, self._cache, self._key = spec, cache, key
        self._needed = functools.cache(self._names_in)
        self._options = [parameter for parameter in spec.parameters if not parameter.is_tensor]
        has_lists = any(parameter.kind in (INTS, TENSORS) for parameter in spec.parameters)
        self._defaults = None if has_lists else tuple(parameter.default for parameter in spec.parameters)
        self._revision: int = _current[spec.name]._revision + 1 if spec.name in _current else 0
        arguments = _schema_arguments(spec)
        outputs, results = len(spec.output_names), len(spec.output_names) + len(spec.residuals)

        returns = ["Tensor" + "?" * (output in spec.optional_outputs) for output in spec.output_names]
        self._front = spec.name, _schema(f"str opdock_policy, {arguments}", returns)
        if self._front not in _fronts:
            _fronts[self._front] = name = self._define("", self._front[1])
            _library.impl(name, partial(_enter, self._front), "CompositeImplicitAutograd")

        header = "str opdock_policy, int opdock_needs"
        name = self._define("__forward", _schema(f"{header}, {arguments}", ["Tensor"] * results))
        _implement(name, self._forward, self._fake_forward)
        torch_private.register_autograd(_library, name, self._forward, self._gradients, self._save)
        if spec.outputs and not spec.is_built_in:
            # Only a real call may show that this op writes, so one with unused results must not be dropped.
            torch.fx.node.has_side_effect(torch_private.find_op(_library, _fronts[self._front]))
            torch.fx.node.has_side_effect(self.forward_op)

        if spec.differentiable:
            saved = ["Tensor[]?" if name in spec.list_names else "Tensor?" for name in spec.saves]
            types = ["Tensor?"] * outputs + saved + ["Tensor?"] * outputs * purity.keeps_outputs(spec)
            tensors = [f"{kind} opdock_tensor{i}" for i, kind in enumerate(types)]
            fields = [header, "str opdock_kinds", "SymInt[] opdock_sizes", *tensors, *(p.schema for p in self._options)]
            # With lists, all the gradients come in one.
            returns = ["Tensor[]"] if spec.list_names else ["Tensor"] * len(spec.differentiable)
            name = self._define("__backward", _schema(", ".join(fields), returns))
            _implement(name, self._backward, self._fake_backward)
        _current[spec.name] = self

    @functools.cached_property
    def op(self) -> Any:
        return _stamped(torch_private.find_op(_library, _fronts[self._front]), self._spec, self._revision)

    @functools.cached_property
    def forward_op(self) -> Any:
        return torch_private.find_op(_library, self._name("__forward"))

    @functools.cached_property
    def backward_op(self) -> Any:
        return torch_private.find_op(_library, self._name("__backward"))

    def _name(self, suffix: str) -> str:
        return self._spec.name.replace(".", "__") + suffix + f".revision{self._revision}" * bool(self._revision)

    def _define(self, suffix: str, schema: str) -> str:
        _library.define(self._name(suffix) + schema, tags=(_KEEP_STRIDES, torch.Tag.pt2_compliant_tag))
        return self._name(suffix)

    def _composite(self, policy: str, *args: Any) -> Any:
        spec = self._spec
        args = spec.clean(args)
        if spec.why_aten(args):
            call = spec.call(args, frozenset())
            return _one_or_all(present(reference.run_transformed(spec, args), call.outputs))
        needs_grad = spec.needs_grad(args)
        call = spec.call(args, needs_grad)  # a subclass would report a bad argument in its own words
        return _one_or_all(present(as_tuple(self.forward_op(policy, _needs(spec, needs_grad), *args)), call.outputs))

    def _names_in(self, needs: int) -> frozenset[str]:
        return frozenset(name for position, name in enumerate(self._spec.names) if needs >> position & 1)

    def _forward(self, policy: str, needs: int, *args: Any) -> Any:
        if self._defaults is not None:  # arguments that are in the cache as they stand need no cleaning
            args += self._defaults[len(args) :]
            layout, sizes = self._key(*args)
            if known := self._cache.known((policy, "forward", needs, layout), sizes):
                return _filled(known.forward(*args), known.call)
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
        ctx.unplanned = [name for name, value in named if name not in call.needs_grad and requires_grad(value)]
        count = len(spec.output_names)
        ctx.mark_non_differentiable(*[results[position] for position in spec.ungraded(call)], *results[count:])
        results = present(results, (*call.outputs, *call.residuals))
        ctx.set_materialize_grads(False)  # or each residual would get a gradient of zeros
        kept = results[:count] if purity.keeps_outputs(spec) else ()
        saved = spec.saved((*args, *results), spec.unread_positions(call))
        saved += [None if output is None else output.detach().clone() for output in kept]
        ctx.lengths = nested.lengths(saved)
        ctx.save_for_backward(*nested.flat(saved))

    def _gradients(self, ctx: Any, *grads: Tensor | None) -> Results:
        spec, call = self._spec, ctx.call
        if ctx.unplanned:
            raise RuntimeError(
                f"{spec.name}: `{ctx.unplanned[0]}` needs a gradient, but this graph was decomposed while it needed "
                "none; train the exported program before run_decompositions"
            )
        tensors = (*spec.output_gradients(call, grads), *nested.grouped(ctx.saved_tensors, ctx.lengths))
        if not call.needs_grad:
            gradients: Results = ()
        elif torch.is_grad_enabled():
            taken = len(spec.backward_names)
            guarded = purity.for_recomputing(spec, tensors[taken:])
            gradients = reference.backward_with_graph(guarded, call, tensors[:taken])
        else:
            layouts = _flatten([call[name] for name in spec.tensor_names])
            options = [call[parameter.name] for parameter in self._options]
            gradients = as_tuple(self.backward_op(ctx.policy, ctx.needs, *layouts, *tensors, *options))
            if spec.list_names:
                gradients = nested.grouped(gradients, nested.lengths(call.gradients))
        if spec.own_inputs:
            gradients = spec.without_unused(gradients, grads[: len(spec.output_names)])
        spread = [gradients[spec.gradient_of[name]] if name in call.needs_grad else None for name in spec.names]
        return tuple(map(_shaped_as, ctx.needs_input_grad, (None, None, *spread)))

    def _forward_call(self, needs: int, kinds: str, sizes: Sequence[int], rest: Sequence[Any]) -> Call:
        """The forward's Call again, so that backward arrives at the same kernel and plan without keeping the inputs."""
        spec = self._spec
        args: dict[str, Any] = dict(zip(spec.tensor_names, _unflatten(kinds, sizes), strict=True))
        options = zip(self._options, rest[len(rest) - len(self._options) :], strict=True)
        args |= {parameter.name: parameter.clean(spec.name, value) for parameter, value in options}
        return spec.call_from_metas([args[name] for name in spec.names], _device_of(rest), self._needed(needs))

    def _backward(self, policy: str, needs: int, kinds: str, sizes: Sequence[int], *rest: Any) -> Any:
        split = len(rest) - len(self._options)
        tensors, options = rest[:split], rest[split:]
        if self._spec.list_names:
            tensors = tuple(tuple(value) if isinstance(value, list) else value for value in tensors)

        def describe(numbers: Sizes) -> tuple[Call, dict[str, Any]]:
            given = [option if number is None else number for option, number in zip(options, numbers[1], strict=True)]
            return self._forward_call(needs, kinds, numbers[0], (*tensors, *given)), {}

        ints, others = [n if type(n) is int else None for n in options], [n for n in options if type(n) is not int]
        device = _device_of(rest) if rest[0] is None else rest[0].device
        layout = policy, "backward", needs, kinds, repr(others), device, torch_private.deterministic()
        bound = self._cache.find(policy, layout, (tuple(sizes), tuple(ints)), describe)
        return self._returned(bound.backward_as_declared(*tensors), bound.call)

    def _fake_backward(self, policy: str, needs: int, kinds: str, sizes: Sequence[int], *rest: Any) -> Any:
        call = self._forward_call(needs, kinds, sizes, rest)
        return self._returned(nested.mapped(TensorMeta, lambda meta: meta.empty(call.device), call.gradients), call)

    def _returned(self, gradients: Results, call: Call) -> Any:
        """As from aten's backward ops, a gradient that is not needed is None, but for those in a list."""
        if self._spec.list_names:
            return list(as_tuple(_filled(nested.flat(gradients), call)))
        return _one_or_all(gradients)


def forward(op: str, policy: str, needs_grad: Collection[str], *args: Any) -> Any:
    """The outputs and the residuals of an op with several, for a caller that runs `backward` itself."""
    return step(op, "forward")(policy, _needs(CATALOGUE[op], needs_grad), *args)


def backward(
    op: str,
    policy: str,
    needs_grad: Collection[str],
    inputs: Sequence[Tensor | None],
    tensors: Sequence[Tensor | None],
    options: Sequence[Any],
) -> Any:
    """`inputs` are forward's tensors. `tensors` are a gradient or None for each output, then what the op saves."""
    layouts = _flatten([None if tensor is None else TensorMeta.of(tensor) for tensor in inputs])
    return step(op, "backward")(policy, _needs(CATALOGUE[op], needs_grad), *layouts, *tensors, *options)


def step(op: str, direction: str) -> Any:
    """The torch.library op for the "forward" or "backward" of the op of this name."""
    return getattr(_current[op], f"{direction}_op")


def _needs(spec: OpSpec, needs_grad: Collection[str]) -> int:
    return sum(1 << position for position, name in enumerate(spec.names) if name in needs_grad)


def _device_of(values: Sequence[Any]) -> torch.device:
    return nested.only(Tensor, values)[0].device


def _shaped_as(needed: bool | list[bool], gradient: Any) -> Any:
    """torch.library wants a list for a list, even one that needs no gradient."""
    if not isinstance(needed, list):
        return gradient
    return [gradient[index] if wanted else None for index, wanted in enumerate(needed)]


def _schema_arguments(spec: OpSpec) -> str:
    """With defaults, so that a program exported before the op gained a keyword still loads."""
    fields, trailing = [], True
    for parameter in reversed(spec.parameters):
        trailing = trailing and parameter.schema_default is not None
        fields.append(f"{parameter.schema}={parameter.schema_default}" if trailing else parameter.schema)
    return ", ".join(reversed(fields))


def _schema(arguments: str, results: Sequence[str]) -> str:
    returns = results[0] if len(results) == 1 else f"({', '.join(results)})"
    return f"({arguments}) -> {returns}"


def _implement(name: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _library.impl(name, real, "CompositeExplicitAutograd")  # one key for every device type
    torch_private.register_fake(_library, name, fake)


def _enter(front: tuple[str, str], policy: str, *args: Any) -> Any:
    traced = _current[front[0]]
    if traced._front != front:
        raise replaced_error(front[0])
    return traced._composite(policy, *args)


def _stamped(op: Any, spec: OpSpec, revision: int) -> Callable[..., Any]:
    """torch's caches on disk know an op by its name alone, and would serve an edited op the old one's graphs.

    So the policy, which is a constant of the graph, gets a field that changes with what those graphs rest on.
    """
    functions = spec.reference, *(spec.outputs or {}).values(), *spec.residuals.values(), spec.unread
    declared = spec.result_names, spec.saves, spec.differentiable, spec.non_differentiable, spec.gradients_keep_order
    facts = revision, declared, spec.own_inputs, spec.backward is None, [_code_of(function) for function in functions]
    field = f'"definition": {zlib.crc32(repr(facts).encode())}}}'

    def call(policy: str, *args: Any) -> Any:
        return op(policy[:-1] + ("" if policy == "{}" else ", ") + field, *args)

    return call


def _code_of(value: Any) -> Any:
    """What a function does, without the file and the addresses that differ from run to run."""
    if isinstance(value, FunctionType):
        names = []  # that it closes over, as `like("x")` does
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not assigned yet
                names += [cell.cell_contents] * isinstance(cell.cell_contents, str)
        return _code_of(value.__code__), names
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_code_of(constant) for constant in value.co_consts]
    return value if isinstance(value, int | float | str | tuple) else None


def _one_or_all(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _filled(results: Sequence[Tensor | None], call: Call) -> Any:
    """Exported programs expect an empty tensor for each result that is not needed."""
    return _one_or_all([torch.empty(0, dtype=call.dtype, device=call.device) if t is None else t for t in results])


def _empties(metas: Sequence[TensorMeta | None], call: Call) -> Any:
    return _filled([meta.empty(call.device) if meta else None for meta in metas], call)


def _flatten(metas: Sequence[Any]) -> tuple[str, list[int]]:
    """The dtypes and ranks, as "float32:2,,*int32:1*int32:1" for a tensor, None and a list, and all the sizes."""

    def kind(meta: Any) -> str:
        if isinstance(meta, tuple):
            return "*" + "*".join(map(kind, meta))
        return f"{dtype_name(meta.dtype)}:{meta.ndim}" if meta else ""

    sizes = [size for meta in nested.only(TensorMeta, metas) for size in (*meta.shape, *meta.strides)]
    return ",".join(map(kind, metas)), sizes


def _unflatten(kinds: str, sizes: Sequence[int]) -> list[Any]:
    remaining = iter(sizes)

    def meta(kind: str) -> Any:
        if kind.startswith("*"):
            return tuple(meta(item) for item in kind.split("*") if item)
        dtype, _, ndim = kind.partition(":")
        shape, strides = (tuple(next(remaining) for _ in range(int(ndim or 0))) for _ in range(2))
        return TensorMeta(shape, getattr(torch, dtype), strides) if kind else None

    return [meta(kind) for kind in kinds.split(",")]
