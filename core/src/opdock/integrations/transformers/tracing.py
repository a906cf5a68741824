"""Records the tensor ops of a module's method or of a function, as a torch.fx graph that holds for every call.

Tensors and floats are symbolic, so code that branches on a value, a shape or a dtype has no trace. Any other attribute
that it reads becomes an assumption. Code that could do more than its trace shows is never run.
"""

import builtins
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from opdock.integrations.transformers import activations, bytecode, numerics
from opdock.integrations.transformers.stock_code import Assumptions, Name, NoMatch, attribute, layers, named_by

_BUILTINS = frozenset({"float", "int", "len", "list", "range", "sum", "tuple", "zip"})  # none can look into a proxy
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_TENSOR_FIELDS = frozenset({"device", "dtype", "ndim", "shape", "T", "mT"})
CASTS = frozenset({"dtype", "float", "to", "type_as", "contiguous"})


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NoMatch(reason)

    return refuse


_in_place = _refuse("it writes to a tensor in place")


class _Proxy(fx.Proxy):
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = _in_place  # fx would make a new tensor
    __hash__ = __str__ = __format__ = _refuse("it branches on a tensor or a float")  # as in `x.dtype in {...}`

    def __len__(self) -> int:
        raise TypeError("it asks for a tensor's length")  # unpacking asks too, and ignores only this error

    def __getattr__(self, name: str) -> Any:
        if name in _TENSOR_FIELDS:
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        if name.startswith("__") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(name)
        return _in_place if name.endswith("_") else _Method(self, name)


class _Method(_Proxy, fx.proxy.Attribute):
    """Or what only has a method's name, as the `type` of a device has."""


class _Tracer(fx.proxy.GraphAppendingTracer):
    to_bool = _refuse("it branches on a tensor or a float")

    def __init__(self, ndim: int | None) -> None:
        super().__init__(fx.Graph())
        self._ndim = ndim

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def iter(self, obj: Any) -> Iterator[Any]:
        """Only for `*x.shape[:-1]` and the like, where the caller vouches for the number of dimensions."""
        shape, index = obj.node.args if obj.node.target is operator.getitem else (None, None)
        if self._ndim is None or not isinstance(index, slice) or name_of(shape) != "shape":
            raise NoMatch("it loops over a tensor or its shape")
        return (obj[i] for i in range(len(range(self._ndim)[index])))


def name_of(node: Any) -> str:
    """Of its op, the same for a method, a function and an operator. For a tensor's field, the field's."""
    if node.target is getattr:
        return str(node.args[1])
    return str(node.target if node.op == "call_method" else getattr(node.target, "__name__", node.op))


class _Symbolic:
    """Stands for a module, or for a child or a config of it, while its code is traced."""

    def __init__(self, recorder: "_Recorder", owner: Any, path: str) -> None:
        self.__recorder, self.__owner, self.__path = recorder, owner, path

    def __getattr__(self, name: str) -> Any:
        return self.__recorder.read(self, self.__owner, f"{self.__path}.{name}".removeprefix("."))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.__path:
            raise NoMatch("it calls itself")
        return self.__recorder.tracer.create_proxy("call_module", self.__path, args, kwargs)

    __bool__ = __eq__ = __ne__ = _refuse("it branches on an object")


@functools.cache
def _traceable_functions() -> frozenset[int]:
    return frozenset(id(f) for functions in torch.overrides.get_overridable_functions().values() for f in functions)


def role(path: str, module: Any) -> str:
    """What the module has at this path. A parametrised weight is not computed."""
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, module)
    if isinstance(owner, nn.Module) and parametrize.is_parametrized(owner, name):
        return "tensor"
    if not hasattr(owner, name) or isinstance(getattr(type(owner), name, None), property):
        return "missing"
    if isinstance(value := getattr(owner, name), nn.Module):
        has_state = any(True for _ in (*value.children(), *value.parameters(), *value.buffers()))
        return "layer" if has_state or isinstance(value, nn.Dropout | nn.Identity) else "activation"
    return "tensor" if isinstance(value, Tensor) else "layer" if name == "config" else "other"


class _Recorder:
    def __init__(self, module: Any, stock: Any, assumptions: Assumptions) -> None:
        self.module, self.stock, self.assumptions = module, stock, assumptions
        self.tracer = _Tracer(None)
        self._admitted: set[Any] = set()
        self._tests_for_none = self._looks_up_activations = False

    def admit(self, name: Name) -> Any:
        """The function of this name, once it and all that it calls are known to do only what a trace shows."""
        self.assumptions.watch(name)
        function = layers(name.value)[1] if isinstance(name.value, nn.Module) and layers(name.value)[1:] else name.value
        if not inspect.isfunction(function):
            raise NoMatch(f"it uses {name}, which cannot be traced")
        if reason := bytecode.why_untraceable(function.__code__):
            raise NoMatch(f"its {name.name} {reason}")
        if function not in self._admitted:
            self._admitted.add(function)
            self._tests_for_none |= bytecode.tests_for_none(function.__code__)
            self._admit_globals(function)
        return function

    def _admit_globals(self, function: Any) -> None:
        for step in bytecode.instructions(function.__code__):
            if step.opname == "LOAD_GLOBAL" and step.argval not in function.__globals__:
                value = getattr(builtins, step.argval, None)
                if step.argval not in _BUILTINS and not (isinstance(value, type) and issubclass(value, Exception)):
                    raise NoMatch(f"it calls {step.argval}, which cannot be traced")
        for name in named_by(function):
            if name.owner is Tensor:
                self.assumptions.trust(name)
            elif name.owner is math or isinstance(name.value, (ModuleType, *_CONSTANTS)):
                self.assumptions.watch(name)
            elif name.value is activations.by_name():
                self._looks_up_activations = True
                self.assumptions.watch(name)
            elif name.owner.__name__.partition(".")[0] == "torch" or id(name.value) in _traceable_functions():
                self.assumptions.trust(name)
                if id(name.value) not in _traceable_functions():
                    raise NoMatch(f"it uses {name}, which cannot be traced")
            else:
                self.admit(name)

    def read(self, view: _Symbolic, owner: Any, path: str) -> Any:
        name, require = path.rpartition(".")[2], functools.partial(self.assumptions.require, f"its {path}")
        self.assumptions.distinguish(self.module, functools.partial(role, path))
        if (found := role(path, self.module)) == "missing":
            raise NoMatch(f"its {path} is missing or is a property")
        if found != "other":
            if self._tests_for_none:
                require(f"self.{path} is not None")
            return self._symbol(path, Tensor) if found == "tensor" else _Symbolic(self, getattr(owner, name), path)
        value = getattr(owner, name)
        if type(value) is float or name == "training":
            require(f"type(self.{path}) is {{}}", type(value))
            return self._symbol(path, type(value))
        if isinstance(value, _CONSTANTS):
            require(f"type(self.{path}) is {{}} and self.{path} == {{}}", type(value), value)
            if isinstance(value, str) and self._looks_up_activations:
                activations.assume_entry(value, self.assumptions)
            return value
        if path == name and inspect.isfunction(getattr(self.stock, name, None)):
            if self.assumptions.is_overridden(owner, attribute(self.stock, name)):
                raise NoMatch(f"its {name} has been overridden")
            return MethodType(self.admit(attribute(self.stock, name)), view)
        require(f"self.{path} is {{}}", value)
        if id(value) not in _traceable_functions():
            raise NoMatch(f"its {path} is a {type(value).__name__}, which cannot be traced")
        return value

    def _symbol(self, path: str, kind: type) -> fx.Proxy:
        proxy = self.tracer.create_proxy("get_attr", path, (), {})
        proxy.node.meta["type"] = kind
        return proxy


@dataclass(frozen=True)
class Trace:
    function: Callable[..., Any]
    graph: fx.Graph
    parameters: tuple[str, ...]
    inputs: tuple[str, ...]  # those that are tensors
    constants: Mapping[str, Any]  # the others, and the values that they were traced with
    defaults: Mapping[str, Any]

    def run(self, inputs: Sequence[Tensor], *module: Any) -> Any:
        """The function itself, and not its trace, on real tensors. None if it does not take them."""
        return numerics.result_of(
            self.function, *module, **dict(zip(self.inputs, inputs, strict=True)), **self.constants
        )

    def attributes(self, kind: type) -> list[str]:
        """The paths of the module's tensors, or floats, that it reads."""
        return list({str(node.target): None for node in self.graph.nodes if node.meta.get("type") is kind})

    def children(self) -> list[str]:
        return list({str(node.target): None for node in self.graph.nodes if node.op == "call_module"})

    def require_ops(self, allowed: frozenset[str]) -> None:
        for node in self.graph.nodes:
            if node.op in ("call_function", "call_method") and name_of(node) not in allowed:
                raise NoMatch(f"it also uses `{name_of(node)}`")

    def odd_constants(self, usual: frozenset[Any]) -> list[Any]:
        """Constants besides these. A run on numbers could miss a tiny term or a far limit."""
        found: list[Any] = []
        for node in self.graph.nodes:
            if node.target is not getattr:
                fx.node.map_aggregate((node.args, node.kwargs), found.append)
        return [value for value in found if isinstance(value, (*_CONSTANTS[1:], torch.device)) and value not in usual]

    def binder(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """A function from a call's arguments to its tensors, or to None if the trace does not hold for them."""
        inputs, constants, defaults = self.inputs, dict(self.constants), dict(self.defaults)
        names, count = self.parameters, len(inputs)
        is_usual = inputs == names[:count] and all(defaults[name] is value for name, value in constants.items())

        def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if kwargs or len(args) != count or not is_usual:
                given = {**dict(zip(names, args, strict=False)), **kwargs}
                if len(given) != len(args) + len(kwargs) or any(name not in names for name in kwargs):
                    return None
                for name, value in constants.items():
                    found = given.get(name, defaults[name])
                    if type(found) is not type(value) or found != value:
                        return None
                args = tuple(given.get(name) for name in inputs)
            for arg in args:
                if not isinstance(arg, Tensor):
                    return None
            return args

        return bind


def trace(
    name: Name, module: nn.Module | None, assumptions: Assumptions, *, ndim: int | None = None, **constants: Any
) -> Trace:
    """Of a method of the module's own class, or of a function. Parameters are left at their defaults if that works."""
    recorder = _Recorder(module, name.owner, assumptions)
    function = recorder.admit(name)
    parameters = list(inspect.signature(function).parameters.values())[module is not None :]
    if any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        raise NoMatch(f"its {name.name} has keyword-only or positional-only parameters")
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    if not all(isinstance(value, _CONSTANTS) for value in defaults.values()):
        raise NoMatch(f"its {name.name} has an object for a default")
    if defaults:
        assumptions.require(f"a default of {name}", "{}.__defaults__ == {}", function, function.__defaults__)
    names, required, failure = tuple(p.name for p in parameters), len(parameters) - len(defaults), None
    optional = next((i for i, value in enumerate(defaults.values()) if value is not None), len(defaults))
    for count in dict.fromkeys((required, required + optional)):
        inputs = tuple(name for name in names[:count] if name not in constants)
        fixed = {name: value for name, value in (defaults | constants).items() if name not in inputs}
        tracer = recorder.tracer = _Tracer(ndim)
        proxies = {name: tracer.create_proxy("placeholder", f"input{i}", (), {}) for i, name in enumerate(inputs)}
        try:
            result = function(*[_Symbolic(recorder, module, "")] * (module is not None), **proxies, **fixed)
            tracer.graph.output(tracer.create_arg(result))
        except Exception as error:  # all that was admitted can fail only for want of real values
            failure = error
        else:
            return Trace(function, tracer.graph, names, inputs, fixed, defaults)
    raise failure if isinstance(failure, NoMatch) else NoMatch(f"its {name.name} cannot be traced: {failure}")
