"""A causal language model's forward with its head and loss fused.

The stock forward still runs, on a view of the model in which the head only notes its input and the loss function is
ours. So its arguments, its auxiliary loss and its output are those of whichever transformers is installed.
"""

import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdock.integrations import patching
from opdock.integrations.transformers.dropped import dropped_logits
from opdock.integrations.transformers.plainness import defined_in, has_global_hooks, is_altered, weight_obstacle
from opdock.ops import llm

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

    def lm_head(self, hidden_states: Tensor) -> Any:
        self._hidden_states = hidden_states
        return dropped_logits(hidden_states, self._viewed.lm_head, self._softcap)

    def loss_function(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        head, x = self._viewed.lm_head, self._hidden_states
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        loss = llm.fused_linear_cross_entropy(
            x.flatten(0, -2),
            head.weight,
            target.flatten().to(x.device),
            head.bias,
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            softcap=self._softcap,
        ).float()
        if num_items_in_batch is None:
            return loss
        # The count is 0 if every label is ignored, and so is the sum.
        if isinstance(num_items_in_batch, Tensor):
            return loss / num_items_in_batch.masked_fill(num_items_in_batch == 0, 1).to(loss.device)
        return loss / (num_items_in_batch or 1)


class _Stock:
    """The code that the fused loss stands for, as it was when `class_obstacle` vouched for it."""

    def __init__(self) -> None:
        self.source = importlib.import_module(_SOURCE)
        self.loss, self.entropy = self.source.ForCausalLMLoss, self.source.fixed_cross_entropy
        self.linear = nn.Linear.forward

    def obstacle(self, model: Any, capped: bool) -> str:
        """Asked on each call, as all of this may change after the patch."""
        head = model.lm_head
        if type(head) is not nn.Linear:
            return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain nn.Linear"
        if is_altered(head) or has_global_hooks() or nn.Linear.forward is not self.linear:
            return "its head has a hook or another forward"
        for parameter in (head.weight, head.bias):
            if parameter is not None and (reason := weight_obstacle(parameter)):
                return reason
        if model.loss_function is not self.loss or self.source.fixed_cross_entropy is not self.entropy:
            return "it has its own loss_function"
        softcap = model.config.final_logit_softcapping if capped else None
        if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
            return "its softcap is not a positive number"
        return ""


def _is_capped(stock: Any) -> bool:
    return "final_logit_softcapping" in inspect.unwrap(stock.forward).__code__.co_names


def class_obstacle(stock: Any) -> str:
    """What can be wrong with a class of models, besides the body of its forward."""
    source = importlib.import_module(_SOURCE)
    for name, names in _STOCK_LOSS.items():
        function: Any = getattr(source, name, None)
        if not defined_in(function, _SOURCE) or not set(names.split()).issuperset(function.__code__.co_names):
            return f"transformers' {name} has been replaced, or differs in this release"
    if not defined_in(nn.Linear.forward, nn.Linear.__module__):
        return "another library has replaced nn.Linear's forward"
    return ""


def module_obstacle(model: Any, stock: Any) -> str:
    """Why this model's calls would all keep their own loss as it stands now, or an empty string."""
    return class_obstacle(stock) or _Stock().obstacle(model, _is_capped(stock))


def with_fused_loss(stock: Any) -> Callable[..., Any]:
    own, capped, code = stock.forward, _is_capped(stock), _Stock()
    signature = inspect.signature(own)
    position = list(signature.parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        setting = getattr(self, patching.SETTING, False)
        labels = args[position] if len(args) > position else kwargs.get("labels")
        wanted = setting is True or (setting == "auto" and self.training and torch.is_grad_enabled())
        traced = torch.jit.is_tracing()  # type: ignore[attr-defined]  # it can return only tensors
        if labels is None or not wanted or traced or code.obstacle(self, capped):
            return own(self, *args, **kwargs)
        return own(_FusingModel(self, capped), *args, **kwargs)

    # Without `__wrapped__`: accelerate follows that to its end when it takes its own wrapper off.
    del patching.with_signature_of(own, forward).__wrapped__  # type: ignore[attr-defined]
    forward.__signature__, forward.__annotations__ = signature, own.__annotations__  # type: ignore[attr-defined]
    return forward
