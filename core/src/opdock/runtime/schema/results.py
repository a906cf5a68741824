"""Holds what a kernel returns to what the op's spec declares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.runtime.base import torch_private
from opdock.runtime.base.errors import PluginError
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import TensorMeta, dtype_name

Results = tuple[Any, ...]  # tensors, sequences of them for a list's gradient, and None where the spec asks for nothing


def as_tuple(result: Any) -> Results:
    """An op with one output returns it bare."""
    return (result,) if isinstance(result, Tensor) else tuple(result)


def present(results: Sequence[Any], expected: Sequence[TensorMeta | None]) -> Results:
    """The first of `results`, with None for each that the call does not have."""
    return tuple([None if meta is None else results[position] for position, meta in enumerate(expected)])


def conform(
    returned: Any,
    names: Sequence[str],
    expected: Sequence[Any],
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
    if tuple in map(type, inputs):
        inputs = nested.flat(inputs)
    if tuple in map(type, expected):
        return _conform_lists(returned, results, names, expected, inputs, device, who)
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


def _conform_lists(
    returned: Any, results: list[Any], names: Sequence[str], expected: Sequence[Any], *rest: Any
) -> Results:
    labels: list[str] = []
    items: list[Any] = []
    for name, result, metas in zip(names, results, expected, strict=True):
        if not isinstance(metas, tuple):
            labels.append(name)
            items.append(result)
        elif isinstance(result, tuple | list) and len(result) == len(metas):
            labels += [f"{name}[{index}]" for index in range(len(metas))]
            items += result
        else:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            raise PluginError(f"{rest[-1]} returned {found} for `{name}`; expected a sequence of {len(metas)}")
    given = tuple(items)
    mended = conform(given, labels, nested.flat(expected), *rest)
    if mended is given and type(returned) is tuple and len(returned) == len(results):
        return returned
    return nested.grouped(mended, nested.lengths(expected))


def _laid_out_as(tensor: Tensor, meta: TensorMeta) -> bool:
    strides = zip(meta.shape, tensor.stride(), meta.strides, strict=True)
    return not tensor.storage_offset() and all(size == 1 or found == wanted for size, found, wanted in strides)


def _show(meta: TensorMeta, device: torch.device) -> str:
    return f"{dtype_name(meta.dtype)} {list(meta.shape)} on {device}"
