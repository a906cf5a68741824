"""Starts a compiled Triton kernel again, skipping the Python that binds and specialises its arguments."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor

from opdock.simt import Launch
from opdock_cuda import triton_compat
from opdock_cuda.triton_compat import Start, has_launch_hooks

_ALIGNMENT = 16  # Triton specialises a kernel on which of its pointers and integers are multiples of this
_compiled: dict[tuple[Any, ...], Any] = {}
_held_back: dict[int, list[Callable[[], None]]] = {}  # by thread


@dataclass(slots=True)
class Address:
    """All that Triton asks of a tensor. It keeps no memory alive."""

    pointer: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.pointer


@contextlib.contextmanager
def held_back() -> Iterator[list[Callable[[], None]]]:
    """In this block and thread no CachedLaunch starts its kernel. Each adds a function that compiles it to the list."""
    builds = _held_back[threading.get_ident()] = []
    try:
        yield builds
    finally:
        del _held_back[threading.get_ident()]


def is_holding_back() -> bool:
    return bool(_held_back)


class CachedLaunch(Launch):
    """A Launch has fixed scalars, dtypes and device, so pointer alignment is all that Triton could still specialise on.

    The first call with every pointer aligned keeps its compiled kernel, for like launches of other sizes too, and later
    calls go straight to Triton's C launcher. A call with a pointer that is not aligned goes through Triton.
    """

    _start: Start | None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if gcd(_ALIGNMENT, *pointers) != _ALIGNMENT or _held_back or has_launch_hooks():
            self.through_triton(tensors)
        elif self._start:
            self._start(pointers)
        else:
            device = next(tensor.get_device() for tensor in tensors if tensor is not None)
            variant = self._variant(tensors, device)
            if (compiled := _compiled.get(variant)) and (start := self._starter(compiled, device)):
                self._start = start
                start(pointers)
            else:
                compiled = _compiled[variant] = self.through_triton(tensors)
                self._start = self._starter(compiled, device)

    def _variant(self, tensors: Sequence[Tensor | None], device: int) -> tuple[Any, ...]:
        """Launches that agree in this run the same code: it holds all that Triton looks at, and no size."""
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        scalars = [(type(n), n == 1, n % _ALIGNMENT == 0, -(2**31) <= n < 2**31, n < 2**63) for n in self.scalars]
        return self.kernel, device, self.warps, repr((self.constants, self.options)), *dtypes, *scalars

    def _starter(self, compiled: Any, device: int) -> Start | None:
        trailing = *self.scalars, *self.constants.values()  # the constants only fill their places
        return triton_compat.c_launcher(compiled, self.grid, trailing, device)

    def with_descriptors(self, arguments: tuple[Any, ...]) -> None:
        """For a kernel that takes some tensors as TMA descriptors. The caller has aligned all of them."""
        if _held_back or has_launch_hooks():
            self.through_triton(arguments)
        elif self._start:
            self._start(arguments)
        else:
            device = next(value.get_device() for value in arguments if isinstance(value, Tensor))
            self._start = self._starter(self.through_triton(arguments), device)

    def through_triton(self, tensors: tuple[Tensor | None, ...]) -> Any:
        if (builds := _held_back.get(threading.get_ident())) is None:
            return super().through_triton(tensors)
        arguments = [Address(t.data_ptr(), t.dtype) if isinstance(t, Tensor) else t for t in tensors]
        builds.append(partial(self._build, arguments))
        return None

    def _build(self, arguments: Sequence[Any]) -> None:
        """Leaves the kernel and its C launcher in Triton's caches."""
        compiled = self.kernel.run(*arguments, *self.scalars, grid=self.grid, warmup=True, **self.keywords)
        triton_compat.build_launcher(compiled)
