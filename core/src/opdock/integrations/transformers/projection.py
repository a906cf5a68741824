"""A head's product, and the steps that models take between it and their loss: a scale, a softcap and a cast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.integrations.dropped_logits import cannot_compute
from opdock.runtime.base import torch_private

Step = tuple[str, float]  # "mul" or "div" and a number, or "tanh" or "float" and 1
_OPERATORS = {"__mul__": "mul", "__rmul__": "mul", "__truediv__": "div"}


def as_step(name: str, others: Sequence[Any], earlier: Sequence[Step]) -> Step | None:
    """For a tensor function and its other arguments, if a fused loss can still take the logits after it."""
    name = _OPERATORS.get(name, name)
    if name in ("mul", "div") and len(others) == 1 and type(others[0]) in (int, float) and 0 < others[0] < math.inf:
        return name, others[0]
    if (name == "float" and not others) or (name == "to" and len(others) == 1 and others[0] is torch.float32):
        return "float", 1
    return ("tanh", 1) if name == "tanh" and not others and ("tanh", 1) not in earlier else None


def take(steps: Sequence[Step], logits: Tensor) -> Tensor:
    for name, number in steps:
        logits = getattr(logits, name)(number) if name in ("mul", "div") else getattr(logits, name)()
    return logits


def scale_and_softcap(steps: Sequence[Step]) -> tuple[float, float | None]:
    """With which the steps are `softcap * tanh(scale * logits / softcap)`."""
    scale, outer = 1.0, None
    for name, number in steps:
        factor = 1 / number if name == "div" else number
        scale, outer = scale * factor, 1.0 if name == "tanh" else outer and outer * factor
    return (1.0 if abs(scale - 1) < 1e-12 else scale), outer


@cache
def _probe(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed factors for a row's elements, none near 0, and small enough that a float16 product stays finite.

    Half precision has too few values to give each column its own, so it gets 8 vectors, which tensor cores take in the
    same pass. Full precision gets one, which keeps it off the matrix product and its TF32 setting.
    """
    shape = (width, 8) if dtype.itemsize == 2 else (width,)
    with torch_private.without_any_mode():  # a mode must see the same ops on the first call as on later ones
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") - 0.5
        factors: Tensor = (noise + torch.full_like(noise, 0.25).copysign(noise)) / width**0.5
        return factors.to(dtype).to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class Projection:
    """The head of one call, apart from its tensors: the hidden states, the weight, and the bias if it has one."""

    dtype: torch.dtype
    is_captured: bool = False  # in a CUDA graph, whose replays would change the hidden states unseen
    steps: tuple[Step, ...] = ()

    @property
    def result_dtype(self) -> torch.dtype:
        return torch.float32 if ("float", 1) in self.steps else self.dtype

    def __call__(self, *operands: Tensor) -> Tensor:
        with torch_private.without_autocast():
            return take(self.steps, F.linear(*[tensor.to(self.dtype) for tensor in operands]))

    def fingerprint(self, operands: Sequence[Tensor]) -> Tensor:
        """The bias, and each row times a probe. A write through `.data`, as some optimizers make, bumps no version."""
        if self.is_captured:
            return operands[0].new_empty(0)
        hidden, weight, *bias = (tensor.detach() for tensor in operands)
        with torch_private.without_autocast():
            products = [x @ _probe(x.shape[-1], x.dtype, x.device) for x in (hidden.flatten(0, -2), weight)]
            return torch.cat([part.flatten() for part in (*products, *bias)]).nan_to_num_()

    def later(self, operands: Sequence[Tensor], fingerprint: Tensor) -> Callable[[], Tensor]:
        """A function that gives the logits that the operands have now, or raises."""
        operands = [tensor.detach() for tensor in operands]
        versions = _versions(operands)

        def compute() -> Tensor:
            if self.is_captured:
                raise RuntimeError(cannot_compute("in a CUDA graph"))
            if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in operands):
                raise RuntimeError(cannot_compute("once FSDP has freed the head's weight"))
            if _versions(operands) != versions or not torch.equal(self.fingerprint(operands), fingerprint):
                raise RuntimeError(cannot_compute("once the head or its input has changed"))
            return self(*operands)

        return compute


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [torch_private.version(tensor) for tensor in tensors]
