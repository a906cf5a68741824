"""Logits that autograd treats as the head's result and the loss's input, though the fused loss never needed them.

    hidden, weight ─ Head ─ (Step ...) ─ Attach ─ logits ─ Loss ─ loss
           └──────── the fused op ─────────┘

Loss sends back a gradient that is lazy too. If it reaches Attach unread, it goes on through the fused op. If a hook or
another use of the logits has touched it, it goes through the steps and Head's plain products.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.integrations.transformers.lazy_tensor import LazyTensor, Values
from opdock.integrations.transformers.projection import Projection, as_step, take
from opdock.runtime.base import torch_private

LossOfLogits = Callable[[Tensor, Tensor], Tensor]  # and of the targets


def _deferred(ctx: Any, projection: Projection, fingerprint: Tensor, operands: Sequence[Tensor]) -> Any:
    ctx.projection, (hidden, weight, *_) = projection, operands
    ctx.save_for_backward(*operands)
    ctx.set_materialize_grads(False)
    shape, values = (*hidden.shape[:-1], weight.shape[0]), Values(projection.later(operands, fingerprint))
    return LazyTensor(shape, projection.result_dtype, hidden.device, values)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, fingerprint: Tensor, *operands: Tensor) -> Any:
        return _deferred(ctx, projection, fingerprint, operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        projection, operands = ctx.projection, ctx.saved_tensors
        hidden, weight = (tensor.to(projection.dtype) for tensor in operands[:2])
        with torch_private.without_autocast():
            rows = grad.flatten(0, -2)
            steps = (lambda: grad @ weight), (lambda: rows.T @ hidden.flatten(0, -2)), (lambda: rows.sum(0))
            needed = zip(ctx.needs_input_grad[2:], steps, strict=False)
            return None, None, *[step() if is_needed else None for is_needed, step in needed]


class _Step(torch.autograd.Function):
    """The last of its projection's steps."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, projection: Projection, fingerprint: Tensor, *operands: Tensor) -> Any:
        return _deferred(ctx, projection, fingerprint, operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        step = ctx.projection.steps[-1]
        if grad is not None and step[0] == "tanh":
            grad = torch.ops.aten.tanh_backward(grad, ctx.projection(*ctx.saved_tensors))
        elif grad is not None and step[0] != "float":  # autograd casts it back
            grad = take([step], grad)
        return grad, *(None,) * (len(ctx.needs_input_grad) - 1)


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
        grad: Any = LazyTensor(ctx.shape, projection.result_dtype, target.device, Values(lambda: gradient(compute())))
        grad._of_the_loss = projection, gradient.args[-1]
        return grad, *others


def _gradient(
    loss_of: LossOfLogits, target: Tensor, grad_loss: Tensor, logits: Tensor, *, create_graph: bool = False
) -> Tensor:
    with torch_private.with_autograd():
        # A node of its own, or the hooks on the logits would run for this gradient twice.
        logits = logits.view_as(logits) if create_graph else logits.detach().requires_grad_()
        return torch.autograd.grad(loss_of(logits, target), logits, grad_loss, create_graph=create_graph)[0]


class HeadLogits(LazyTensor):
    """Lazy logits on their way from the head to the loss. A step that the fused loss can take leaves them unread."""

    projection: Projection
    operands: Sequence[Tensor]
    _fingerprint: Tensor
    _lineage: list[weakref.ref["HeadLogits"] | None]  # all that came from one product, and None for each hook on them

    @staticmethod
    def of(projection: Projection, operands: Sequence[Tensor]) -> "HeadLogits":
        fingerprint = projection.fingerprint(operands)
        return HeadLogits._follow(
            _Head.apply(projection, fingerprint, *operands), projection, operands, fingerprint, []
        )

    @staticmethod
    def _follow(logits: Any, projection: Projection, operands: Any, fingerprint: Tensor, lineage: Any) -> "HeadLogits":
        vars(logits).update(projection=projection, operands=operands, _fingerprint=fingerprint, _lineage=lineage)
        logits.__class__ = HeadLogits
        lineage.append(weakref.ref(logits))
        return logits  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, self = getattr(function, "__name__", ""), args[0] if args else None
        with torch_private.without_subclass_functions():
            if isinstance(self, cls) and name in ("register_hook", "retain_grad"):
                self._lineage.append(None)
            elif isinstance(self, cls) and self.is_unread and not kwargs:
                step = as_step(name, args[1:], self.projection.steps)
                if (name == "contiguous" and len(args) == 1) or (step == ("float", 1) and self.dtype == torch.float32):
                    return self  # in inference mode these would reach the dispatcher, and read it
                if step:
                    projection, saved = replace(self.projection, steps=(*self.projection.steps, step)), self.operands
                    result = _Step.apply(self, projection, self._fingerprint, *saved)
                    return cls._follow(result, projection, saved, self._fingerprint, self._lineage)
            return function(*args, **kwargs or {})

    def forget_hooks(self) -> None:
        """For those that only wait for backward to begin."""
        self._lineage[:] = filter(None, self._lineage)

    def living_relatives(self) -> Callable[[], list["HeadLogits"]]:
        """A function that lists them, itself included, and that keeps none alive."""
        lineage = self._lineage
        return lambda: [each for ref in filter(None, lineage) if isinstance(each := ref(), HeadLogits)]

    @property
    def is_untouched(self) -> bool:
        """Whether nothing has read or written them, or could ask for their gradient or that of an earlier step."""
        return self.is_unread and None not in self._lineage and len(self.living_relatives()()) == 1

    def as_loss(self, fused: Tensor, loss_of: LossOfLogits, target: Tensor) -> Tensor:
        """`fused`, which the fused op found for `loss_of(self, target)`, with these logits in its history."""
        projection, saved = self.projection, (self._fingerprint, *self.operands)
        self.settle()
        if not fused.requires_grad:
            return fused
        loss: Tensor = _Loss.apply(
            _Attach.apply(self, fused, projection), fused.detach(), projection, loss_of, target, *saved
        )
        return loss

    def settle(self) -> None:
        """From now on they are any lazy tensor."""
        self.__class__ = LazyTensor  # type: ignore[assignment]
        del self.projection, self.operands, self._fingerprint, self._lineage
