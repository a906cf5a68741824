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
from opdock.runtime.schema import effects
from opdock.runtime.schema.call import BackwardStrides, Call, IndexRule, RowAccess, Strides, TensorMeta, argument_error
from opdock.runtime.schema.results import as_tuple
from opdock.runtime.schema.signature import Parameter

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


@dataclass(frozen=True, eq=False)
class OpSpec:
    """An op as `define_op` declared it; that function documents the fields."""

    name: str
    reference: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    output_names: tuple[str, ...]
    output_type: Callable[..., Any] | None
    check: Callable[[Call], None] | None
    outputs: Mapping[str, Callable[[Call], TensorMeta]] | None
    residuals: Mapping[str, Callable[[Call], TensorMeta | None]]
    describe: Callable[[Call], Sequence[RowAccess]] | None
    forward: Callable[..., Any] | None
    backward: Callable[..., Any] | None
    differentiable: tuple[tuple[str, ...], ...]
    saves: tuple[str, ...]
    unread: Callable[[Call], Iterable[str]] | None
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
        """What backward takes."""
        return *(f"grad_{name}" for name in self.output_names), *self.saves

    @cached_property
    def saved_positions(self) -> tuple[int, ...]:
        """Where each saved tensor stands in (*arguments, *outputs, *residuals)."""
        return tuple(map((*self.names, *self.output_names, *self.residuals).index, self.saves))

    def unread_positions(self, call: Call) -> tuple[int, ...]:
        """Where the inputs that backward will not read stand in `saves`."""
        names = self.unread(call) if self.unread and call.needs_grad else ()
        return tuple(self.saves.index(name) for name in names if call[name] is not None)

    def saved(self, everything: Sequence[Any], unread: Iterable[int]) -> list[Any]:
        """What to save of (*arguments, *outputs, *residuals). Of an unread input, that is only its shape."""
        tensors = [everything[position] for position in self.saved_positions]
        for position in unread:
            tensor = tensors[position]
            tensors[position] = tensor.new_empty_strided(tensor.shape, (0,) * tensor.ndim)
        return tensors

    def backward_metas(self, call: Call) -> dict[str, TensorMeta | None]:
        """What backward takes, if each gradient lies as its output does and nothing repacks what was saved."""
        if not call.needs_grad:
            return {}
        everything = (*call.args.values(), *call.outputs, *call.residuals)
        saved: list[Any] = [everything[position] for position in self.saved_positions]
        for position in self.unread_positions(call):
            saved[position] = dataclasses.replace(saved[position], strides=(0,) * saved[position].ndim)
        return dict(zip(self.backward_names, (*call.outputs, *saved), strict=True))

    def for_planning(self, call: Call, unusual: Mapping[str, Strides | None] | None = None) -> Call:
        """`call` with its `backward_strides`: those of `backward_metas`, but for the `unusual` ones."""
        usual = {name: meta.strides if meta else None for name, meta in self.backward_metas(call).items()}
        return dataclasses.replace(call, backward_strides=BackwardStrides({**usual, **(unusual or {})}))

    def clean(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """All arguments in order, checked against their annotations. Missing ones at the end take their defaults."""
        full = (*args, *(parameter.default for parameter in self.parameters[len(args) :]))
        return tuple(p.clean(self.name, value) for p, value in zip(self.parameters, full, strict=True))

    def needs_grad(self, args: Sequence[Any]) -> frozenset[str]:
        if not torch.is_grad_enabled():
            return frozenset()
        return frozenset(
            name
            for name, value in zip(self.names, args, strict=False)
            if name in self.gradient_of and value is not None and value.requires_grad
        )

    def why_aten(self, args: Sequence[Any]) -> str:
        """Why this call must run as the reference's aten ops, under autograd, or an empty string."""
        if torch_private.transforms_active():
            return "torch.func and forward-mode AD need aten ops"
        for name, value in zip(self.names, args, strict=True) if torch.is_grad_enabled() else ():
            if isinstance(value, Tensor) and value.requires_grad and name not in self.gradient_of:
                return f"`{name}` requires a gradient, which only the reference gives"
        return ""

    def device_of(self, args: Sequence[Any]) -> torch.device:
        tensors = [(name, value) for name, value in zip(self.names, args, strict=True) if isinstance(value, Tensor)]
        if not tensors:
            raise TypeError(f"{self.name}: {', '.join(self.tensor_names)} are all None; expected at least one tensor")
        first, device = tensors[0][0], tensors[0][1].device
        for name, tensor in tensors:
            if tensor.device != device:
                expected = f"{device}, the device of `{first}`"
                raise argument_error(self.name, name, f"is on {tensor.device}", expected, ValueError)
        return device

    def call(self, args: Sequence[Any], needs_grad: frozenset[str]) -> Call:
        """Validate and describe cleaned arguments."""
        metas = [TensorMeta.of(value) if isinstance(value, Tensor) else value for value in args]
        return self.call_from_metas(metas, self.device_of(args), needs_grad)

    def call_from_metas(self, metas: Sequence[Any], device: torch.device, needs_grad: frozenset[str]) -> Call:
        dtypes = [meta.dtype for meta in metas if isinstance(meta, TensorMeta)]
        dtype = next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[0])
        args = dict(zip(self.names, metas, strict=True))
        call = Call(self.name, args, device, dtype, needs_grad, torch_private.deterministic(), environment.DEBUG)
        if self.check:
            self.check(call)
        return dataclasses.replace(
            call,
            outputs=tuple(shape(call) for shape in self.outputs.values()) if self.outputs else self._infer(metas),
            residuals=tuple(shape(call) if needs_grad else None for shape in self.residuals.values()),
            gradients=tuple(self._gradient(call, group) for group in self.differentiable),
            describe=self.describe,
        )

    def run_reference(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        with torch_private.without_autocast():
            result = self.reference(**dict(zip(self.names, args, strict=True)))
        return as_tuple(result)

    def _infer(self, metas: Sequence[Any]) -> tuple[TensorMeta, ...]:
        with torch_private.without_user_modes():
            args = [meta.empty(torch.device("meta")) if isinstance(meta, TensorMeta) else meta for meta in metas]
            run, given = partial(self.run_reference, args), dict(zip(self.names, args, strict=True))
            outputs = run() if self.is_built_in else effects.run_watched(self.name, run, given)
            return tuple(TensorMeta.contiguous(output.shape, output.dtype) for output in outputs)

    def _gradient(self, call: Call, group: tuple[str, ...]) -> TensorMeta | None:
        wanted: list[TensorMeta] = [call[name] for name in group if name in call.needs_grad]
        return wanted[0].dense(keep_order=self.gradients_keep_order) if wanted else None


CATALOGUE: dict[str, OpSpec] = {}


def find_spec(op: Op) -> OpSpec:
    """The spec of a registry name, or of the op itself."""
    name = op if isinstance(op, str) else getattr(op, "opdock_name", None)
    if name is None:
        raise TypeError(f"`op` is {op!r}; expected an opdock op or its name, such as 'llm.rms_norm'")
    if name not in CATALOGUE:
        raise ValueError(unknown_name("op", name, CATALOGUE))
    return CATALOGUE[name]
