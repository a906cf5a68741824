"""Loads the compiled kernels for this CPU's instruction set, and calls them through ctypes, which releases the GIL."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from opdock.plugin import TensorMeta

# As Dtype in array.h, and Status in export.h.
_DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.int16: 3, torch.int32: 4, torch.int64: 5, torch.bool: 6}
_ERRORS = {
    1: (IndexError, "was given an index or an offset out of range"),
    2: (MemoryError, "could not allocate its working memory"),
    3: (TypeError, "was given a tensor of another dtype than its plan's"),
}
_CPU = torch.device("cpu")
_LARGE = 2**22  # bytes, from which a result gets huge pages


@cache
def instruction_set() -> str:
    """The one that torch's own kernels use, so ATEN_CPU_CAPABILITY lowers both."""
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


@cache
def load() -> ctypes.CDLL:
    with resources.as_file(resources.files(__package__) / f"kernels_{instruction_set()}.so") as path:
        return ctypes.CDLL(str(path))


@cache
def _function(name: str) -> tuple[Callable[[bytes], int], Callable[..., bytes]]:
    describe = load()[f"opdock_{name}_format"]
    describe.restype = ctypes.c_char_p
    return load()[f"opdock_{name}"], struct.Struct(describe()).pack


def run(name: str, *arguments: Any) -> None:
    """Call the C++ function `name`. A tensor or None is an `Array`, and a struct is given as its fields in turn."""
    function, pack = _function(name)
    fields = [torch.get_num_threads()]
    for argument in arguments:
        if argument is None:
            fields += 0, 0
        elif type(argument) is not int and isinstance(argument, Tensor):
            fields += argument.data_ptr(), _DTYPES[argument.dtype]
        else:
            fields.append(argument)
    if status := function(pack(*fields)):
        kind, message = _ERRORS[status]
        raise kind(f"opdock_cpu: {name} {message}")


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return on_huge_pages(torch.empty(shape, dtype=dtype, device=_CPU))


def allocate(meta: TensorMeta | None) -> Any:
    """A result, or None if it is not needed."""
    return meta and on_huge_pages(meta.empty(_CPU))


def on_huge_pages(tensor: Tensor) -> Tensor:
    """For a dense tensor that has not been written yet."""
    if (size := tensor.nbytes) >= _LARGE:
        run("advise_huge_pages", tensor.data_ptr(), size)
    return tensor


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def rows(tensor: Tensor | None, width: int) -> tuple[Tensor | None, int]:
    """A `Rows`: the tensor or a copy, and the stride between its rows of `width` adjacent elements."""
    if tensor is None or tensor.is_contiguous():
        return tensor, width
    matrix = tensor.reshape(-1, width)
    return (matrix, matrix.stride(0)) if matrix.stride(1) == 1 else (matrix.contiguous(), width)
