"""Holds what a kernel returns to what the op's spec declares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.base.errors import PluginError
from opdock.runtime.schema.call import TensorMeta, dtype_name

Results = tuple[Any, ...]  # tensors, and None where the spec asks for nothing


def as_tuple(result: Any) -> Results:
    """An op with one output returns it bare."""
    return (result,) if isinstance(result, Tensor) else tuple(result)


def conform(
    returned: Any,
    names: Sequence[str],
    expected: Sequence[TensorMeta | None],
    inputs: Sequence[Any],
    device: torch.device,
    who: str,
) -> Results:
    """`returned` as a tuple of fresh tensors in the expected layouts: the very same object, if it is that already.

    A wrong count, shape, dtype or device is the kernel's fault, and an error.
    """
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) > len(expected):
        raise PluginError(f"{who} returned {len(results)} values; expected ({', '.join(names)})")
    results += [None] * (len(expected) - len(results))
    taken = {value.untyped_storage().data_ptr() for value in inputs if isinstance(value, Tensor)}
    for position, meta in enumerate(expected):
        tensor = results[position]
        if meta is None:
            results[position] = None
            continue
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype, tensor.device) != (
            meta.shape,
            meta.dtype,
            device,
        ):
            found = _show(TensorMeta.of(tensor), tensor.device) if isinstance(tensor, Tensor) else repr(tensor)
            raise PluginError(f"{who} returned {found} for `{names[position]}`; expected {_show(meta, device)}")
        if not _laid_out_as(tensor, meta) or tensor.untyped_storage().data_ptr() in taken:
            tensor = meta.empty(device).copy_(tensor)
        elif torch_private.is_view(tensor):
            tensor = tensor.detach()  # autograd forbids in-place changes to a view made inside a Function
        taken.add(tensor.untyped_storage().data_ptr())
        results[position] = tensor
    unchanged = type(returned) is tuple and len(returned) == len(results)
    if unchanged and all(new is old for new, old in zip(results, returned, strict=True)):
        return returned  # type: ignore[no-any-return]
    return tuple(results)


def _laid_out_as(tensor: Tensor, meta: TensorMeta) -> bool:
    strides = zip(meta.shape, tensor.stride(), meta.strides, strict=True)
    return not tensor.storage_offset() and all(size == 1 or found == wanted for size, found, wanted in strides)


def _show(meta: TensorMeta, device: torch.device) -> str:
    return f"{dtype_name(meta.dtype)} {list(meta.shape)} on {device}"
