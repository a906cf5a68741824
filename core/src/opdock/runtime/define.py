"""`define_op`: the one door through which every op, built in or a library's, enters the runtime."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from opdock.runtime.base.errors import unknown_name
from opdock.runtime.dispatch.function import build_function
from opdock.runtime.plugins import registry
from opdock.runtime.schema.call import Call, RowAccess, TensorMeta
from opdock.runtime.schema.signature import TENSOR, read_parameters, read_results
from opdock.runtime.schema.spec import (
    CATALOGUE,
    CollectiveSharding,
    IndexRules,
    OpSpec,
    Samples,
    Sharding,
    Tolerance,
    Workload,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WORD = r"[a-z][a-z0-9]*(_[a-z0-9]+)*"  # no double underscore: that separates the parts of a torch.library name
_DEFAULT_TOLERANCE = Tolerance()


def define_op(
    name: str,
    *,
    check: Callable[[Call], None] | None = None,
    outputs: Mapping[str, Callable[[Call], TensorMeta | None]] | None = None,
    residuals: Mapping[str, Callable[[Call], TensorMeta | None]] | None = None,
    describe: Callable[[Call], Sequence[RowAccess]] | None = None,
    forward: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    differentiable: Sequence[str | tuple[str, ...]] | None = None,
    saves: Sequence[str] | None = None,
    unread: Callable[[Call], Iterable[str]] | None = None,
    own_inputs: Mapping[str, Sequence[str]] | None = None,
    gradients_keep_order: bool = False,
    differentiable_backward: bool = False,
    autocast: Sequence[str] = (),
    samples: Samples | None = None,
    workload: Workload | None = None,
    tolerance: Tolerance = _DEFAULT_TOLERANCE,
    before_widening: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    index_rules: IndexRules | None = None,
    check_indices: Callable[..., None] | None = None,
    from_data: Mapping[str, Callable[..., int | None]] | None = None,
    needs_kernel: bool = True,
    capturable: bool = True,
    dtypes: Sequence[torch.dtype] = (torch.float16, torch.bfloat16, torch.float32, torch.float64),
    argument_dtypes: Mapping[str, Sequence[torch.dtype]] | None = None,
    non_differentiable: Sequence[str] = (),
    seed: str | None = None,
    random_if: Callable[[Mapping[str, Any]], bool] | None = None,
    sharding: Sharding | CollectiveSharding | None = None,
) -> Callable[[_Function], _Function]:
    """Turn a typed function in plain PyTorch into an op that plugins can implement. Only `name` is required.

    A parameter is a Tensor, list[Tensor], int, float, bool, str, torch.dtype, Literal of strings or tuple[int, ...],
    with or without None. The result is a Tensor, or a tuple or NamedTuple of Tensor and `Tensor | None`.

    The function must be pure. The first call raises RuntimeError if it draws from a generator, writes to a tensor that
    it did not make, or uses a tensor that requires a gradient and is not an argument. A random op declares a `seed`.

    The same module may define an op again, as a notebook's cell does. That drops the kernels which `register_kernel`
    gave it, and the old function raises RuntimeError from then on.

    Args:
        name: "family.name", in lower case.
        check: raises `call.error(...)` for bad shapes, dtypes and values. Types and devices are checked already.
        outputs: a name and a shape function for each output. By default the reference runs on meta tensors. That
            of an optional output returns None where the reference does.
        residuals: the same for what forward computes only for backward. None from one means "not for this call".
        describe: the call's indexed memory accesses, for plans.
        forward: `(call, *arguments)`, returning the outputs and then the residuals. Needed only with residuals.
        backward: `(call, *output_gradients, *saved)`, returning a gradient for each entry of `differentiable`.
            That of a list is a sequence. It takes no gradient for an output that is integer, bool or
            `non_differentiable`. An optional output keeps its place unless it is declared so, and gets None when it
            has no gradient. By default autograd differentiates the reference.
        differentiable: the inputs that `backward` and kernels give gradients; by default every tensor. A tuple of names
            shares one gradient. If another input requires one, the call runs as plain PyTorch under autograd.
        saves: the inputs, outputs and residuals that backward takes; by default the tensor inputs and the residuals.
        unread: the saved inputs on whose values this call's gradients do not depend. Backward gets their shapes alone.
        own_inputs: for an output, the inputs on which no other output depends. They get no gradient, rather than
            zeros, if that output is not used.
        gradients_keep_order: gradients have their inputs' dimension order in memory, rather than being contiguous.
        differentiable_backward: `backward` can itself be differentiated, when given None for each residual.
            `create_graph` needs this unless every tensor input is saved.
        autocast: the operands of matrix products, which autocast casts.
        samples: `(make)`, yielding (label, keyword arguments) for conformance and the self-test, a small and
            ordinary one first. `make(*shape, dtype=..., high=2)` is a random CPU tensor; integers lie in [0, high).
        workload: `(make, rows, width=...)`, returning keyword arguments of that size, for conformance and for
            `opdock bench`, which leaves `width` at its default. `width` is the first tensor's last dimension.
        tolerance: how far a kernel may be from fp64.
        before_widening: for an op that is defined on a rounded intermediate value, which fp64 would not round. It turns
            a sample's arguments into others that have the same results and gradients, and need no such rounding.
        index_rules: `(arguments by name)`, yielding an `IndexRule` for each condition on the values of index tensors.
            It reads nothing to the host, and must survive bad values. A broken rule stops the program on every device.
        check_indices: `(call, *arguments)`, raising IndexError for what only the host can check. Core runs it before
            any kernel on the CPU, and elsewhere only with OPDOCK_DEBUG or before a reference that is not capturable.
        from_data: for an output whose size depends on data. It maps an optional int parameter to a function of the
            unchecked arguments, which gives its value when the caller passes None.
        needs_kernel: false if the reference is as good as a kernel, so that running it is no fallback.
        capturable: false if the reference reads a tensor on the host, so that no device graph can hold it.
        dtypes: those of the data that the reference takes, as `capabilities` reports them. `check` or
            `argument_dtypes` enforces them.
        argument_dtypes: the dtypes that each named tensor, list or dtype parameter may have. Core raises TypeError for
            others, before `check`.
        non_differentiable: the floating-point outputs that never require a gradient. Without `outputs`, their names
            are "output0", "output1" and so on.
        seed: the name of a parameter `Tensor | None = None`, an int64 scalar. If the caller gives None, core draws one
            from the generator of the tensors' device. `opdock.plugin.uniform` turns it into random numbers.
        random_if: `(unchecked arguments by name)`, false for a call that needs no seed, such as one with a dropout
            of 0. Core then draws nothing, and the seed stays None.
        sharding: the DTensors that the op takes, by running on their local shards. By default it takes none.
    """
    if not isinstance(name, str) or not re.fullmatch(rf"{_WORD}\.{_WORD}", name):
        raise ValueError(
            f"define_op: the name is {name!r}; expected 'family.name' in lower case, such as 'mylib.scale'"
        )

    def declare(reference: _Function) -> _Function:
        earlier = CATALOGUE.get(name)
        if earlier and (earlier.is_built_in or earlier.reference.__module__ != reference.__module__):
            raise ValueError(f"define_op: {name} is already defined, in {earlier.reference.__module__}")
        parameters = read_parameters(name, reference)
        optional, output_type = read_results(name, reference)
        output_names = tuple(outputs or (f"output{i}" for i in range(len(optional))))
        tensors = [parameter.name for parameter in parameters if parameter.is_tensor]
        groups = [tensor for tensor in tensors if tensor != seed] if differentiable is None else differentiable
        spec = OpSpec(
            name=name,
            reference=reference,
            parameters=parameters,
            output_names=output_names,
            optional_outputs=tuple(itertools.compress(output_names, optional)),
            output_type=output_type,
            check=check,
            outputs=outputs,
            residuals=dict(residuals or {}),
            describe=describe,
            forward=forward,
            backward=backward,
            differentiable=tuple((group,) if isinstance(group, str) else tuple(group) for group in groups),
            saves=(*tensors, *(residuals or ())) if saves is None else tuple(saves),
            unread=unread,
            own_inputs=dict(own_inputs or {}),
            gradients_keep_order=gradients_keep_order,
            differentiable_backward=differentiable_backward,
            autocast=tuple(autocast),
            samples=samples,
            workload=workload,
            tolerance=tolerance,
            before_widening=before_widening,
            index_rules=index_rules,
            check_indices=check_indices,
            from_data=dict(from_data or {}),
            needs_kernel=needs_kernel,
            capturable=capturable,
            dtypes=tuple(dtypes),
            argument_dtypes=_dtype_table(name, argument_dtypes or {}) | ({seed: (torch.int64,)} if seed else {}),
            non_differentiable=tuple(non_differentiable),
            seed=seed,
            random_if=random_if,
            sharding=sharding,
        )
        _check_spec(spec, len(optional))
        function = build_function(spec)
        CATALOGUE[name] = spec
        if earlier:
            registry.forget_op(name)
        return cast(_Function, function)

    return declare


def _dtype_table(op: str, table: Mapping[str, Sequence[torch.dtype]]) -> dict[str, tuple[torch.dtype, ...]]:
    for name, dtypes in table.items():
        if not (isinstance(dtypes, Sequence) and dtypes and all(isinstance(dtype, torch.dtype) for dtype in dtypes)):
            expected = "a list of one or more dtypes, such as [torch.int32]"
            raise ValueError(f"define_op({op}): `argument_dtypes` has {dtypes!r} for `{name}`; expected {expected}")
    return {name: tuple(dtypes) for name, dtypes in table.items()}


def _check_spec(spec: OpSpec, output_count: int) -> None:
    def require(condition: object, problem: str) -> None:
        if not condition:
            raise ValueError(f"define_op({spec.name}): {problem}")

    def require_known(keyword: str, names: Iterable[str], known: Sequence[str], kind: str = "tensor") -> None:
        for name in names:
            if name not in known:  # the message searches for near misses, which would slow every import
                require(False, f"`{keyword}` has an {unknown_name(kind, name, known)}")

    results = (*spec.output_names, *spec.residuals)
    found = len(spec.output_names)
    require(found == output_count, f"`outputs` has {found} entries; expected {output_count}, as the reference returns")
    require(len({*spec.names, *results}) == len(spec.names) + len(results), "a result needs a name of its own")
    require(spec.forward or not spec.residuals, "`residuals` needs a `forward` that returns them")
    require_known("differentiable", spec.gradient_of, spec.tensor_names)
    shared = {name for group in spec.differentiable if len(group) > 1 for name in group}
    require(shared.isdisjoint(spec.list_names), "a list of tensors cannot share its gradient in `differentiable`")
    require_known("non_differentiable", spec.non_differentiable, spec.output_names, "output")
    require_known("own_inputs", spec.own_inputs, spec.output_names, "output")
    require_known("own_inputs", itertools.chain(*spec.own_inputs.values()), [*spec.gradient_of], "differentiable input")
    if spec.seed is not None:
        seeds = [p.name for p in spec.parameters if p.kind is TENSOR and p.optional and p.default is None]
        require(spec.seed in seeds, f"`seed` is {spec.seed!r}; expected the name of a parameter `Tensor | None = None`")
        require(spec.seed not in spec.gradient_of, "the seed cannot be `differentiable`")
        require(len(spec.tensor_names) > 1, "the seed takes its device from another tensor, and there is none")
    require(spec.seed or not spec.random_if, "`random_if` needs a `seed`")
    require_known("argument_dtypes", spec.argument_dtypes, spec.typed_names, "tensor or dtype parameter")
    require_known("autocast", spec.autocast, spec.tensor_names)
    if spec.sharding is not None and not isinstance(spec.sharding, CollectiveSharding):
        sharding = spec.sharding
        is_sound = isinstance(sharding, Sharding) and isinstance(sharding.dims, slice) and sharding.inputs
        require(is_sound, f"`sharding` is {sharding!r}; expected one such as Sharding(['x'], slice(-1))")
        required = [parameter.name for parameter in spec.parameters if parameter.is_tensor and not parameter.optional]
        require_known("sharding", sharding.inputs, required, "required tensor")
        excluded = spec.list_names or spec.optional_outputs or spec.seed or spec.from_data
        require(not excluded, "`sharding` cannot go with a list of tensors, an optional output, `seed` or `from_data`")
    require_known("saves", spec.saves, (*spec.tensor_names, *results))
    sizes = [parameter.name for parameter in spec.parameters if parameter.optional and not parameter.is_tensor]
    require_known("from_data", spec.from_data, sizes, "optional parameter")
    require(
        spec.backward or not spec.differentiable or set(spec.tensor_names) <= set(spec.saves),
        "without a `backward`, `saves` must hold every tensor input",
    )
