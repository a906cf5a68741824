"""Logits that autograd treats as the head's result and the loss's input, though the fused loss never needed them.

    hidden, weight ─ Head ──── Attach ─ logits ─ Loss ─ loss
           └──── the fused op ───┘

Loss sends back a gradient that is lazy too. If it reaches Attach unread, it goes on through the fused op. If a hook or
another use of the logits has touched it, it goes through Head's plain products.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.integrations.dropped_logits import cannot_compute
from opdock.integrations.transformers.lazy_tensor import LazyTensor, Values
from opdock.ops.floats import working_dtype
from opdock.runtime.base import torch_private

LossOfLogits = Callable[[Tensor, Tensor], Tensor]  # and of the targets


def soft_capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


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
    softcap: float | None
    is_captured: bool = False  # in a CUDA graph, whose replays would change the hidden states unseen

    def __call__(self, *operands: Tensor) -> Tensor:
        with torch_private.without_autocast():
            return soft_capped(F.linear(*[tensor.to(self.dtype) for tensor in operands]), self.softcap)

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


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, fingerprint: Tensor, *operands: Tensor) -> Any:
        ctx.projection, (hidden, weight, *_) = projection, operands
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        shape, values = (*hidden.shape[:-1], weight.shape[0]), Values(projection.later(operands, fingerprint))
        return LazyTensor(shape, projection.dtype, hidden.device, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        projection, operands = ctx.projection, ctx.saved_tensors
        hidden, weight = (tensor.to(projection.dtype) for tensor in operands[:2])
        with torch_private.without_autocast():
            if projection.softcap is not None:
                ratio = projection(*operands).to(working_dtype(grad.dtype)) / projection.softcap
                grad = (grad * (1 - ratio.square())).to(grad.dtype)
            rows = grad.flatten(0, -2)
            steps = (lambda: grad @ weight), (lambda: rows.T @ hidden.flatten(0, -2)), (lambda: rows.sum(0))
            needed = zip(ctx.needs_input_grad[2:], steps, strict=False)
            return None, None, *[step() if is_needed else None for is_needed, step in needed]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, fused: Tensor, projection: Projection) -> Tensor:
        ctx.projection = projection
        ctx.mark_dirty(logits)  # the model's forward already holds the tensor that it will return
        ctx.set_materialize_grads(False)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        projection, grad_loss = getattr(grad, "_of_the_loss", (None, None))
        if isinstance(grad, LazyTensor) and grad.is_unread and projection is ctx.projection:
            return None, grad_loss, None
        return grad, None, None


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, value: Tensor, projection: Projection, loss_of: LossOfLogits, *saved: Tensor
    ) -> Tensor:
        """`saved` is the target, the fingerprint and the operands. Backward frees them, and nothing else is large."""
        ctx.projection, ctx.loss_of, ctx.shape = projection, loss_of, logits.shape
        ctx.logits, ctx.version = weakref.ref(logits), torch_private.version(logits)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None) -> Any:
        others = (None,) * (len(ctx.needs_input_grad) - 1)
        if grad_loss is None:
            return None, *others
        projection, (target, fingerprint, *operands) = ctx.projection, ctx.saved_tensors
        gradient = partial(_gradient, ctx.loss_of, target, grad_loss.clone())
        if torch.is_grad_enabled():  # create_graph
            logits = ctx.logits()
            is_intact = logits is not None and torch_private.version(logits) == ctx.version
            return gradient(logits if is_intact else projection(*operands), create_graph=True), *others
        compute = projection.later(operands, fingerprint)
        grad: Any = LazyTensor(ctx.shape, projection.dtype, target.device, Values(lambda: gradient(compute())))
        grad._of_the_loss = projection, gradient.args[-1]
        return grad, *others


def _gradient(
    loss_of: LossOfLogits, target: Tensor, grad_loss: Tensor, logits: Tensor, *, create_graph: bool = False
) -> Tensor:
    with torch_private.with_autograd():
        # A node of its own, or the hooks on the logits would run for this gradient twice.
        logits = logits.view_as(logits) if create_graph else logits.detach().requires_grad_()
        return torch.autograd.grad(loss_of(logits, target), logits, grad_loss, create_graph=create_graph)[0]


class DeferredHead:
    """One call of a model's head."""

    def __init__(self, projection: Projection, operands: Sequence[Tensor]) -> None:
        self._projection, self._operands = projection, operands
        self._fingerprint = projection.fingerprint(operands)
        self.logits = _Head.apply(projection, self._fingerprint, *operands)

    def is_untouched(self, logits: Any) -> bool:
        """Whether these are its logits, and nothing has read or written them, or waits for their gradient."""
        return logits is self.logits and logits.is_unread and not torch_private.watches_gradient(logits)

    def as_loss_of_logits(self, fused: Tensor, loss_of: LossOfLogits, target: Tensor) -> Tensor:
        """`fused`, which the fused op found for `loss_of(self.logits, target)`, with the logits in its history."""
        if not fused.requires_grad:
            return fused
        logits, saved = _Attach.apply(self.logits, fused, self._projection), (self._fingerprint, *self._operands)
        loss: Tensor = _Loss.apply(logits, fused.detach(), self._projection, loss_of, target, *saved)
        return loss
