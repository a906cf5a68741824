"""Reads a function's bytecode for what a trace or a run on numbers would not show."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType

_WRITES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR", "DELETE_GLOBAL")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_IRREGULAR = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


def nested(code: CodeType) -> Iterator[CodeType]:
    """Itself, and the code of its comprehensions and lambdas."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.cache
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(i for part in nested(code) for i in dis.get_instructions(part) if i.opname != "EXTENDED_ARG")


def _variable(instruction: dis.Instruction) -> str:
    """The local variable that it leaves on top of the stack, if any. Python 3.13 loads two at a time."""
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return ""
    return instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval  # type: ignore[no-any-return]


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _identity_tests(code: CodeType) -> Iterator[dis.Instruction | None]:
    """For each `is`: the instruction that loads what is compared with None, or None for any other comparison."""
    steps = instructions(code)
    for i, step in enumerate(steps):
        if step.opname.endswith(("_IF_NONE", "_IF_NOT_NONE")):
            yield steps[i - 1]
        elif step.opname == "IS_OP":
            yield steps[i - 2] if steps[i - 1].opname.startswith("LOAD_CO") and steps[i - 1].argrepr == "None" else None


def tests_for_none(code: CodeType) -> bool:
    return any(_identity_tests(code))


@functools.cache
def why_untraceable(code: CodeType) -> str:
    """What it may do that leaves no mark in a trace of its tensor ops, apart from its use of globals."""
    names = {step.opname for step in instructions(code)}
    if code.co_freevars:
        return "calls super()" if "__class__" in code.co_freevars else "is wrapped by other code"
    if code.co_flags & _IRREGULAR:
        return "takes any arguments"
    if names.intersection(_WRITES):
        return "assigns to an attribute, an item or a global"
    if names & {"IMPORT_NAME", "SETUP_WITH", "SETUP_FINALLY", "PUSH_EXC_INFO"}:
        return "has an import, a `with` or a `try`"
    if "MATCH_CLASS" in names or any(name.startswith("__") for part in nested(code) for name in part.co_names):
        return "looks at an object's class or its other special attributes"
    for tested in _identity_tests(code):
        if tested is None or not (tested.opname == "LOAD_ATTR" or _variable(tested) in _parameters(code)):
            return "compares objects with `is`"
    return ""


@functools.cache
def only_uses_attributes_of_self(code: CodeType) -> bool:
    """Whether any object with the same attributes can stand for its first parameter."""
    if not code.co_argcount or "__class__" in code.co_freevars:
        return False
    steps, self = instructions(code), code.co_varnames[0]
    for i, step in enumerate(steps):
        is_buried = step.opname.count("LOAD_FAST") == 2 and step.argval[0] == self
        is_passed_on = _variable(step) == self and steps[i + 1].opname not in (*_ATTRIBUTE_READS, "STORE_ATTR")
        is_captured = steps[i + 1 : i + 2] and steps[i + 1].opname == "BUILD_TUPLE" and self in code.co_cellvars
        if (is_buried or is_passed_on) and not is_captured and steps[i - 1].argval not in ("getattr", "hasattr"):
            return False
    return True


@functools.cache
def only_calls(code: CodeType, name: str) -> bool:
    """Whether it uses `self.<name>`, and only to call it, to read its attributes or to see that it is not None."""
    steps, uses = instructions(code), []
    for i, step in enumerate(steps):
        if step.opname in _ATTRIBUTE_READS and step.argval == name and _variable(steps[i - 1]) == code.co_varnames[0]:
            before, after = steps[i - 2].opname, steps[i + 1].opname
            is_called = step.opname == "LOAD_METHOD" or "NULL" in step.argrepr or "PUSH_NULL" in (before, after)
            if sys.version_info < (3, 11):  # it loads what it calls with keywords as it loads any value
                is_called = is_called or before != "LOAD_GLOBAL"
            uses.append(is_called or after in _ATTRIBUTE_READS or step in _identity_tests(code))
    return bool(uses) and all(uses)


@functools.cache
def needs_real_tensors(code: CodeType) -> bool:
    """Whether it tests a local's type, or calls one of torch's functions that ignore `__torch_function__`."""
    for step, after in itertools.pairwise(instructions(code)):
        is_type_test = step.opname == "LOAD_GLOBAL" and step.argval in ("isinstance", "type")
        if is_type_test and "LOAD_FAST" in after.opname and _variable(after) not in _parameters(code):
            return True
        if step.argval in ("F", "functional") and after.argval in ("tanh", "sigmoid", "hardsigmoid"):
            return True
    return bool({"is_tensor", "as_tensor", "apply"}.intersection(code.co_names))
