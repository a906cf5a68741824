"""A tensor whose values are computed when an op first reads them. Its metadata and autograd cost nothing."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from opdock.integrations.dropped_logits import cannot_compute
from opdock.runtime.base import torch_private

aten = torch.ops.aten


@dataclass(eq=False)
class Values:
    """Shared by the tensors that are views of each other."""

    compute: Callable[[], Tensor] | None  # None once it has run
    tensor: Tensor | None = None


class LazyTensor(Tensor):
    _shared: Values

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, values: Values) -> Any:
        self = torch_private.wrapper_tensor(cls, shape, dtype, device)
        self._shared = values
        return self

    @property
    def is_unread(self) -> bool:
        return self._shared.tensor is None

    def _read(self) -> Tensor:
        values = self._shared
        if compute := values.compute:
            with torch.inference_mode(self.is_inference()), torch.no_grad(), torch_private.without_autocast():
                values.tensor, values.compute = compute(), None
        assert values.tensor is not None
        return values.tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls):
            if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
                raise RuntimeError(cannot_compute(f"for `{op.__name__}`, which changes their shape in place"))
            if (lazy := first._without_reading(op, args[1:], kwargs)) is not None:
                return lazy
        args, kwargs = map_aggregate((args, kwargs), lambda value: value._read() if isinstance(value, cls) else value)
        return op(*args, **kwargs)

    def _without_reading(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What wrappers do to each output: accelerate casts it or moves it to the first GPU, and DDP clones it.

        A user's own clone or detach reads the values, so that it outlives the optimizer's step.
        """
        compute, dtype = self._shared.compute, kwargs.get("dtype") or self.dtype
        if compute is None:
            return None
        if op is aten.view.default and tuple(args[0]) == self.shape:
            with torch.inference_mode(self.is_inference()):
                return LazyTensor(self.shape, self.dtype, self.device, self._shared)
        device = kwargs.get("device") or self.device
        is_cast = (
            op is aten._to_copy.default and (dtype, device) != (self.dtype, self.device) and dtype.is_floating_point
        )
        if not (is_cast or (op is aten.clone.default and torch_private.in_function_forward())):
            return None
        if device.type != self.device.type or kwargs.get("pin_memory"):
            return None
        if kwargs.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format):
            return None
        return LazyTensor(self.shape, dtype, device, Values(lambda: compute().to(device, dtype)))

    # What follows reaches a tensor's memory without the dispatcher.

    def _as_leaf(self) -> Tensor:
        return self._read().detach().requires_grad_(self.requires_grad)

    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._read().untyped_storage()

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._as_leaf().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._as_leaf().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_leaf().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._as_leaf(), memo) if self.is_leaf else super().__deepcopy__(memo)

    @property
    def data(self) -> Tensor:
        return self._read().data

    @data.setter
    def data(self, tensor: Tensor) -> None:
        found, own = ((each.shape, each.stride(), each.dtype, each.device) for each in (tensor, self))
        if found != own:
            raise RuntimeError(cannot_compute("in another shape, dtype or device, for `.data`"))
        self._shared = Values(None, tensor.detach())
