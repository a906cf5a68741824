"""Builds the function that users call. Its source is generated, so that the usual call binds no signature.

Only parameter names, which Python has already accepted as identifiers, are written into that source.
"""

import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.base.errors import CompileError
from opdock.runtime.dispatch import sharded
from opdock.runtime.dispatch.cache import CACHES, KernelCache, describe_call, replaced_error
from opdock.runtime.dispatch.eager import applier
from opdock.runtime.dispatch.template import Sizes
from opdock.runtime.dispatch.traced import Key, TracedOp
from opdock.runtime.dispatch.user_kernel import BoundUserKernel
from opdock.runtime.execution import reference
from opdock.runtime.schema import nested, seeds
from opdock.runtime.schema.results import as_tuple, present
from opdock.runtime.schema.signature import INT, INTS, REQUIRED, TENSORS, Parameter, is_dtensor
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection import policy
from opdock.runtime.selection.decision import note, recordings
from opdock.runtime.selection.fallbacks import announce
from opdock.runtime.selection.policy import Policy
from opdock.runtime.selection.selector import select

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # by op name

# Compiling the built-in ops' functions would be a fifth of `import opdock`, so each has this code until its first call.
_STUB = compile("def _op(*args, **kwargs): return _complete()(*args, **kwargs)", "<opdock>", "exec")
_incomplete: dict[str, Callable[[], object]] = {}

# All that could change a call's path, validity, kernel or plan is in its layout and sizes, so a hit needs no check.
_KEY_TEMPLATE = """\
def _key({names}):
    _grad = _grad_enabled()
    return ({layout}), ({sizes})
"""
_TEMPLATE = """\
def _op({signature}):
{steps}
    if _is_dynamo_compiling():
        if {has_dtensor}:
            _results = _on_shards({names})
            return {result}
        if _transforms_active():
            _results = _transformed({names})
            return {result}
        _results = _traced(_ambient.policy, {names})
        return {traced_result}
    _grad = _grad_enabled()
    try:
        _bound = _layouts[(_policy(), _dispatch_modes() or _transforms_active(), {layout})][{sizes}]
        ({options}) = _bound.options
    except _Exception:
        _bound = None
    if _bound is None:
        _results = _miss({names})
    elif {applies}:
        _results = _apply(_bound, {names})
    elif _recordings or not (_forward := _bound.trusted_forward):
        _results = _bound.forward({names})
    else:
        try:
            _results = _forward({names})
        except _CompileError:  # of a variant for other pointers; `forward` recovers from it
            _results = _bound.forward({names})
    return {result}
"""
_TENSOR_LAYOUT = "_type({0}), {0}.dtype, {0}.device, _grad and {0}.requires_grad, {0}.is_neg()"
_TENSOR_SIZES = "({0}.shape, {0}.stride())"


def autocast_dtype(value: Any) -> torch.dtype | None:
    """The dtype that autocast gives an operand of a matrix product, if it casts this one."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
        return None
    device_type = "cuda" if value.is_cuda else value.device.type
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def _may_autocast(value: Any) -> bool:
    """False in the usual case, which one test settles for all of a call's tensors."""
    if type(value) is not Tensor:
        return True
    return torch.is_autocast_enabled("cuda") if value.is_cuda else not value.is_cpu or torch.is_autocast_enabled("cpu")


def autocast_operand(value: Any) -> Any:
    if value is None:
        return value
    if type(value) in torch_private.PLAIN_TYPES and value.is_cuda and value.dtype == torch.get_autocast_dtype("cuda"):
        return value  # the usual case, without the cost of naming its device
    dtype = autocast_dtype(value)
    return value if dtype is None else value.to(dtype)


def _layout_of(parameter: Parameter) -> str:
    name = parameter.name
    if parameter.kind is TENSORS:
        fields = f"_type({name}), _tuple([({_TENSOR_LAYOUT.format('_item')}) for _item in {name}])"
    elif parameter.is_tensor:
        fields = _TENSOR_LAYOUT.format(name)
    elif parameter.kind is INTS:
        fields = f"_type({name}), *{name}, *_map(_type, {name}), None"
    else:  # 1, 1.0 and True are equal, but not equally valid
        return f"_type({name})" if parameter.kind is INT else f"_type({name}), {name}"
    return f"None if {name} is None else ({fields})" if parameter.optional else fields


def _sizes_of(parameter: Parameter) -> str:
    name = parameter.name
    if parameter.is_tensor:
        each = f"_tuple([{_TENSOR_SIZES.format('_item')} for _item in {name}])"
        sizes = each if parameter.kind is TENSORS else _TENSOR_SIZES.format(name)
        return f"None if {name} is None else " * parameter.optional + sizes
    return name if parameter.kind is INT else "None"


def _key_source(spec: OpSpec) -> dict[str, str]:
    layout = ", ".join(["_grad", "_any_autocast()", "_deterministic()", *map(_layout_of, spec.parameters)])
    return {"layout": layout, "sizes": "".join(f"{_sizes_of(parameter)}, " for parameter in spec.parameters)}


def _steps(spec: OpSpec) -> list[str]:
    """What happens to the arguments on every path, where autograd and compilers see it."""
    names = ", ".join(spec.names)
    steps = [f"if _isinstance({name}, _list): {name} = _tuple({name})" for name in spec.list_names]
    if casts := [f"{name} = _autocast{'_each' * (name in spec.list_names)}({name})" for name in spec.autocast]:
        steps.append(f"if _may_autocast({spec.autocast[0]}): {'; '.join(casts)}")
    steps += [f"if {name} is None: {name} = _from_data[{name!r}]({names})" for name in spec.from_data]
    if spec.seed:
        given = ", ".join(f"{name!r}: {name}" for name in spec.names)
        is_random = f" and _random_if({{{given}}})" if spec.random_if else ""
        steps.append(f"if {spec.seed} is None{is_random}: {spec.seed} = _draw_seed({names})")
    return steps


def _source(spec: OpSpec) -> str:
    signature: list[str] = []
    for position, parameter in enumerate(spec.parameters):
        if parameter.keyword_only and "*" not in signature:
            signature.append("*")
        signature.append(parameter.name + ("" if parameter.default is REQUIRED else f"=_defaults[{position}]"))
    count = len(spec.output_names)
    result = f"{'_output_type' * bool(spec.output_type)}({', '.join(f'_results[{i}]' for i in range(count))})"
    names = ", ".join(spec.names)
    return _TEMPLATE.format(
        names=names,
        applies="_bound.differentiates" + " or _bound.is_open" * (not spec.is_built_in),
        has_dtensor=" or ".join(f"_is_dtensor({name})" for name in spec.tensor_names) if spec.sharding else "False",
        signature=", ".join(signature),
        steps="\n".join(f"    {step}" for step in _steps(spec)),
        **_key_source(spec),
        options="".join(f"{parameter.name}, " for parameter in spec.parameters if not parameter.is_tensor),
        result=result,
        traced_result=result if count > 1 else "_results",
    )


class _Dispatcher:
    """The state behind one op's function, and its way for a call that is not in the cache."""

    def __init__(self, spec: OpSpec, key: Key) -> None:
        self.spec, self.key = spec, key
        self.cache = KernelCache(spec)
        self.traced = TracedOp(spec, self.cache, key)
        CACHES[spec.name] = self.cache

    @functools.cached_property
    def apply(self) -> Callable[..., Any]:
        return applier(self.spec)

    def miss(self, *given: Any) -> Any:
        spec, policy_text = self.spec, policy.current()
        given = nested.mapped(Tensor, _resolved, given)
        args = spec.clean(given, spec.sharding is not None)
        tensors = nested.only(Tensor, args)
        are_plain = all(map(torch_private.is_plain, tensors))
        if not are_plain and any(map(is_dtensor, tensors)):
            return sharded.run(spec, FUNCTIONS[spec.name], args)
        if reason := spec.why_aten(args):
            return self._as_aten(args, Policy.decode(policy_text), reason)
        if torch_private.dispatch_modes() or torch_private.jit_tracing() or not are_plain:
            return as_tuple(self.traced.op(policy_text, *args))

        layout, sizes = self.key(*given)
        describe = functools.partial(describe_call, spec, args, spec.needs_grad(args))
        bound = self.cache.find(policy_text, (policy_text, False, *layout), sizes, describe)
        applies = bound.differentiates or (isinstance(bound, BoundUserKernel) and bound.is_open)
        return self.apply(bound, *args) if applies else bound.forward(*args)

    def _as_aten(self, args: tuple[Any, ...], current: Policy, reason: str) -> Any:
        call = self.spec.call(args, frozenset())
        decision, _ = select(self.spec, call, current, veto=reason)
        announce(self.spec, decision, call, current)
        note(decision)
        return present(reference.run_transformed(self.spec, args), call.outputs)


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _execute(source: str, title: str, scope: dict[str, Any]) -> None:
    filename = f"<opdock {title}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # for tracebacks
    exec(compile(source, filename, "exec"), scope)


def _key_function(spec: OpSpec, scope: dict[str, Any]) -> Key:
    """It is compiled at its first call, so that the import does not pay for ops that are never used."""

    def key(*args: Any) -> tuple[tuple[Hashable, ...], Sizes]:
        if "_key" not in scope:  # Dynamo would warn about functools.cache
            source = _KEY_TEMPLATE.format(names=", ".join(spec.names), **_key_source(spec))
            _execute(source, f"{spec.name} key", scope)
        fields: tuple[tuple[Hashable, ...], Sizes] = scope["_key"](*args)
        return fields

    return key


def _retire(function: Any, op: str) -> None:
    """Kernels and graphs go by an op's name, so an old function would mix the two definitions."""

    def refuse(*args: Any) -> NoReturn:
        raise replaced_error(op)

    function.__globals__.update(_layouts={}, _miss=refuse, _traced=refuse, _transformed=refuse, _on_shards=refuse)


def build_function(spec: OpSpec) -> Callable[..., Any]:
    # No `__name__`: Dynamo would look these globals up in the module of that name.
    scope: dict[str, Any] = {
        "_Exception": Exception,
        "_CompileError": CompileError,
        "_recordings": recordings,
        "_transformed": lambda *args: reference.run_transformed(spec, args),
        "_is_dtensor": is_dtensor,
        "_on_shards": lambda *args: sharded.run(spec, function, args),
        "_map": map,
        "_type": type,
        "_isinstance": isinstance,
        "_list": list,
        "_tuple": tuple,
        "_defaults": [parameter.default for parameter in spec.parameters],
        "_output_type": spec.output_type,
        "_ambient": policy.ambient,
        "_policy": policy.current,
        "_may_autocast": _may_autocast,
        "_autocast": autocast_operand,
        "_autocast_each": lambda tensors: nested.each(Tensor, autocast_operand, tensors),
        "_draw_seed": seeds.draw,
        "_random_if": spec.random_if,
        "_from_data": spec.from_data,
        "_is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
        "_grad_enabled": torch.is_grad_enabled,
        "_any_autocast": torch_private.any_autocast,
        "_deterministic": torch_private.deterministic,
        "_dispatch_modes": torch_private.dispatch_modes,
        "_transforms_active": torch_private.transforms_active,
    }
    dispatcher = _Dispatcher(spec, _key_function(spec, scope))
    exec(_STUB, scope)
    function = scope["_op"]

    def complete() -> Callable[..., Any]:
        """Give the function its own code. Two threads may both do so."""
        scope.update(
            _layouts=dispatcher.cache.layouts,
            _apply=dispatcher.apply,
            _traced=dispatcher.traced.op,
            _miss=dispatcher.miss,
        )
        _execute(_source(spec), spec.name, scope)
        function.__defaults__, function.__kwdefaults__ = scope["_op"].__defaults__, scope["_op"].__kwdefaults__
        function.__code__ = scope["_op"].__code__.replace(co_name=spec.name.rpartition(".")[2])
        function.__dict__.pop("__signature__", None)
        _incomplete.pop(spec.name, None)
        return function  # type: ignore[no-any-return]

    scope["_complete"] = complete
    functools.update_wrapper(function, spec.reference)
    del function.__wrapped__  # tools that unwrap a function would run the reference instead
    function.opdock_name = spec.name
    if spec.is_built_in and "torch._dynamo" not in sys.modules:
        function.__signature__, _incomplete[spec.name] = inspect.signature(spec.reference), complete
    else:
        complete()
    if spec.name in FUNCTIONS:
        _retire(FUNCTIONS[spec.name], spec.name)
    FUNCTIONS[spec.name] = function
    return function  # type: ignore[no-any-return]


def complete_all() -> None:
    """Dynamo guards on a function's code and cannot trace the compiling of it, so this must run before it sees one."""
    for complete in _incomplete.copy().values():
        complete()
