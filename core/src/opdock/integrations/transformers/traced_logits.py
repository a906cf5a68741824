"""What a head returns while the model is compiled or exported, where a tensor cannot be lazy."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from opdock.integrations.dropped_logits import DROPPED
from opdock.integrations.transformers.projection import Step, as_step, take

_STEPS = "__mul__ __rmul__ __truediv__ mul div tanh float to"
_OTHER_USES = "add radd sub rsub rtruediv pow neg abs matmul getitem len eq ne lt le gt ge iadd isub imul itruediv ipow"


class TracedLogits:
    """It notes the steps that a fused loss can take. Any other use puts the head's product into the graph."""

    def __init__(self, head: Any, hidden_states: Tensor, steps: Sequence[Step] = ()) -> None:
        self.head, self.hidden_states, self.steps = head, hidden_states, tuple(steps)
        self.values: Any = None
        self.is_fused = False

    def read(self) -> Any:
        if self.values is None:
            self.values = take(self.steps, self.head(self.hidden_states))
        return self.values

    def as_output(self) -> Any:
        return DROPPED if self.is_fused and self.values is None else self.read()

    def then(self, name: str, others: Sequence[Any], options: Any) -> Any:
        step = as_step(name, others, self.steps) if self.values is None and not options else None
        return TracedLogits(self.head, self.hidden_states, (*self.steps, step)) if step else None

    def __setitem__(self, index: Any, value: Any) -> None:
        self.read()[index] = read(value)

    def contiguous(self) -> Any:
        return self if self.values is None else self.values.contiguous()

    @property
    def shape(self) -> Any:
        return torch.Size((*self.hidden_states.shape[:-1], self.head.weight.shape[0]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.hidden_states.device if name == "device" else getattr(self.read(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and (result := args[0].then("tanh", args[1:], kwargs)) is not None:
            return result
        return function(*map_aggregate(tuple(args), read), **{name: read(v) for name, v in (kwargs or {}).items()})


def read(value: Any) -> Any:
    return value.read() if isinstance(value, TracedLogits) else value


def _method(name: str, may_be_step: bool) -> Any:
    plain = getattr(operator, name.replace("__r", "__"), None) if name.startswith("__") else None
    is_reflected = name.startswith("__r")

    def method(self: TracedLogits, *args: Any, **kwargs: Any) -> Any:
        if may_be_step and (result := self.then(name, args, kwargs)) is not None:
            return result
        values, others = self.read(), [read(arg) for arg in args]
        if plain is None:
            return getattr(values, name)(*others, **kwargs)
        return plain(others[0], values) if is_reflected else plain(values, *others)

    return method


for _name in _STEPS.split():
    setattr(TracedLogits, _name, _method(_name, may_be_step=True))
for _name in _OTHER_USES.split():
    setattr(TracedLogits, f"__{_name}__", _method(f"__{_name}__", may_be_step=False))


def in_output(output: Any) -> Any:
    """A model's output, with what its caller should get in the place of each of these."""
    if isinstance(output, TracedLogits):
        return output.as_output()
    if not isinstance(output, dict | tuple | list):
        return output
    before = list(output.values() if isinstance(output, dict) else output)
    after = [in_output(value) for value in before]
    if all(old is new for old, new in zip(before, after, strict=True)):
        return output
    if isinstance(output, dict):
        return type(output)(**dict(zip(output.keys(), after, strict=True)))
    return type(output)(*after) if hasattr(type(output), "_fields") else type(output)(after)
