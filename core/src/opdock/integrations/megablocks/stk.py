"""As much of `stk` as MegaBlocks needs outside its sparse path: two decorators, and names that must exist."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from opdock.runtime.dispatch.function import autocast_dtype, autocast_operand


def _no_sparse(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "MegaBlocks' sparse path needs stk's block-sparse products, which opdock does not supply; "
        "pass mlp_impl='grouped' to Arguments"
    )


class Matrix:
    __init__ = _no_sparse


def _outside_autocast(function: Callable[..., Any], *, cast: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor) and autocast_dtype(v)), None)
        if first is None:
            return function(*args, **kwargs)
        if cast:
            args = tuple(map(autocast_operand, args))
            kwargs = {name: autocast_operand(value) for name, value in kwargs.items()}
        with torch.autocast(first.device.type, enabled=False):
            return function(*args, **kwargs)

    return wrapper


def custom_fwd(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Under the autocast of the arguments' device, cast them as it would, and run with it off."""
    return _outside_autocast(forward, cast=True)


def custom_bwd(backward: Callable[..., Any]) -> Callable[..., Any]:
    return _outside_autocast(backward, cast=False)


MODULES: dict[str, dict[str, Any]] = {
    "stk": {"Matrix": Matrix},
    "stk.ops": dict.fromkeys(["dsd", "mul", "row_indices", "sdd"], _no_sparse),
    "stk.backend": {},
    "stk.backend.autocast": {"custom_fwd": custom_fwd, "custom_bwd": custom_bwd},
    "stk.backend.triton_kernels": dict.fromkeys(["dsd", "sdd"], _no_sparse),
}
