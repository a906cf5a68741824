"""A layer's experts, in a class that transformers labels with `use_experts_implementation`.

The label promises that flags and `_apply_gate` describe the layer, for whichever implementation the config names.
The class's own loop is one of those, so it is held to the same result.
"""

import importlib
import inspect
import itertools
import math
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdock.integrations import patching
from opdock.integrations.report import fall_back
from opdock.integrations.transformers import activations, bytecode, tracing
from opdock.integrations.transformers.guards import is_altered, is_ordinary, why_weight_unsupported
from opdock.integrations.transformers.replacement import OTHER_ARGUMENTS, Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute, named_by
from opdock.integrations.transformers.verdicts import Verdict, Verdicts
from opdock.ops import llm, moe
from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.function import autocast_dtype
from opdock.runtime.schema.spec import find_spec

_OP = "moe.experts"
_SHARED = "transformers.integrations.moe"  # it wraps each family's forward, and holds the default gate
# These all compute the family's own formula. Any other was asked for by name, and may do more, such as communicate.
_REGISTERED = ("auto", "batched_mm", "grouped_mm")
_IMPLEMENTATIONS = (None, "eager", "opdock", *_REGISTERED)
_FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")
_GATE_OPS = frozenset({"chunk", "getitem", "clamp", "sigmoid", "silu", "mul", "add", "neg"})
_LOOP_NAMES = (
    "torch zeros_like no_grad nn F functional one_hot num_experts permute greater sum nonzero where index_add_ to "
    "dtype device float32 linear chunk act_fn _apply_gate gate_up_proj down_proj gate_up_proj_bias down_proj_bias"
)


class _Form(NamedTuple):
    is_transposed: bool
    has_bias: bool
    interleaved: bool
    # "child" for the module's `act_fn`, or one of the op's. The clamped one reads two attributes.
    activation: str
    alpha: str = ""
    limit: str = ""


def _options(module: Any, form: _Form, activation: str) -> dict[str, Any]:
    options: dict[str, Any] = {"activation": activation, "interleaved": form.interleaved}
    if form.has_bias:
        options.update({"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias})
    if form.alpha:
        options.update({"alpha": getattr(module, form.alpha), "limit": getattr(module, form.limit)})
    return options


def _sample(module: Any, form: _Form, floats: list[str]) -> tuple[Any, tuple[Tensor, ...], Tensor]:
    """A small layer in the module's place, inputs, and what the op gives for them."""
    experts, hidden, inner = 5, 12, 7
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner), (experts, 2 * inner), (experts, hidden)
    gate_up, down, *biases, x, scores = tracing.numbers(*shapes, (19, hidden), (19, experts))
    values: dict[str, Any] = {"num_experts": experts, "act_fn": F.silu, **dict(zip(floats, (1.3, 2.9), strict=False))}
    matrices = (gate_up.mT, down.mT) if form.is_transposed else (gate_up, down)
    names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
    layer = tracing.StandIn(module, values | dict(zip(names, (*matrices, *biases), strict=True)))
    weights, ids = scores.topk(3)
    options = _options(layer, form, "silu" if form.activation == "child" else form.activation)
    return layer, (x, ids, weights), find_spec(moe.experts).reference(x, gate_up, down, ids, weights, **options)


def _as_labelled(layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """What the label promises."""

    def project(rows: Tensor, name: str) -> Any:
        matrices = getattr(layer, name)[ids]
        product = (rows.unsqueeze(-2) @ (matrices if layer.is_transposed else matrices.mT)).squeeze(-2)
        return product + getattr(layer, f"{name}_bias")[ids] if layer.has_bias else product

    gated = layer._apply_gate(project(x.unsqueeze(1), "gate_up_proj").flatten(0, 1)).unflatten(0, ids.shape)
    return (project(gated, "down_proj") * weights.unsqueeze(-1)).sum(1)


def _identify(module: Any, stock: Any, assumptions: Assumptions, *implementations: Any) -> _Form:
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
        form = _Form(module.is_transposed, module.has_bias, interleaved, *fields)
        layer, inputs, expected = _sample(module, form, floats)
        if all(
            tracing.agrees(tracing.result_of(f, layer, *inputs), expected) for f in (_as_labelled, *implementations)
        ):
            activations.assume_unchanged(assumptions)
            return form
    raise NoMatch("its values differ from the op's for its layout, with each gate that opdock has")


def _read(module: Any, form: _Form, *, may_be_sharded: bool = False) -> Any:
    """The op's matrices and options, or why it cannot run. A parametrised weight is computed only once."""
    activation = form.activation
    if activation == "child":
        if (op := activations.gated_op(module.act_fn)) is None:
            return f"no op has its activation, {type(module.act_fn).__name__}"
        if is_altered(module.act_fn):
            return "its activation has a hook or another forward"
        activation = "silu" if op is llm.swiglu else "gelu_tanh"
    options, gate_up, down = _options(module, form, activation), module.gate_up_proj, module.down_proj
    if form.alpha and not (-math.inf < options["alpha"] < math.inf and options["limit"] > 0):
        return "its alpha is not a finite number, or its limit not a positive one"
    for weight in (gate_up, down, *([options["gate_up_bias"], options["down_bias"]] if form.has_bias else [])):
        if reason := why_weight_unsupported(weight, may_be_sharded=may_be_sharded):
            return reason
    if not may_be_sharded and (gate_up.ndim != 3 or down.ndim != 3 or gate_up.shape[0] != module.num_experts):
        return "its weights are not one matrix for each expert"
    return (gate_up.mT, down.mT) if form.is_transposed and not may_be_sharded else (gate_up, down), options


def _product_dtype(tensor: Tensor) -> torch.dtype:
    return autocast_dtype(tensor) or tensor.dtype


def _run(module: Any, form: _Form, x: Any, expert_ids: Any, weights: Any) -> Any:
    if not (is_ordinary(x) and is_ordinary(expert_ids) and is_ordinary(weights)):
        return "it is given something other than plain tensors"
    if torch_private.transforms_active():  # our reference reads the routing on the host, so vmap cannot batch it
        return "it is called under torch.func"
    if isinstance(layer := _read(module, form), str):
        return layer
    (gate_up, down), options = layer
    if not _product_dtype(x) == _product_dtype(gate_up) == _product_dtype(down):
        return "its input and its weights differ in dtype"
    # Under autocast the op returns the autocast dtype, and transformers that of its input.
    return moe.experts(x, gate_up, down, expert_ids, weights, **options).to(x.dtype)


def _own_loop(stock: Any, assumptions: Assumptions) -> Any:
    """It depends on the routing, so it has no trace. Its names and constants must be those of the usual loop."""
    shared, loop = importlib.import_module(_SHARED), getattr(stock.forward, "__wrapped__", None)
    if not (patching.defined_in(stock.forward, _SHARED) and inspect.isfunction(loop)):
        raise NoMatch("its forward is not that of transformers' use_experts_implementation")
    if inspect.getclosurevars(stock.forward).nonlocals.get("experts_interface") is not shared.ALL_EXPERTS_FUNCTIONS:
        raise NoMatch("it has its own table of implementations")
    code = loop.__code__
    numbers = {step.argval for step in bytecode.instructions(code) if step.opname.startswith(("LOAD_CO", "LOAD_SMALL"))}
    is_usual = {value for value in numbers if isinstance(value, int | float)} <= {-2, -1, 0, 1, 2}
    if code.co_freevars or code.co_argcount != 4 or not is_usual or not {*_LOOP_NAMES.split()} >= {*code.co_names}:
        raise NoMatch("its forward does more than the usual loop over the experts")
    assumptions.trust(*named_by(loop))
    return loop


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    if not hasattr(stock, "_apply_gate"):
        raise NoMatch("its class lacks transformers' use_experts_implementation")
    shared, loop = importlib.import_module(_SHARED), _own_loop(stock, assumptions)
    form, table, names = (
        _identify(module, stock, assumptions, loop),
        shared.ALL_EXPERTS_FUNCTIONS,
        loop.__code__.co_varnames,
    )
    sources = {name: f"{name}_experts_forward" for name in _REGISTERED if hasattr(shared, f"{name}_experts_forward")}
    assumptions.trust(*(attribute(shared, source) for source in sources.values()))
    originals = {name: getattr(shared, source) for name, source in sources.items()}

    def why_other_code(module: Any) -> str:
        name = module.config._experts_implementation
        if name not in _IMPLEMENTATIONS:
            return f"the model asks for the experts implementation {name!r}"
        is_replaced = name in originals and table[name] is not originals[name]
        return f"another library has registered its own {name!r}" if is_replaced else ""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *(kwargs[name] for name in names[1 + len(args) : 4] if name in kwargs)) if kwargs else args
        if not len(inputs) == len(args) + len(kwargs) == 3:
            return OTHER_ARGUMENTS
        return why_other_code(self) or _run(self, form, *inputs)

    def inspect_module(module: Any) -> tuple[str, str]:
        # FSDP gathers the weights for each call, and a parallel style's forward makes them local.
        layer = _read(
            module, form, may_be_sharded=hasattr(module, "_is_fsdp_managed_module") or "forward" in vars(module)
        )
        return _OP, why_other_code(module) or (layer if isinstance(layer, str) else "")

    return Replacement(lambda fall_back: forward, inspect_module)


def _looks_like(module: nn.Module) -> bool:
    holds_experts = hasattr(module, "num_experts") or any(p.ndim == 3 for p in module.parameters(recurse=False))
    return type(module).__name__.endswith("Experts") and holds_experts


KIND = Kind("experts", (_OP,), _match, _looks_like)

_labelled = Verdicts(_identify)
# Dynamo cannot trace a match. Before torch 2.13 it cannot run one on a module while it traces, and the graph breaks.
_BREAKS_GRAPH = bool(torch.__version__ < "2.13")
_outside_the_graph: Any = torch.compiler.disable if _BREAKS_GRAPH else torch.compiler.assume_constant_result
_position_of = _outside_the_graph(lambda module: _labelled.position_of(module))


def _verdict(module: Any) -> Verdict:
    if not torch.compiler.is_dynamo_compiling():
        return _labelled.all[_labelled.position_of(module)]
    for verdict in _labelled.all if _BREAKS_GRAPH else ():  # from an eager call, such as a prefill
        if isinstance(module, verdict.stock) and not verdict.reason and not verdict.why_not_now(module):
            return verdict
    return _labelled.all[_position_of(module)]  # type: ignore[no-any-return]


def registered_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """transformers' `experts_implementation="opdock"`. Where the op does not fit, its `grouped_mm` runs."""
    verdict = _verdict(module)
    result = verdict.reason or verdict.why_not_now(module)
    result = result or _run(module, verdict.result, hidden_states, top_k_index, top_k_weights)
    if not isinstance(result, str):
        return result
    fall_back(type(module).__name__, result, strict=False, is_optional=False)
    return sys.modules[_SHARED].grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
