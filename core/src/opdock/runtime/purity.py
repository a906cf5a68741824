"""Tries a library's own op for what inferring its outputs does not show: on real arguments, and while tracing."""

import pickle
import random
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.runtime import effects, index_checks, reference, registry, torch_private
from opdock.runtime.call import Call, TensorMeta, span
from opdock.runtime.decision import unrecorded
from opdock.runtime.environment import log
from opdock.runtime.samples import same_bits
from opdock.runtime.spec import OpSpec

_COIN_FLIPS = 64  # runs of an op that may be drawing from Python's or NumPy's generator, to see a rare branch

_tried: set[Hashable] = set()


def check(spec: OpSpec, call: Call, step: str, args: Sequence[Any], *, serves: bool) -> None:
    """Raise if the op's own "forward" or "backward" is impure. `serves` is false if a kernel runs in its place.

    The full trial reads tensors on the host, so it runs once for each kind of call, and never during a capture.
    """
    kind = spec, step, call.device.type, call.needs_grad, *map(_kind_of, call.args.values())
    is_forward, is_new = step == "forward", kind not in _tried
    seen_on_meta = is_forward and not (spec.outputs or spec.forward)
    if not is_new and (seen_on_meta or not serves):
        return
    if registry.is_capturing(call.device):
        return
    if is_forward and (check_indices := index_checks.for_call(spec, call, None)):
        check_indices(*args)
    who = spec.name if is_forward else f"{spec.name}: its backward"
    function = partial(reference.forward if is_forward else reference.backward, spec, call)
    values = [value.detach() if isinstance(value, Tensor) else value for value in args]
    given = dict(zip(spec.names if is_forward else spec.backward_names, values, strict=True))
    try:
        with unrecorded(), torch_private.without_autocast(), torch_private.with_autograd():
            if is_new:
                _try(who, function, given)
            else:
                effects.run_watched(who, partial(function, *values), given)
    except effects.ImpureOpError:
        raise
    except Exception:
        log.debug("%s could not be checked for side effects", who, exc_info=True)
        if serves:  # the call itself will raise it, and the next one may be fit to try
            return
    _tried.add(kind)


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
    return bool(value) if isinstance(value, int | float | tuple) else value


def _try(who: str, function: Callable[..., Any], given: dict[str, Any]) -> None:
    """NumPy and native code bypass the watch, so the tensors themselves are compared too."""
    copies = {name: _copy(value) if isinstance(value, Tensor) else value for name, value in given.items()}
    run, state = partial(function, *copies.values()), _host_random_state()
    first = effects.run_watched(who, run, copies)
    for name, value in given.items():
        if isinstance(value, Tensor) and not same_bits(value, copies[name]):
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
    if first is None or same_bits(first, second):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        return False
    wide = torch.complex128 if first.is_complex() else torch.float64
    a, b = (tensor.cpu().to(wide).nan_to_num(0, 0, 0) for tensor in (first, second))
    return bool((a - b).abs().max() <= torch.finfo(first.dtype).eps ** 0.5 * a.abs().max())
