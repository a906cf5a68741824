"""What a model's output holds in place of logits that were never computed. It computes them if they are used.

None would not do: transformers leaves it out of a tuple, so `output[1]` would silently be the next field.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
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
_UNSEEN = ("register_hook", "retain_grad")  # the fused loss's gradient never passes through these logits


def _error(when: str) -> RuntimeError:
    return RuntimeError(_MESSAGE.format(when))


@dataclass(eq=False)
class _Recipe:
    """Computes the logits once, in the grad mode of the model's call."""

    compute: Callable[[], Tensor]
    dtype: torch.dtype
    has_grad: bool
    logits: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.has_grad and torch_private.in_function_forward():
            raise _error("inside an autograd.Function, which would lose their gradient")
        if self.logits is None:
            with torch_private.outside_inference(), torch.set_grad_enabled(self.has_grad):
                self.logits = self.compute()
        return self.logits


@dataclass(frozen=True)
class _Context:
    """Takes a recipe through a pytree, without making two outputs' structures differ."""

    recipe: _Recipe | None = field(compare=False)


class DroppedLogits:
    """Stands for the tensor in its methods, its operators and torch's functions. A copy cannot compute it."""

    _recipe: _Recipe | None

    def __init__(self, recipe: object = None) -> None:
        """DataParallel gathers an unknown type by calling it on a lazy zip of the replicas' values."""
        object.__setattr__(self, "_recipe", recipe if isinstance(recipe, _Recipe) else None)

    def _value(self) -> Tensor:
        if self._recipe is None:
            raise _error("from a copy of the output, or under torch.compile or FSDP")
        return self._recipe()

    def _widened(self) -> Any:
        recipe = self._recipe
        if recipe is None or recipe.logits is not None:
            return self._value().float()
        if recipe.dtype == torch.float32:
            return self
        return DroppedLogits(_Recipe(lambda: recipe.compute().float(), torch.float32, recipe.has_grad))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_values(args), **{name: _values(value) for name, value in (kwargs or {}).items()})

    def __iter__(self) -> Iterator[Any]:
        yield from self._value()  # at the first item, so that such a zip can be made

    def __getattr__(self, name: str) -> Any:
        """Wrappers probe an output's fields with hasattr, and accelerate widens them. Neither computes anything."""
        if name.startswith("_") or name in _UNSEEN or not hasattr(Tensor, name) or self._recipe is None:
            raise AttributeError(f"no `{name}`: " + _MESSAGE.format("for that"))
        if name == "dtype":
            return self._recipe.dtype
        if name == "float":
            return self._widened
        if callable(getattr(Tensor, name)):
            return functools.partial(_call, name, self)
        return getattr(self._value(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._value(), name, value)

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


def dropped_logits(hidden: Tensor, head: nn.Linear, softcap: float | None) -> DroppedLogits:
    """FSDP frees the weight after the call, and would not see a gradient that came through these logits."""
    if torch.compiler.is_compiling() or getattr(head, "_is_fsdp_managed_module", False):
        return DROPPED
    operands = [tensor for tensor in (hidden, head.weight, head.bias) if tensor is not None]

    def versions() -> list[tuple[int, bool]]:
        return [(tensor._version, tensor.requires_grad) for tensor in operands if not tensor.is_inference()]

    # An optimiser that writes through `.data` leaves the version alone, but hardly a whole column of the weight.
    before, column = versions(), operands[1].detach()[:, :1].clone()
    dtype = autocast_dtype(hidden) or hidden.dtype

    def compute() -> Tensor:
        if versions() != before or not torch.equal(operands[1].detach()[..., :1].nan_to_num(), column.nan_to_num()):
            raise _error("once the head or its input has changed")
        with torch_private.without_autocast():
            logits = F.linear(*[tensor.to(dtype) for tensor in operands])
            return logits if softcap is None else torch.tanh(logits / softcap) * softcap

    return DroppedLogits(_Recipe(compute, dtype, torch.is_grad_enabled()))


for _name in (*_OTHER_USES.split(), *_ARITHMETIC.split(), *(f"r{name}" for name in _ARITHMETIC.split())):
    setattr(
        DroppedLogits, f"__{_name}__", lambda self, *args, name=f"__{_name}__", **rest: _call(name, self, *args, **rest)
    )

DROPPED = DroppedLogits()
torch_private.register_pytree(
    DroppedLogits,
    "opdock.DroppedLogits",
    (),
    lambda logits: ([], logits._recipe and _Context(logits._recipe)),
    lambda _, context: DroppedLogits(context.recipe) if context else DROPPED,
)
