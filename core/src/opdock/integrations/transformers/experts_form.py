"""Tells which layout and which of `moe.experts`' gates a labelled layer of experts has."""

import itertools
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from opdock.integrations.transformers import activations, numerics, tracing
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute
from opdock.ops import moe
from opdock.runtime.schema.spec import find_spec

_FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")
_GATE_OPS = frozenset({"chunk", "getitem", "clamp", "sigmoid", "silu", "mul", "add", "neg"})


class Form(NamedTuple):
    is_transposed: bool
    has_bias: bool
    interleaved: bool
    # "child" for the module's `act_fn`, or one of the op's. The clamped one reads two attributes.
    activation: str
    alpha: str = ""
    limit: str = ""


def options_of(module: Any, form: Form, activation: str) -> dict[str, Any]:
    options: dict[str, Any] = {"activation": activation, "interleaved": form.interleaved}
    if form.has_bias:
        options.update({"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias})
    if form.alpha:
        options.update({"alpha": getattr(module, form.alpha), "limit": getattr(module, form.limit)})
    return options


def _sample(module: Any, form: Form, floats: list[str]) -> tuple[Any, tuple[Tensor, ...], Tensor]:
    """A small layer in the module's place, inputs, and what the op gives for them."""
    experts, hidden, inner = 5, 12, 7
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner), (experts, 2 * inner), (experts, hidden)
    gate_up, down, *biases, x, scores = numerics.numbers(*shapes, (19, hidden), (19, experts))
    values: dict[str, Any] = {"num_experts": experts, "act_fn": F.silu, **dict(zip(floats, (1.3, 2.9), strict=False))}
    matrices = (gate_up.mT, down.mT) if form.is_transposed else (gate_up, down)
    names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
    layer = numerics.StandIn(module, values | dict(zip(names, (*matrices, *biases), strict=True)))
    weights, ids = scores.topk(3)
    options = options_of(layer, form, "silu" if form.activation == "child" else form.activation)
    return layer, (x, ids, weights), find_spec(moe.experts).reference(x, gate_up, down, ids, weights, **options)


def _as_labelled(layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """What the label promises."""

    def project(rows: Tensor, name: str) -> Any:
        matrices = getattr(layer, name)[ids]
        product = (rows.unsqueeze(-2) @ (matrices if layer.is_transposed else matrices.mT)).squeeze(-2)
        return product + getattr(layer, f"{name}_bias")[ids] if layer.has_bias else product

    gated = layer._apply_gate(project(x.unsqueeze(1), "gate_up_proj").flatten(0, 1)).unflatten(0, ids.shape)
    return (project(gated, "down_proj") * weights.unsqueeze(-1)).sum(1)


def identify(module: Any, stock: Any, assumptions: Assumptions, *implementations: Any) -> Form:
    for flag in filter(lambda flag: hasattr(module, flag), _FLAGS):
        assumptions.require("its layout", f"self.{flag} is {{}}", getattr(module, flag))
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise NoMatch("it has no gate, or a norm after each expert")
    if assumptions.is_overridden(module, attribute(stock, "_apply_gate")):
        raise NoMatch("its gate has been overridden")
    gate = tracing.trace(attribute(stock, "_apply_gate"), module, assumptions)
    gate.require_ops(_GATE_OPS)
    floats, children = gate.attributes(float), gate.children()
    has_others = gate.attributes(Tensor) or gate.attributes(bool) or any("." in path for path in floats)
    if has_others or children not in ([], ["act_fn"]) or gate.odd_constants(frozenset({-1, 0, 1, 2})):
        raise NoMatch("its gate has other constants, weights or layers than the op's")
    gates: list[tuple[str, ...]] = [] if floats else [("child" if children else "silu",)]
    gates += [("gpt_oss", *names) for names in itertools.permutations(floats) if len(floats) == 2 and not children]
    for interleaved, fields in itertools.product((False, True), gates):
        form = Form(module.is_transposed, module.has_bias, interleaved, *fields)
        layer, inputs, expected = _sample(module, form, floats)
        if all(
            numerics.agrees(numerics.result_of(f, layer, *inputs), expected) for f in (_as_labelled, *implementations)
        ):
            activations.assume_unchanged(assumptions)
            return form
    raise NoMatch("its values differ from the op's for its layout, with each gate that opdock has")
