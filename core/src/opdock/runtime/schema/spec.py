"""The declaration of an op, the catalogue of all ops, and the step from arguments to a described Call."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import environment, torch_private
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.schema import effects, libraries, nested
from opdock.runtime.schema.call import (
    BackwardStrides,
    Call,
    IndexRule,
    RowAccess,
    Strides,
    TensorMeta,
    argument_error,
    metas_of,
    strides_of,
    takes_gradient,
)
from opdock.runtime.schema.dtypes import DtypeTable, first_outside
from opdock.runtime.schema.results import Results, as_tuple
from opdock.runtime.schema.signature import DTYPE, TENSORS, Parameter

Op = str | Callable[..., Any]
Samples = Callable[[Callable[..., Tensor]], Iterable[tuple[str, dict[str, Any]]]]
IndexRules = Callable[[Mapping[str, Any]], Iterable[IndexRule]]
Workload = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class Tolerance:
    """The error allowed against fp64, in rounding units (`finfo.eps`) of a result's dtype.

    An element may be off by that many units of its own magnitude plus its tensor's root mean square.
    """

    half: float = 2.0
    full: float = 16.0


@dataclass(frozen=True)
class Sharding:
    """The DTensors that an op takes: those for which running it on each rank's shards gives the outputs' shards.

    `inputs` have the same placements, which the outputs get, and may be sharded on the dimensions that `dims` selects.
    Every other tensor is replicated.
    """

    inputs: Sequence[str]
    dims: slice


@dataclass(frozen=True)
class CollectiveSharding:
    """For a built-in op whose ranks must communicate, and which therefore runs on DTensors in a way of its own."""

    problem: Callable[[Mapping[str, Any]], str]  # why it refuses these tensors' layouts, or an empty string
    run: Callable[["OpSpec", Mapping[str, Any]], tuple[Tensor, ...]]  # for arguments whose whole shapes are valid


@dataclass(frozen=True, eq=False)
class OpSpec:
    """An op as `define_op` declared it; that function documents the fields."""

    name: str
    reference: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    output_names: tuple[str, ...]
    optional_outputs: tuple[str, ...]
    output_type: Callable[..., Any] | None
    check: Callable[[Call], None] | None
    outputs: Mapping[str, Callable[[Call], TensorMeta | None]] | None
    residuals: Mapping[str, Callable[[Call], TensorMeta | None]]
    describe: Callable[[Call], Sequence[RowAccess]] | None
    forward: Callable[..., Any] | None
    backward: Callable[..., Any] | None
    differentiable: tuple[tuple[str, ...], ...]
    non_differentiable: tuple[str, ...]
    saves: tuple[str, ...]
    unread: Callable[[Call], Iterable[str]] | None
    own_inputs: Mapping[str, Sequence[str]]
    gradients_keep_order: bool
    differentiable_backward: bool
    autocast: tuple[str, ...]
    samples: Samples | None
    workload: Workload | None
    tolerance: Tolerance
    before_widening: Callable[[dict[str, Any]], dict[str, Any]] | None
    index_rules: IndexRules | None
    check_indices: Callable[..., None] | None
    from_data: Mapping[str, Callable[..., int | None]]
    needs_kernel: bool
    capturable: bool
    dtypes: tuple[torch.dtype, ...]
    argument_dtypes: DtypeTable
    seed: str | None
    random_if: Callable[[Mapping[str, Any]], bool] | None
    sharding: Sharding | CollectiveSharding | None

    @cached_property
    def is_built_in(self) -> bool:
        """Core's tests hold its own ops to be pure. Any other op is checked as it is used."""
        return str(self.reference.__module__).startswith("opdock.")

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters)

    @cached_property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters if parameter.is_tensor)

    @cached_property
    def list_names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters if parameter.kind is TENSORS)

    @cached_property
    def typed_names(self) -> tuple[str, ...]:
        """What a table of dtypes may name."""
        return tuple(parameter.name for parameter in self.parameters if parameter.is_tensor or parameter.kind is DTYPE)

    @cached_property
    def gradient_of(self) -> dict[str, int]:
        """For each differentiable input, the position of its gradient among backward's results."""
        return {name: position for position, group in enumerate(self.differentiable) for name in group}

    @cached_property
    def result_names(self) -> tuple[str, ...]:
        """What forward returns."""
        return *self.output_names, *self.residuals

    @cached_property
    def gradient_names(self) -> tuple[str, ...]:
        """What backward returns."""
        return tuple(f"grad_{group[0]}" for group in self.differentiable)

    @cached_property
    def backward_names(self) -> tuple[str, ...]:
        """What core hands around for backward. An output without a gradient has None, which `graded` leaves out."""
        return *(f"grad_{name}" for name in self.output_names), *self.saves

    @cached_property
    def saved_positions(self) -> tuple[int, ...]:
        """Where each saved tensor stands in (*arguments, *outputs, *residuals)."""
        return tuple(map((*self.names, *self.output_names, *self.residuals).index, self.saves))

    def ungraded(self, call: Call) -> tuple[int, ...]:
        """The positions of this call's outputs that have no gradient."""
        return tuple(
            position
            for position, (name, meta) in enumerate(zip(self.output_names, call.outputs, strict=True))
            if meta is None or name in self.non_differentiable or not takes_gradient(meta.dtype)
        )

    def graded(self, call: Call) -> tuple[int, ...]:
        """The positions of the outputs for which an op's or a kernel's backward has a parameter.

        An absent output has no dtype to go by, so an optional one keeps its place unless it is declared otherwise.
        """
        return tuple(
            position
            for position, name in enumerate(self.output_names)
            if name not in self.non_differentiable
            and (name in self.optional_outputs or takes_gradient(call.outputs[position].dtype))
        )

    def output_gradients(self, call: Call, given: Sequence[Tensor | None]) -> Results:
        """What autograd gave, with zeros for an output that was not used, and None for one that has no gradient."""
        ungraded = self.ungraded(call)
        return tuple(
            None if position in ungraded else meta.empty(call.device).zero_() if grad is None else grad
            for position, (meta, grad) in enumerate(zip(call.outputs, given, strict=False))
        )

    def without_unused(self, gradients: Results, given: Sequence[Tensor | None]) -> Results:
        """None for the own inputs of each output that autograd gave no gradient, so that optimizers pass them over."""
        unused = (output for output, grad in zip(self.output_names, given, strict=True) if grad is None)
        dropped = {self.gradient_of[name] for output in unused for name in self.own_inputs.get(output, ())}
        return tuple(None if position in dropped else gradient for position, gradient in enumerate(gradients))

    def unread_positions(self, call: Call) -> tuple[int, ...]:
        """Where the inputs that backward will not read stand in `saves`."""
        names = self.unread(call) if self.unread and call.needs_grad else ()
        return tuple(self.saves.index(name) for name in names if call[name] is not None)

    def saved(self, everything: Sequence[Any], unread: Iterable[int]) -> list[Any]:
        """What to save of (*arguments, *outputs, *residuals). Of an unread input, that is only its shape."""
        tensors = [everything[position] for position in self.saved_positions]
        for position in unread:
            value = tensors[position]
            tensors[position] = _shape_alone(value) if isinstance(value, Tensor) else tuple(map(_shape_alone, value))
        return tensors

    def backward_metas(self, call: Call) -> dict[str, Any]:
        """What backward takes, if each gradient lies as its output does and nothing repacks what was saved."""
        if not call.needs_grad:
            return {}
        everything = (*call.args.values(), *call.outputs, *call.residuals)
        saved: list[Any] = [everything[position] for position in self.saved_positions]
        for position in self.unread_positions(call):
            saved[position] = nested.each(TensorMeta, _without_strides, saved[position])
        ungraded = self.ungraded(call)
        grads = [None if position in ungraded else meta for position, meta in enumerate(call.outputs)]
        return dict(zip(self.backward_names, (*grads, *saved), strict=True))

    def for_planning(self, call: Call, unusual: Mapping[str, Strides | None] | None = None) -> Call:
        """`call` with its `backward_strides`: those of `backward_metas`, but for the `unusual` ones."""
        usual = {name: strides_of(meta) for name, meta in self.backward_metas(call).items()}
        return dataclasses.replace(call, backward_strides=BackwardStrides({**usual, **(unusual or {})}))

    def clean(self, args: Sequence[Any], takes_dtensors: bool = False) -> tuple[Any, ...]:
        """All arguments in order, checked against their annotations. Missing ones at the end take their defaults."""
        full = (*args, *(parameter.default for parameter in self.parameters[len(args) :]))
        return tuple(p.clean(self.name, value, takes_dtensors) for p, value in zip(self.parameters, full, strict=True))

    def lacks_seed(self, args: Sequence[Any]) -> bool:
        """Whether these cleaned arguments are those of a random call, and hold no seed."""
        given = dict(zip(self.names, args, strict=True))
        return self.seed is not None and given[self.seed] is None and (not self.random_if or self.random_if(given))

    def needs_grad(self, args: Sequence[Any]) -> frozenset[str]:
        if not torch.is_grad_enabled():
            return frozenset()
        return frozenset(
            name
            for name, value in zip(self.names, args, strict=False)
            if name in self.gradient_of and requires_grad(value)
        )

    def why_aten(self, args: Sequence[Any]) -> str:
        """Why this call must run as the reference's aten ops, under autograd, or an empty string."""
        if torch_private.transforms_active():
            return "torch.func and forward-mode AD need aten ops"
        for name, value in zip(self.names, args, strict=True) if torch.is_grad_enabled() else ():
            if name not in self.gradient_of and requires_grad(value):
                return f"`{name}` requires a gradient, which only the reference gives"
        return ""

    def device_of(self, args: Sequence[Any]) -> torch.device:
        tensors = nested.named(Tensor, zip(self.names, args, strict=True))
        if not tensors:
            found = "are all None" + " or empty" * bool(self.list_names)
            raise TypeError(f"{self.name}: {', '.join(self.tensor_names)} {found}; expected at least one tensor")
        first, device = tensors[0][0], tensors[0][1].device
        for name, tensor in tensors:
            if tensor.device != device:
                expected = f"{device}, the device of `{first}`"
                raise argument_error(self.name, name, f"is on {tensor.device}", expected, ValueError)
        return device

    def call(self, args: Sequence[Any], needs_grad: frozenset[str]) -> Call:
        """Validate and describe cleaned arguments."""
        return self.call_from_metas(metas_of(args), self.device_of(args), needs_grad)

    def call_from_metas(self, metas: Sequence[Any], device: torch.device, needs_grad: frozenset[str]) -> Call:
        dtypes = [meta.dtype for meta in nested.only(TensorMeta, metas)]
        dtype = next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[0])
        args = dict(zip(self.names, metas, strict=True))
        given = self.name, args, device, dtype, needs_grad, torch_private.deterministic(), environment.DEBUG
        self._check(call := Call(*given))
        outputs = tuple(shape(call) for shape in self.outputs.values()) if self.outputs else self._infer(metas)
        for name, meta in zip(self.output_names, outputs, strict=False):
            if meta is None and name not in self.optional_outputs:
                raise TypeError(f"{self.name}: the result `{name}` is None; expected a tensor, as its annotation says")
        return Call(
            *given,
            outputs=outputs,
            residuals=tuple(shape(call) if needs_grad else None for shape in self.residuals.values()),
            gradients=tuple(self._gradient(call, group) for group in self.differentiable),
            describe=self.describe,
        )

    def run_reference(self, args: Sequence[Any]) -> Results:
        with torch_private.without_autocast():
            return self.apply_reference(dict(zip(self.names, args, strict=True)))

    def apply_reference(self, arguments: dict[str, Any]) -> Results:
        """The function on its arguments by name, with no history for what is not differentiable. Dynamo traces it."""
        for name in self.list_names:
            if arguments[name] is not None:
                arguments = {**arguments, name: list(arguments[name])}
        results = as_tuple(self.reference(**arguments))
        if not self.non_differentiable:
            return results
        # A copy, because the caller may change it in place, and autograd may have saved it for another result.
        return tuple(
            result.detach().clone()
            if result is not None and self.output_names[i] in self.non_differentiable
            else result
            for i, result in enumerate(results)
        )

    def _check(self, call: Call) -> None:
        if self.argument_dtypes and (outside := first_outside(self.argument_dtypes, call.args)):
            name, dtype, expected = outside
            found = f"is {dtype}" if isinstance(call.args.get(name), torch.dtype) else f"has dtype {dtype}"
            raise call.error(name, found, expected, TypeError)
        if self.seed and (seed := call[self.seed]) and seed.shape:
            raise call.error(self.seed, f"has shape {list(seed.shape)}", "no dimensions")
        if self.check:
            self.check(call)

    def _infer(self, metas: Sequence[Any]) -> tuple[TensorMeta | None, ...]:
        with torch_private.without_user_modes(), torch_private.without_transforms():
            args = nested.mapped(TensorMeta, lambda meta: meta.empty(torch.device("meta")), metas)
            run, given = partial(self.run_reference, args), dict(zip(self.names, args, strict=True))
            outputs = run() if self.is_built_in else effects.run_watched(self.name, run, given)
            return tuple(None if out is None else TensorMeta.contiguous(out.shape, out.dtype) for out in outputs)

    def _gradient(self, call: Call, group: tuple[str, ...]) -> Any:
        for name in group:
            if name in call.needs_grad:
                value, keep = call[name], self.gradients_keep_order
                if isinstance(value, tuple):
                    return tuple(m.dense(keep_order=keep) if takes_gradient(m.dtype) else None for m in value)
                return value.dense(keep_order=keep)
        return None


def requires_grad(value: Any) -> bool:
    """A list does if any of its tensors does."""
    if isinstance(value, Tensor):
        return value.requires_grad
    return isinstance(value, (tuple, list)) and any(map(requires_grad, value))


def _shape_alone(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, (0,) * tensor.ndim)


def _without_strides(meta: TensorMeta) -> TensorMeta:
    return dataclasses.replace(meta, strides=(0,) * meta.ndim)


CATALOGUE: dict[str, OpSpec] = {}


def find_spec(op: Op) -> OpSpec:
    """The spec of a registry name, or of the op itself."""
    name = op if isinstance(op, str) else getattr(op, "opdock_name", None)
    if name is None:
        raise TypeError(f"`op` is {op!r}; expected an opdock op or its name, such as 'llm.rms_norm'")
    if why := why_unknown(name):
        raise ValueError(why)
    return CATALOGUE[name]


def why_unknown(name: str) -> str:
    """An empty string if the op is defined. If need be, this imports the package that has its family."""
    problems = [] if name in CATALOGUE else libraries.load(name)
    if name in CATALOGUE:
        return ""
    return f"unknown op {name!r}: {'; '.join(problems)}" if problems else unknown_name("op", name, CATALOGUE)
