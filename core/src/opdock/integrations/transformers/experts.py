"""A layer's experts, in a class that transformers labels with `use_experts_implementation`.

The label promises that flags and `_apply_gate` describe the layer, for whichever implementation the config names.
The class's own loop is one of those, so it is held to the same result.
"""

import importlib
import inspect
import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from opdock.integrations import patching
from opdock.integrations.report import fall_back
from opdock.integrations.transformers import activations, bytecode
from opdock.integrations.transformers.experts_form import Form, identify, options_of
from opdock.integrations.transformers.guards import is_altered, is_ordinary, why_weight_unsupported
from opdock.integrations.transformers.replacement import OTHER_ARGUMENTS, Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute, named_by
from opdock.integrations.transformers.verdicts import Verdict, Verdicts
from opdock.ops import llm, moe
from opdock.runtime.base import torch_private
from opdock.runtime.dispatch.function import autocast_dtype

_OP = "moe.experts"
_SHARED = "transformers.integrations.moe"  # it wraps each family's forward, and holds the default gate
# These all compute the family's own formula. Any other was asked for by name, and may do more, such as communicate.
_REGISTERED = ("auto", "batched_mm", "grouped_mm")
_IMPLEMENTATIONS = (None, "eager", "opdock", *_REGISTERED)
_LOOP_NAMES = (
    "torch zeros_like no_grad nn F functional one_hot num_experts permute greater sum nonzero where index_add_ to "
    "dtype device float32 linear chunk act_fn _apply_gate gate_up_proj down_proj gate_up_proj_bias down_proj_bias"
)


def _read(module: Any, form: Form, *, may_be_sharded: bool = False) -> Any:
    """The op's matrices and options, or why it cannot run. A parametrised weight is computed only once."""
    activation = form.activation
    if activation == "child":
        if (op := activations.gated_op(module.act_fn)) is None:
            return f"no op has its activation, {type(module.act_fn).__name__}"
        if is_altered(module.act_fn):
            return "its activation has a hook or another forward"
        activation = "silu" if op is llm.swiglu else "gelu_tanh"
    options, gate_up, down = options_of(module, form, activation), module.gate_up_proj, module.down_proj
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


def _run(module: Any, form: Form, x: Any, expert_ids: Any, weights: Any) -> Any:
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
        identify(module, stock, assumptions, loop),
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

_labelled = Verdicts(identify)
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
