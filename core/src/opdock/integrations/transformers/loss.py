"""A model whose forward takes labels, calls a linear head, and hands the logits to transformers' causal loss."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from opdock.integrations import patching
from opdock.integrations.transformers import bytecode, numerics
from opdock.integrations.transformers.fused_call import FusedCall
from opdock.integrations.transformers.guards import (
    getter,
    hooks_of,
    is_altered,
    is_gathered_for_calls,
    why_weight_unsupported,
)
from opdock.integrations.transformers.replacement import FallBack, Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute
from opdock.ops import llm
from opdock.runtime.base import torch_private
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import find_spec

_OP = "llm.fused_linear_cross_entropy"
_SOURCE = "transformers.loss.loss_utils"
# The functions that make up the stock loss, and all that they may name.
_STOCK_LOSS = {
    "ForCausalLMLoss": "float nn functional pad contiguous view to device fixed_cross_entropy",
    "fixed_cross_entropy": "nn functional cross_entropy torch is_tensor to device",
}


def _head_path(model: Any) -> str:
    if hasattr(type(model), "get_output_embeddings"):
        with suppress(NotImplementedError, AttributeError):
            head = model.get_output_embeddings()
            children = *model.named_children(), *(model.named_modules() if head is not None else ())
            return next((path for path, module in children if module is head), "")
    return ""


def _stock_loss(assumptions: Assumptions) -> Any:
    source = importlib.import_module(_SOURCE)
    assumptions.trust(attribute(nn.Linear, "forward"), attribute(source, "ForCausalLMLoss"), attribute(torch, "tanh"))
    for name, names in _STOCK_LOSS.items():
        if not set(names.split()).issuperset(getattr(source, name).__code__.co_names):
            raise NoMatch(f"transformers' {name} differs in this release")
    x, weight = numerics.numbers((2, 5, 8), (11, 8))
    labels = torch.tensor([[3, 1, -100, 10, 0], [4, 4, 7, -100, 2]], device="cpu")
    expected = find_spec(llm.fused_linear_cross_entropy).reference(
        x[:, :-1].flatten(0, 1), weight, labels[:, 1:].flatten()
    )
    if not numerics.agrees(numerics.result_of(source.ForCausalLMLoss, x @ weight.T, labels, 11), expected):
        raise NoMatch("transformers' ForCausalLMLoss gives other values in this release")
    return source.ForCausalLMLoss


def _is_only_placed(head: Any) -> bool:
    """Whether all that alters its call is there to bring its weight: accelerate's hook for a device map, or FSDP2's."""
    if torch.compiler.is_compiling() or torch_private.has_global_module_hooks():
        return False
    if "forward" in vars(head):
        wrapper, inner = getattr(head.forward, "func", None), getattr(head, "_old_forward", None)
        is_accelerates = patching.defined_in(wrapper, "accelerate.hooks") and inner == nn.Linear.forward.__get__(head)
        return is_accelerates and type(head._hf_hook).__name__ == "AlignDevicesHook" and not hooks_of(head)
    are_fsdps = all(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.") for hook in hooks_of(head))
    return are_fsdps and hasattr(head, "_get_fsdp_state") and torch_private.stays_gathered(head)


def _why_unsupported(model: Any, head: Any, stock_loss: Any, *, may_be_sharded: bool = False) -> str:
    """Asked on each call, as all of this may change after the patch."""
    kind = type(head)
    is_wrapped = kind is not nn.Linear and hasattr(head, "_get_fsdp_state") and not hasattr(head, "parametrizations")
    if (kind.__bases__[-1] if is_wrapped else kind) is not nn.Linear:
        return f"its head is a {patching.stock_class(head).__module__}.{kind.__name__}, not a plain nn.Linear"
    if nn.Linear.__call__ is not nn.Module.__call__:
        return "another library has replaced Linear.__call__"
    is_placed = is_altered(head)
    if is_placed and not _is_only_placed(head):
        return "its head has a hook or another forward, or stays sharded"
    for parameter in (head.weight, head.bias):
        if parameter is not None and (
            reason := why_weight_unsupported(parameter, may_be_sharded=may_be_sharded or is_placed)
        ):
            return reason
    return "" if model.loss_function is stock_loss else "it has its own loss_function"


def _can_compute_later(head: Any) -> bool:
    """Whether the logits will still be there for whoever reads them after the call."""
    if torch.compiler.is_compiling() or hasattr(head, "_is_fsdp_managed_module"):
        return False
    weight = getattr(head, "weight", None)
    return not (isinstance(weight, Tensor) and registry.is_capturing(weight.device))


def _class_at(path: list[str], model: Any) -> Any:
    return patching.own_class(reduce(getattr, path, model))


def _require_viewable(model: Any, path: list[str], assumptions: Assumptions) -> None:
    """Each forward on the way to the head will get a view in place of its module."""
    for depth, name in enumerate(path):
        stock = _class_at(path[:depth], model)
        assumptions.distinguish(model, partial(_class_at, path[:depth]))
        assumptions.watch(attribute(stock, "forward"))
        code = getattr(inspect.unwrap(stock.forward), "__code__", None)
        if code is None or not (bytecode.only_uses_attributes_of_self(code) and bytecode.only_calls(code, name)):
            raise NoMatch(f"the forward of {stock.__name__} does not simply call its {name}")


def _match(model: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    own, path = stock.forward, _head_path(model)
    assumptions.distinguish(model, _head_path)
    if not path:
        raise NoMatch("it has no head")
    parameters, code = list(inspect.signature(own).parameters), getattr(inspect.unwrap(own), "__code__", None)
    if "labels" not in parameters or code is None or "loss_function" not in code.co_names:
        raise NoMatch("its forward does not pass labels to transformers' loss_function")
    _require_viewable(model, names := path.split("."), assumptions)
    stock_loss, head_of, position = _stock_loss(assumptions), getter(path), parameters.index("labels") - 1
    is_eager_only = bytecode.needs_real_tensors(code)

    def applies(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if (args[position] if len(args) > position else kwargs.get("labels")) is None:
            return False
        is_training = self.training and torch.is_grad_enabled()
        return getattr(self, patching.SETTING) is True or is_training or _can_compute_later(head_of(self))

    def build(fall_back: FallBack) -> Callable[..., Any]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            # torch.jit.trace can return only tensors that it saw computed.
            if torch.jit.is_tracing() or torch_private.transforms_active():  # type: ignore[attr-defined]
                return "it is called under torch.jit.trace or torch.func"
            if is_eager_only and torch.compiler.is_compiling():
                return "it is compiled, and its forward needs the logits as a real tensor"
            reason = _why_unsupported(self, head_of(self), stock_loss)
            return reason or FusedCall(self, fall_back).run(own, names, args, kwargs)

        return forward

    def inspect_model(model: Any) -> tuple[str, str]:
        head = head_of(model)
        return _OP, _why_unsupported(model, head, stock_loss, may_be_sharded=is_gathered_for_calls(head))

    return Replacement(build, inspect_model, path, applies)


KIND = Kind("loss", (_OP,), _match, lambda model: bool(_head_path(model)), is_optional=True)
