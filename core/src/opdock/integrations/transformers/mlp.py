"""Gated MLPs: any traceable forward that multiplies an activation's result with another tensor.

The new forward is the trace with a gated op for each such product, so whatever else the module does stays as it is.
The usual one, `down(activation(gate(x)) * up(x))`, is one op as a whole where its layers allow.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from opdock.integrations import patching
from opdock.integrations.transformers import activations, fusion, numerics, tracing
from opdock.integrations.transformers.guards import getter, is_altered, why_op_declines
from opdock.integrations.transformers.linears import Linears
from opdock.integrations.transformers.replacement import OTHER_ARGUMENTS, FallBack, Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute
from opdock.ops import llm
from opdock.runtime.schema.spec import find_spec

_SILU = nn.SiLU()  # for a forward that calls the function


def _is_activation(module: Any, node: Any) -> bool:
    """Whether only one op uses this node, and it is SiLU or the call of a layer that has nothing to learn."""
    if not isinstance(node, fx.Node) or len(node.users) != 1 or len(node.args) != 1 or any(node.kwargs.values()):
        return False
    if node.op != "call_module":
        return node.op == "call_function" and tracing.name_of(node) == "silu"
    return tracing.role(str(node.target), module) == "activation"


def _gates(module: Any, graph: fx.Graph) -> list[tuple[fx.Node, fx.Node, fx.Node]]:
    """Each product, with its activation and its other factor."""
    found = []
    for node in graph.nodes:
        factors: Any = (
            node.args if node.op != "call_module" and tracing.name_of(node) == "mul" and not node.kwargs else ()
        )
        if len(factors) == 2 and factors[0] is not factors[1] and all(map(_is_computed, factors)):
            found += [(node, a, b) for a, b in (factors, factors[::-1]) if _is_activation(module, a)][:1]
    return found


def _is_computed(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.op != "get_attr"


def _is_hooked(activation: Any) -> bool:
    if activation is _SILU:
        return False
    return patching.as_in_forward(activation, "hooked", found := is_altered(activation)) or found


def _gate(fall_back: FallBack, activation: Any, gate: Tensor, up: Any) -> Any:
    """Checked on each call, as the activation may be swapped or hooked after the patch."""
    op = activations.gated_op(activation)
    if op is None:
        reason = f"no op has its activation, {type(activation).__name__}"
    elif _is_hooked(activation):
        reason = "its activation has a hook or another forward"
    elif not isinstance(up, Tensor) or gate.dtype != up.dtype or gate.shape != up.shape:
        reason = "its gate and what that multiplies differ in shape or dtype"
    elif not (reason := why_op_declines(op, gate, up)):
        return op(gate, up)
    fall_back(reason)
    return (nn.functional.silu(gate) if activation is _SILU else activation(gate)) * up


def _silu_gate(fall_back: FallBack, gate: Tensor, up: Any) -> Any:
    return _gate(fall_back, _SILU, gate, up)


def _generate(graph: fx.Graph, gates: list[tuple[fx.Node, fx.Node, fx.Node]]) -> Callable[..., Any]:
    """`forward(self, fall_back, *inputs)`."""
    with graph.inserting_before(next(iter(graph.nodes))):
        fall_back = graph.placeholder("fall_back")
    for product, activation, _ in gates:
        (up,) = (factor for factor in product.args if factor is not activation)
        with graph.inserting_before(product):
            if activation.op == "call_module":
                layer = graph.create_node("get_attr", activation.target)
                gated = graph.call_function(_gate, (fall_back, layer, activation.args[0], up))
            else:
                gated = graph.call_function(_silu_gate, (fall_back, activation.args[0], up))
        product.replace_all_uses_with(gated)
        graph.erase_node(product)
        graph.erase_node(activation)
    code = graph.python_code("self")
    scope = copy.copy(code.globals)
    exec(compile(code.src, "<opdock gated MLP>", "exec"), scope)
    return scope["forward"]  # type: ignore[no-any-return]


def _usual_layers(graph: fx.Graph, product: fx.Node, activation: fx.Node, up: fx.Node) -> list[Any]:
    """Getters of the gate's, the up and the down projection, if the forward is nothing else."""
    nodes: list[Any] = [node for node in graph.nodes if node not in (product, activation)]
    if len(nodes) != 5 or nodes[0].op != "placeholder":
        return []
    x, gate, down, output = nodes[0], activation.args[0], nodes[3], nodes[4]
    calls: Any = (gate, x), (up, x), (down, product)
    are_calls = all(node.op == "call_module" and node.args == (given,) and not node.kwargs for node, given in calls)
    is_usual = are_calls and gate is not up and output.args[0] is down
    return [getter(node.target) for node, _ in calls] if is_usual else []


def _across_layers(linears: Linears, fall_back: FallBack, self: Any, x: Tensor, activation: Any, *layers: Any) -> Any:
    """None if each layer must be called."""
    op = activations.gated_op(activation) if not _is_hooked(activation) else None
    if (whole := linears.mlp(self, x, op, *layers)) is not None:
        return whole
    inner = linears.project(self, x, *layers[:2])
    return None if inner is None else layers[2](_gate(fall_back, activation, inner.pop(0), inner.pop(0)))


@functools.cache
def _is_confirmed(kind: Any, op: Any) -> bool:
    gate, up = (3 * tensor for tensor in numerics.numbers((9, 40), (9, 40)))
    with numerics.undisturbed():
        return numerics.agrees(kind().forward(gate) * up, find_spec(op).reference(gate, up))


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    trace = tracing.trace(attribute(stock, "forward"), module, assumptions)
    if not trace.children() or not (gates := _gates(module, trace.graph)):
        raise NoMatch("it does not multiply an activation's result with another tensor")
    if any(node.kwargs.get("inplace") or "out" in node.kwargs for node in trace.graph.nodes):
        raise NoMatch("it writes to a tensor in place")
    bases = [node.args[0] for node in trace.graph.nodes if node.target is operator.pow]
    if any(isinstance(base, int | float) and base < 0 for base in bases):  # fx writes it without parentheses
        raise NoMatch("it takes a power of a negative number")
    activations.assume_unchanged(assumptions)
    layers: list[Any] = [
        getter(str(node.target)) if node.op == "call_module" else lambda _: _SILU for _, node, _ in gates
    ]
    usual, linears = _usual_layers(trace.graph, *gates[0]), Linears()
    bind, rewritten = trace.binder(), _generate(trace.graph, gates)

    def build(fall_back: FallBack) -> Callable[..., Any]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (inputs := bind(args, kwargs)) is None:
                return OTHER_ARGUMENTS
            if usual:
                parts = layers[0](self), usual[0](self), usual[1](self), usual[2](self)
                if (result := _across_layers(linears, fall_back, self, inputs[0], *parts)) is not None:
                    return result
            return rewritten(self, fall_back, *inputs)

        return forward

    def inspect(module: Any) -> tuple[str, str]:
        op: Any = llm.swiglu
        for activation in (layer(module) for layer in layers):
            op = activations.gated_op(activation)
            if op is None or not _is_confirmed(activation.__class__, op):
                return "", f"no op has its activation, {type(activation).__name__}"
        return op.opdock_name, ""

    return Replacement(build, inspect, fusions=(fusion.MLP, fusion.PROJECTIONS) if usual else ())


def _looks_like(module: nn.Module) -> bool:
    return any(name in ("gate_proj", "gate_up_proj") for name, _ in module.named_children()) and not any(
        name.endswith(("k_proj", "qkv_proj")) for name, _ in module.named_children()
    )


KIND = Kind("gated MLP", ("llm.swiglu", "llm.geglu"), _match, _looks_like, is_inlined=True)
