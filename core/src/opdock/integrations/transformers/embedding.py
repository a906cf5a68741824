"""The forward of a plain nn.Embedding."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opdock.integrations import patching
from opdock.integrations.transformers.guards import is_ordinary, why_weight_unsupported
from opdock.ops import llm

OP = "llm.embedding"


def _has_options(module: Any) -> bool:
    return bool(module.max_norm is not None or module.sparse or module.scale_grad_by_freq)


def why_module_unsupported(module: Any, stock: Any) -> str:
    """Why this module's calls would all keep their own code as it stands now, or an empty string."""
    return (
        "it has max_norm, sparse or scale_grad_by_freq"
        if _has_options(module)
        else why_weight_unsupported(module.weight)
    )


def plain_embedding(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, input: Tensor) -> Any:
        if not getattr(self, patching.SETTING, False) or _has_options(self) or not is_ordinary(input):
            return stock(self, input)
        weight = self.weight
        if input.is_nested or why_weight_unsupported(weight):
            return stock(self, input)
        return llm.embedding(input, weight, self.padding_idx)

    return forward
