"""Fills the memory that a kernel is about to get, so that what it leaves unwritten, or writes past an end, shows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opdock.runtime.schema.call import TensorMeta

NAN, LARGE = 0xFF, 0x5A  # as floats; an element that holds each in turn was never written

_ALLOCATORS = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
_GUARD = 4096  # bytes after each allocation


class Freed:
    """On each entry, fills and frees blocks of the results' sizes. An allocator is likely to hand those out next."""

    def __init__(self, byte: int, device: torch.device, results: Iterable[TensorMeta | None]) -> None:
        self._byte, self._device = byte, device
        self._sizes = [meta.numel * meta.dtype.itemsize for meta in results if meta]

    def __enter__(self) -> None:
        blocks = [self.filled(size) for size in self._sizes for _ in range(3)]
        del blocks

    def __exit__(self, *exception: object) -> None:
        """Nothing is held."""

    def filled(self, size: int) -> Tensor:
        return torch.full((size,), self._byte, dtype=torch.uint8, device=self._device)


class Poison(TorchDispatchMode):
    """As Freed, which alone reaches C++. Besides, each `torch.empty` holds `byte` and is followed by a guard of it.

    A mode can change how a kernel runs, as by keeping torch.compile from a new frame. So run it once without it.
    """

    def __init__(self, byte: int, device: torch.device, results: Iterable[TensorMeta | None]) -> None:
        super().__init__()
        self._byte, self._device, self._freed = byte, device, Freed(byte, device, results)
        self._guards: list[tuple[str, Tensor]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        with self._freed:
            return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sizes = [(value, value.numel()) for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)]
        result = func(*args, **(kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor, size in sizes if tensor.numel() > size):
            # It was resized, and may grow into its guard.
            self._guards = [(name, guard) for name, guard in self._guards if guard.untyped_storage() is not storage]
        if getattr(func, "namespace", None) != "aten" or func.overloadpacket.__name__ not in _ALLOCATORS:
            return result
        if result.device != self._device or result.layout is not torch.strided or result.numel() == 0:
            return result
        size = result.untyped_storage().nbytes()
        memory = self._freed.filled(size + _GUARD)
        self._guards.append((f"{result.dtype} {list(result.shape)}", memory[size:]))
        return result.set_(memory.untyped_storage(), 0, result.shape, result.stride())

    def overrun(self) -> str | None:
        """The first allocation whose guard was written to."""
        return next((name for name, guard in self._guards if (guard.cpu() != self._byte).any()), None)
