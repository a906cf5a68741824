"""What a model's output holds in place of logits that were never computed. It computes them if they are used.

None would not do: transformers leaves it out of a tuple, so `output[1]` would silently be the next field.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdock.runtime import torch_private
from opdock.runtime.dispatch import autocast_dtype

_MESSAGE = (
    "this call's logits cannot be computed {}: opdock's fused loss left them out. "
    "To keep them, call opdock.integrations.transformers.patch(model, fused_loss=False), or pass no labels"
)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"
_OTHER_USES = "getitem setitem len bool int float neg abs eq ne lt le gt ge array iadd isub imul itruediv"


class DroppedLogits:
    """Stands for the tensor in its methods, its operators and torch's functions. A copy cannot compute it."""

    _compute: Callable[[], Tensor] | None = None
    _dtype: torch.dtype | None = None

    def __init__(self, replicas: object = None) -> None:
        """DataParallel gathers an unknown type by calling it on a lazy zip of the replicas' values."""

    def _value(self) -> Tensor:
        if self._compute is None:
            raise RuntimeError(_MESSAGE.format("from a copy of the output, or under torch.compile or FSDP"))
        return self._compute()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_values(args), **{name: _values(value) for name, value in (kwargs or {}).items()})

    def __iter__(self) -> Iterator[Any]:
        yield from self._value()  # at the first item, so that such a zip can be made

    def __getattr__(self, name: str) -> Any:
        """Wrappers probe an output's fields with hasattr, and accelerate widens them. Neither computes anything."""
        if name.startswith("_") or not hasattr(Tensor, name) or self._compute is None:
            raise AttributeError(f"no `{name}`. " + _MESSAGE.format("for that"))
        if name == "dtype":
            return self._dtype
        if name == "float":
            return lambda: _deferred(lambda: self._value().float(), torch.float32)
        if callable(getattr(Tensor, name)):
            return functools.partial(_call, name, self)
        return getattr(self._value(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return DroppedLogits, ()

    def __repr__(self) -> str:
        return "<logits dropped by opdock's fused loss>"


def _values(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_values, value))
    return value._value() if isinstance(value, DroppedLogits) else value


def _call(name: str, logits: DroppedLogits, *args: Any, **kwargs: Any) -> Any:
    return getattr(logits._value(), name)(*_values(args), **kwargs)


def _deferred(compute: Callable[[], Tensor], dtype: torch.dtype) -> DroppedLogits:
    """The logits are computed once, in the grad mode of now."""
    logits, has_grad = DroppedLogits(), torch.is_grad_enabled()

    @functools.cache
    def once() -> Tensor:
        with torch_private.outside_inference(), torch.set_grad_enabled(has_grad):
            return compute()

    logits._compute, logits._dtype = once, dtype
    return logits


def dropped_logits(hidden: Tensor, head: nn.Linear, softcap: float | None) -> DroppedLogits:
    """FSDP frees the weight after the call, and would not see a gradient that came through these logits."""
    if torch.compiler.is_compiling() or getattr(head, "_is_fsdp_managed_module", False):
        return DROPPED
    operands = [tensor for tensor in (hidden, head.weight, head.bias) if tensor is not None]

    def versions() -> list[int]:
        return [tensor._version for tensor in operands if not tensor.is_inference()]

    # An optimiser that writes through `.data` leaves the version alone, but hardly a whole column of the weight.
    before, column = versions(), operands[1].detach()[:, :1].clone()
    dtype = autocast_dtype(hidden) or hidden.dtype

    def compute() -> Tensor:
        if versions() != before or not torch.equal(operands[1].detach()[..., :1], column):
            raise RuntimeError(_MESSAGE.format("once the head or its input has changed"))
        with torch_private.without_autocast():
            logits = F.linear(*[tensor.to(dtype) for tensor in operands])
            return logits if softcap is None else torch.tanh(logits / softcap) * softcap

    return _deferred(compute, dtype)


for _name in (*_OTHER_USES.split(), *_ARITHMETIC.split(), *(f"r{name}" for name in _ARITHMETIC.split())):
    setattr(
        DroppedLogits, f"__{_name}__", lambda self, *args, name=f"__{_name}__", **rest: _call(name, self, *args, **rest)
    )

DROPPED = DroppedLogits()
torch_private.register_pytree(DroppedLogits, "opdock.DroppedLogits", (), lambda _: ([], None), lambda *_: DROPPED)
