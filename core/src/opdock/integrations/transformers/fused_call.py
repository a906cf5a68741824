"""One call of a language model with its head and its loss fused.

The stock forward still runs, on a view of the model in which the head defers its product and the loss function is
ours. So its arguments, its auxiliary loss and its output are those of whichever transformers is installed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdock.integrations.transformers import traced_logits
from opdock.integrations.transformers.guards import is_altered
from opdock.integrations.transformers.lazy_logits import HeadLogits
from opdock.integrations.transformers.projection import Projection, Step, scale_and_softcap
from opdock.integrations.transformers.replacement import FallBack
from opdock.integrations.transformers.traced_logits import TracedLogits
from opdock.ops import llm
from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.function import autocast_dtype
from opdock.runtime.plugins import registry


class _View:
    """A module on the way to the head, or the head. The module itself is untouched, for other threads' sake."""

    def __init__(self, call: "FusedCall", module: Any, path: Sequence[str], is_model: bool = False) -> None:
        self._call, self._module, self._path, self._is_model = call, module, path, is_model

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_call", "_module", "_path", "_is_model"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._module, name, traced_logits.read(value))

    def __getattr__(self, name: str) -> Any:
        if self._is_model and name == "loss_function":
            return self._call.loss
        value = getattr(self._module, name)
        return _View(self._call, value, self._path[1:]) if self._path and name == self._path[0] else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if not self._path:
            return self._call.head(module, *args, **kwargs)
        return module(*args, **kwargs) if is_altered(module) else type(module).forward(self, *args, **kwargs)


class _Deferring(TorchFunctionMode):
    """Lets a head be called through the hooks that bring its weight to the device."""

    def __init__(self, linear: Callable[..., Any]) -> None:
        self._linear = linear

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if function is F.linear else function)(*args, **kwargs or {})


class FusedCall:
    def __init__(self, model: Any, fall_back: FallBack) -> None:
        self._model, self._fall_back = model, fall_back
        self._unsettled: list[Callable[[], list[HeadLogits]]] = []

    def run(self, forward: Any, head_path: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = forward(_View(self, self._model, head_path, is_model=True), *args, **kwargs)
        if torch.compiler.is_compiling():
            return traced_logits.in_output(output)
        for logits in (logits for living in self._unsettled for logits in living()):
            logits.settle()
        return output

    def head(self, head: Any, input: Tensor) -> Any:
        if torch.compiler.is_compiling():
            return TracedLogits(head, input)
        if not is_altered(head):
            return self._linear(input, head.weight, head.bias)
        with _Deferring(self._linear):
            logits = head(input)
        if isinstance(logits, HeadLogits):
            logits.forget_hooks()  # FSDP's
        return logits

    def _linear(self, hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        operands = [tensor for tensor in (hidden_states, weight, bias) if tensor is not None]
        dtypes = {autocast_dtype(tensor) or tensor.dtype for tensor in operands}
        if torch_private.tracing() or len(dtypes) > 1 or not all(map(torch_private.is_plain, operands)):
            return F.linear(hidden_states, weight, bias)
        logits = HeadLogits.of(Projection(dtypes.pop(), registry.is_capturing(weight.device)), operands)
        self._unsettled.append(logits.living_relatives())
        return logits

    def loss(self, logits: Any, labels: Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Any:
        """Whatever the forward did with the logits must count, so they must be the head's, but for known steps."""
        is_traced = isinstance(logits, TracedLogits)
        if not (logits.values is None if is_traced else isinstance(logits, HeadLogits) and logits.is_untouched):
            self._fall_back("its logits are computed, or are used in a way that the fused loss cannot follow")
        elif vocab_size != logits.shape[-1]:  # the stock loss cuts the logits into rows of that size
            self._fall_back("its vocab_size is not its head's")
        elif is_traced:
            logits.is_fused, operands = True, (logits.hidden_states, logits.head.weight, logits.head.bias)
            return _fused_loss(None, operands, logits.steps, labels, *args, **kwargs)
        else:
            return _fused_loss(logits, logits.operands, logits.projection.steps, labels, *args, **kwargs)
        return self._model.loss_function(logits.read() if is_traced else logits, labels, vocab_size, *args, **kwargs)


def _fused_loss(
    logits: HeadLogits | None,
    operands: Sequence[Any],
    steps: Sequence[Step],
    labels: Tensor,
    /,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    x, weight, bias = operands[0], operands[1], operands[2] if len(operands) == 3 else None
    scale, softcap = scale_and_softcap(steps)
    target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    target = target.flatten().to(x.device)
    options: Any = {"ignore_index": ignore_index, "reduction": "mean" if num_items_in_batch is None else "sum"}
    loss = llm.fused_linear_cross_entropy(
        x.flatten(0, -2), weight, target, bias, softcap=softcap, logit_scale=scale, **options
    )
    if logits is not None:
        loss = logits.as_loss(loss, partial(_loss_of_logits, **options), target)
    # With no label left, stock's mean is NaN and its gradients are 0, even under a division by a count of 0. The fill
    # gives that value and stops the infinite gradient, without asking the device.
    is_empty = (target == ignore_index).all()
    if num_items_in_batch is None:
        return loss.float().masked_fill(is_empty, math.nan)
    count = num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    return loss.float().masked_fill(is_empty, 0) / count


def _loss_of_logits(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return llm.cross_entropy(logits.flatten(0, -2), target, **options)
