"""Runs a module's own code on small random tensors, to compare it with an op's reference."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private


class StandIn:
    """A module with other values for some attributes, given by their paths, for a run of its code on numbers."""

    def __init__(self, owner: Any, values: Mapping[str, Any]) -> None:
        self.__owner, self.__values = owner, values

    def __getattr__(self, name: str) -> Any:
        if name in self.__values:
            return self.__values[name]
        value = getattr(self.__owner, name)
        if isinstance(value, MethodType) and value.__self__ is self.__owner:
            return MethodType(value.__func__, self)
        inner = {path.partition(".")[2]: v for path, v in self.__values.items() if path.startswith(f"{name}.")}
        return StandIn(value, inner) if inner else value


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Whatever the caller of `patch` has switched on, it must neither change nor see the traces and their runs."""
    with (
        torch_private.without_any_mode(),
        torch_private.without_function_modes(),
        torch_private.without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def numbers(*shapes: Sequence[int]) -> list[Tensor]:
    """Random fp32 tensors, the same every time."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]


def result_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """None if the code does not take such tensors."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError, AttributeError):
        return None


def agrees(found: Any, expected: Any) -> bool:
    """To fp32's rounding. In half precision nearly bit for bit, as one more rounding changes a value in four."""
    if isinstance(expected, tuple):
        return type(found) is tuple and len(found) == len(expected) and all(map(agrees, found, expected))
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.itemsize == 2:
        return bool((found != expected).float().mean() < 0.01) and torch.allclose(found, expected, rtol=2e-2, atol=1e-6)
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-5 * expected.abs().mean().item())
