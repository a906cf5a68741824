"""A causal language model's forward with its head and loss fused.

The stock forward still runs, on a view of the model in which the head defers its product and the loss function is
ours. So its arguments, its auxiliary loss and its output are those of whichever transformers is installed.
"""

import importlib
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdock.integrations import patching
from opdock.integrations.dropped_logits import DROPPED
from opdock.integrations.transformers.guards import is_altered, why_weight_unsupported
from opdock.integrations.transformers.lazy_logits import DeferredHead, Projection, soft_capped
from opdock.integrations.transformers.stock_code import Name, attribute
from opdock.ops import llm
from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.function import autocast_dtype
from opdock.runtime.plugins import registry

OP = "llm.fused_linear_cross_entropy"
_SOURCE = "transformers.loss.loss_utils"
# The functions that make up the stock loss, and all that they may name.
_STOCK_LOSS = {
    "ForCausalLMLoss": "float nn functional pad contiguous view to device fixed_cross_entropy",
    "fixed_cross_entropy": "nn functional cross_entropy torch is_tensor to device",
}


class _View:
    """An object with some attributes replaced. The object itself, which other threads may be using, is untouched."""

    def __init__(self, viewed: Any) -> None:
        self._viewed = viewed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


class _UncappedConfig(_View):
    final_logit_softcapping = None


class _FusingModel(_View):
    """Lasts for one call."""

    def __init__(self, model: Any, capped: bool) -> None:
        super().__init__(model)
        self.config = _UncappedConfig(model.config) if capped else model.config
        self._softcap = model.config.final_logit_softcapping if capped else None
        self._deferred: DeferredHead | None = None

    def lm_head(self, hidden_states: Tensor) -> Any:
        head, self._hidden_states, self._deferred = self._viewed.lm_head, hidden_states, None
        if torch.compiler.is_compiling():
            return DROPPED
        operands = [tensor for tensor in (hidden_states, head.weight, head.bias) if tensor is not None]
        dtype = autocast_dtype(hidden_states) or hidden_states.dtype
        if torch_private.tracing() or not all(map(torch_private.is_plain, (hidden_states, head.weight))):
            return Projection(dtype, self._softcap)(*operands)
        projection = Projection(dtype, self._softcap, is_captured=registry.is_capturing(head.weight.device))
        self._deferred = DeferredHead(projection, operands)
        return self._deferred.logits

    def loss_function(self, logits: Any, labels: Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Any:
        """Whatever the forward did with the logits must count, so they must be the head's own and untouched."""
        head = self._viewed.lm_head
        is_heads = logits is DROPPED or (self._deferred is not None and self._deferred.is_untouched(logits))
        if is_heads and vocab_size == head.weight.shape[0]:  # the stock loss cuts the logits into rows of that size
            return self._fused_loss(labels, *args, **kwargs)
        if logits is DROPPED:
            logits = soft_capped(head(self._hidden_states), self._softcap)
        return self._viewed.loss_function(logits, labels, vocab_size, *args, **kwargs)

    def _fused_loss(
        self,
        labels: Tensor,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        head, x = self._viewed.lm_head, self._hidden_states
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.flatten().to(x.device)
        options: Any = {"ignore_index": ignore_index, "reduction": "mean" if num_items_in_batch is None else "sum"}
        operands = x.flatten(0, -2), head.weight, target, head.bias
        loss = llm.fused_linear_cross_entropy(*operands, softcap=self._softcap, **options)
        if self._deferred is not None:
            loss = self._deferred.as_loss_of_logits(loss, partial(_loss_of_logits, **options), target)
        # With no label left, stock's mean is NaN and its gradients are 0, even under a division by a count of 0. The
        # fill gives that value and stops the infinite gradient, without asking the device.
        is_empty = (target == ignore_index).all()
        if num_items_in_batch is None:
            return loss.float().masked_fill(is_empty, math.nan)
        count = num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        return loss.float().masked_fill(is_empty, 0) / count


def _loss_of_logits(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return llm.cross_entropy(logits.flatten(0, -2), target, **options)


def _can_compute_later(head: nn.Linear) -> bool:
    """Whether the logits will still be there for whoever reads them after the call."""
    if torch.compiler.is_compiling() or hasattr(head, "_is_fsdp_managed_module"):
        return False
    return not registry.is_capturing(head.weight.device)


def _is_capped(stock: Any) -> bool:
    return "final_logit_softcapping" in inspect.unwrap(stock.forward).__code__.co_names


def stands_for(stock: Any) -> list[Name]:
    source = importlib.import_module(_SOURCE)
    return [attribute(nn.Linear, "forward"), attribute(source, "ForCausalLMLoss"), attribute(torch, "tanh")]


def why_class_unsupported(stock: Any) -> str:
    """What can be wrong with a class of models, besides the body of its forward."""
    source = importlib.import_module(_SOURCE)
    for name, names in _STOCK_LOSS.items():
        function: Any = getattr(source, name, None)
        if not patching.defined_in(function, _SOURCE) or not set(names.split()).issuperset(function.__code__.co_names):
            return f"transformers' {name} has been replaced, or differs in this release"
    return ""


def _why_unsupported(model: Any, stock_loss: Any, capped: bool) -> str:
    """Asked on each call, as all of this may change after the patch."""
    head = model.lm_head
    if type(head) is not nn.Linear:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain nn.Linear"
    if is_altered(head):
        return "its head has a hook or another forward"
    for parameter in (head.weight, head.bias):
        if parameter is not None and (reason := why_weight_unsupported(parameter)):
            return reason
    if model.loss_function is not stock_loss:
        return "it has its own loss_function"
    softcap = model.config.final_logit_softcapping if capped else None
    if softcap is not None and not (isinstance(softcap, (int, float)) and 0 < softcap < math.inf):
        return "its softcap is not a positive number"
    return ""


def why_module_unsupported(model: Any, stock: Any) -> str:
    """Why this model's calls would all keep their own loss as it stands now, or an empty string."""
    return _why_unsupported(model, importlib.import_module(_SOURCE).ForCausalLMLoss, _is_capped(stock))


def with_fused_loss(stock: Any) -> Callable[..., Any]:
    own, capped, stock_loss = stock.forward, _is_capped(stock), importlib.import_module(_SOURCE).ForCausalLMLoss
    position = list(inspect.signature(own).parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        setting = getattr(self, patching.SETTING, False)
        labels = args[position] if len(args) > position else kwargs.get("labels")
        # torch.jit.trace can return only tensors that it saw computed.
        needs_aten = torch.jit.is_tracing() or torch_private.transforms_active()  # type: ignore[attr-defined]
        if labels is None or not setting or needs_aten or _why_unsupported(self, stock_loss, capped):
            return own(self, *args, **kwargs)
        wanted = setting is True or (self.training and torch.is_grad_enabled()) or _can_compute_later(self.lm_head)
        return own(_FusingModel(self, capped) if wanted else self, *args, **kwargs)

    return forward
