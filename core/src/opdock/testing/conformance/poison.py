"""Fills the memory that a kernel is about to get, so that what it leaves unwritten, or writes past an end, shows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opdock.runtime.call import TensorMeta

NAN, LARGE = 0xFF, 0x5A  # as floats; an element that holds each in turn was never written

_ALLOCATORS = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
_GUARD = 4096  # bytes after each allocation


class Poison(TorchDispatchMode):
    """May be entered many times. Inside, each `torch.empty` holds `byte`, and is followed by a guard of the same."""

    def __init__(self, byte: int, device: torch.device, results: Iterable[TensorMeta | None]) -> None:
        super().__init__()
        self._byte, self._device = byte, device
        self._sizes = [meta.numel * meta.dtype.itemsize for meta in results if meta]
        self._guards: list[tuple[str, Tensor]] = []

    def __enter__(self) -> Any:
        # C++ code allocates unseen by a mode. It is likely to get the blocks that were freed last.
        blocks = [self._filled(size) for size in self._sizes for _ in range(3)]
        del blocks
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "aten" or func.overloadpacket.__name__ not in _ALLOCATORS:
            return result
        if result.device != self._device or result.layout is not torch.strided or result.numel() == 0:
            return result
        size = result.untyped_storage().nbytes()
        memory = self._filled(size + _GUARD)
        self._guards.append((f"{result.dtype} {list(result.shape)}", memory[size:]))
        return result.set_(memory.untyped_storage(), 0, result.shape, result.stride())

    def overrun(self) -> str | None:
        """The first allocation whose guard was written to."""
        return next((name for name, guard in self._guards if (guard.cpu() != self._byte).any()), None)

    def _filled(self, size: int) -> Tensor:
        return torch.full((size,), self._byte, dtype=torch.uint8, device=self._device)
