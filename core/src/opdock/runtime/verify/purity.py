"""Checks that a library's own op is pure: by test runs at its first call, and wherever autograd cannot see it."""

import dataclasses
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.base.environment import log
from opdock.runtime.execution import assertions, index_checks, reference
from opdock.runtime.plugins import registry
from opdock.runtime.schema import effects, nested
from opdock.runtime.schema.call import Call, TensorMeta, span
from opdock.runtime.schema.results import as_tuple
from opdock.runtime.schema.samples import same_bits
from opdock.runtime.schema.spec import OpSpec
from opdock.runtime.selection.decision import unrecorded

_COIN_FLIPS = 64  # runs of an op that may be drawing from Python's or NumPy's generator, to see a rare branch
_TF32_SHARE = 2**-8  # how far apart two fp32 results may be if only one of them used TF32

_tried: set[Hashable] = set()


def check(spec: OpSpec, call: Call, step: str, args: Sequence[Any], *, serves: bool) -> None:
    """Raise if the op's own "forward" or "backward" is impure. `serves` is false if a kernel runs in its place.

    The full check reads tensors on the host, so it runs once for each kind of call, and never during a capture.
    """
    kind = spec, step, call.device.type, call.needs_grad, *map(_kind_of, call.args.values())
    if kind in _tried or registry.is_capturing(call.device):
        return
    is_forward = step == "forward"
    if is_forward and (check_indices := index_checks.for_call(spec, call, None)):
        check_indices(*args)
    function = partial(reference.forward if is_forward else reference.backward, spec, call)
    try:
        with unrecorded(), torch_private.without_autocast(), torch_private.with_autograd():
            _try(_who(spec, step), function, _detached(spec, step, args))
    except effects.ImpureOpError:
        raise
    except Exception:
        log.debug("%s could not be checked for side effects", _who(spec, step), exc_info=True)
        if serves:  # the call itself will raise it, and the next one may be fit to try
            return
    _tried.add(kind)


def watched(spec: OpSpec, step: str, function: Callable[..., Any], *args: Any) -> Any:
    """Run the op's own "forward" or "backward". Autograd is on, to reveal a parameter that is not an argument."""
    with torch_private.with_autograd():
        given = _detached(spec, step, args)
        return effects.run_watched(_who(spec, step), partial(function, *given.values()), given)


def check_unfrozen(spec: OpSpec, call: Call, *args: Any) -> None:
    """Before a kernel runs: the op's function does not, so it cannot show that a parameter it reads now trains."""
    frozen = effects.frozen.get(spec.name)
    if frozen and (unfrozen := [ref() for ref in frozen.valuerefs() if getattr(ref(), "requires_grad", False)]):
        with unrecorded():
            watched(spec, "forward", partial(reference.forward, spec, call), *args)
        for tensor in unfrozen:  # the function detaches these
            frozen.pop(id(tensor), None)


def keeps_outputs(spec: OpSpec) -> bool:
    """Whether backward takes a copy of each output after the saved tensors, to compare with what it recomputes."""
    return not (spec.is_built_in or spec.backward)


def for_recomputing(spec: OpSpec, outputs: Sequence[Tensor | None], *, same_code: bool = False) -> OpSpec:
    """`spec`, whose function is watched and must give `outputs` again. `same_code` says that it gave them itself."""
    if spec.is_built_in:
        return spec

    def function(**given: Any) -> Any:
        is_traced = torch_private.tracing() and torch_private.dispatch_modes()
        if is_traced or not all(torch_private.is_plain(t) for t in nested.only(Tensor, given.values())):
            return spec.reference(**given)
        results = as_tuple(effects.run_watched(spec.name, partial(spec.reference, **given), given))
        for first, second in zip(outputs, results, strict=False):
            if first is not None and first.numel() and second is not None and second.requires_grad:
                _require_same(spec, first.detach(), second.detach(), given, same_code)
        return results

    return dataclasses.replace(spec, reference=function)


def _require_same(spec: OpSpec, first: Tensor, second: Tensor, given: dict[str, Any], same_code: bool) -> None:
    """Up to rounding: a kernel sums in its own order, and so may the same code when gradients are needed."""
    on_host = first.device.type == "cpu"
    if on_host and torch.equal(first, second):
        return
    eps = torch.finfo(first.dtype).eps
    if same_code and on_host:
        share = eps * (spec.tolerance.half if first.element_size() < 4 else spec.tolerance.full)
    else:
        share = max(eps**0.5, 0 if same_code else _TF32_SHARE)
    # A sum that cancels is far smaller than its terms, whose rounding it carries.
    terms = sum(_mass(t.detach()) for t in nested.only(Tensor, given.values()) if t.is_floating_point())
    floor = terms * (min(eps, torch.finfo(torch.float32).eps) if same_code else eps)
    alike = _mass(_wide(first) - _wide(second)) <= share * _mass(first) + floor
    message = (
        f"{spec.name} gave other results when backward ran it again, so its gradients would be wrong. A value that it "
        "reads has changed since forward, or its kernel disagrees with it; pass that value in as an argument"
    )
    if not on_host:
        assertions.assert_all(alike, message)
    elif not alike:
        raise effects.ImpureOpError(message)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _mass(tensor: Tensor) -> Tensor:
    return _wide(tensor).abs().nan_to_num_(0, 0, 0).sum()


def _who(spec: OpSpec, step: str) -> str:
    return spec.name if step == "forward" else f"{spec.name}: its backward"


def _detached(spec: OpSpec, step: str, args: Sequence[Any]) -> dict[str, Any]:
    pairs = zip(spec.names if step == "forward" else spec.backward_names, args, strict=True)
    return {name: nested.each(Tensor, Tensor.detach, value) for name, value in pairs}


def check_traced(spec: OpSpec, call: Call) -> None:
    """For an op that declares its outputs. An older Inductor drops a call with unused results before any `check`."""
    try:
        with torch_private.without_any_mode():
            given = {name: _example(value) for name, value in call.args.items()}
            effects.run_watched(spec.name, partial(spec.run_reference, list(given.values())), given)
    except effects.ImpureOpError:
        raise
    except Exception:  # it may need data, which is a reason to declare outputs
        log.debug("%s could not be checked for side effects on meta tensors", spec.name, exc_info=True)


def _example(value: Any) -> Any:
    """With the sizes that the trace began with. Computing with symbolic ones would add guards to the graph."""
    if isinstance(value, TensorMeta):
        return TensorMeta(_example(value.shape), value.dtype, _example(value.strides)).empty(torch.device("meta"))
    if isinstance(value, tuple):
        return tuple(map(_example, value))
    return value.node.hint if isinstance(value, torch.SymInt) else value


def _kind_of(value: Any) -> Hashable:
    """What code usually branches on. Exact sizes and numbers are left out, as they may differ on every call."""
    if isinstance(value, TensorMeta):
        return value.dtype, value == value.dense(), *(min(size, 2) for size in value.shape)
    if isinstance(value, tuple) and nested.only(TensorMeta, value):
        return len(value) > 1, frozenset(map(_kind_of, value))
    return bool(value) if isinstance(value, int | float | tuple) else value


def _try(who: str, function: Callable[..., Any], given: dict[str, Any]) -> None:
    """NumPy and native code bypass the watch, so the tensors themselves are compared too."""
    copies = {name: nested.each(Tensor, _copy, value) for name, value in given.items()}
    run, state = partial(function, *copies.values()), _host_random_state()
    first = effects.run_watched(who, run, copies)
    for (name, tensor), copy in zip(
        nested.named(Tensor, given.items()), nested.only(Tensor, copies.values()), strict=True
    ):
        if not same_bits(tensor, copy):
            raise effects.write_error(who, f"`{name}`")
    # Another thread may have moved that state, so only different results count.
    for _ in range(1 if _host_random_state() == state else _COIN_FLIPS):
        if not _alike(first, run()):
            raise effects.random_error(who, "two runs on the same arguments gave different results")


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, so that `contiguous` and `reshape` return views where they would in the call."""
    memory = tensor.as_strided((span(tensor.shape, tensor.stride()) if tensor.numel() else 0,), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def _host_random_state() -> tuple[object, bytes]:
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), pickle.dumps(numpy_random and numpy_random.get_state())


def _alike(first: Any, second: Any) -> bool:
    """Equal but for rounding, as a sum of atomics is."""
    if isinstance(first, tuple | list):
        return all(map(_alike, first, second))
    if first is None or second is None:
        return first is second
    if same_bits(first, second):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        return False
    wide = torch.complex128 if first.is_complex() else torch.float64
    a, b = (tensor.cpu().to(wide).nan_to_num(0, 0, 0) for tensor in (first, second))
    return bool((a - b).abs().max() <= torch.finfo(first.dtype).eps ** 0.5 * a.abs().max())
