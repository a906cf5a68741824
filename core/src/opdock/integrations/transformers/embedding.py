"""A model's token embedding, if it is a plain nn.Embedding."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from opdock.integrations.transformers.guards import is_gathered_for_calls, is_ordinary, why_weight_unsupported
from opdock.integrations.transformers.replacement import Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute
from opdock.ops import llm

_OP = "llm.embedding"
_OPTIONS = "it has max_norm, sparse or scale_grad_by_freq"


def token_embeddings(modules: Iterable[Any]) -> set[nn.Module]:
    """Tables of positions and the like are small, and aten reads them as fast."""
    found: set[nn.Module] = set()
    for module in modules:
        if hasattr(type(module), "get_input_embeddings"):
            with suppress(NotImplementedError, AttributeError):
                found.update(layer for layer in module.get_input_embeddings().modules() if _looks_like(layer))
    return found


def _has_options(module: Any) -> bool:
    return bool(module.max_norm is not None or module.sparse or module.scale_grad_by_freq)


def _inspect(module: Any) -> tuple[str, str]:
    reason = why_weight_unsupported(module.weight, may_be_sharded=is_gathered_for_calls(module))
    return _OP, _OPTIONS if _has_options(module) else reason


def _forward(self: Any, input: Tensor) -> Any:
    if _has_options(self):
        return _OPTIONS
    if not is_ordinary(input) or input.is_nested:
        return "its ids are not a plain tensor"
    weight = self.weight
    return why_weight_unsupported(weight) or llm.embedding(input, weight, self.padding_idx)


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    if not issubclass(stock, nn.Embedding) or stock.forward is not nn.Embedding.forward:
        raise NoMatch("not a plain nn.Embedding")
    assumptions.trust(attribute(stock, "forward"))
    return Replacement(lambda fall_back: _forward, _inspect)


def _looks_like(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


KIND = Kind("embedding", (_OP,), _match, _looks_like, is_optional=True, is_inlined=True)
