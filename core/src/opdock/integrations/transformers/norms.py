"""RMS norms, plain and gated.

A trace shows that the forward has only a norm's ops and constants. Runs on numbers then tell which norm it is, down to
where it rounds in half precision.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdock.integrations.transformers import numerics, tracing
from opdock.integrations.transformers.guards import are_plain, getter, keeps_dtype, why_op_declines
from opdock.integrations.transformers.replacement import OTHER_ARGUMENTS, Kind, Replacement
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, attribute
from opdock.ops import llm
from opdock.runtime.schema.spec import find_spec

_ARITHMETIC = "add mul truediv div pow square mean sqrt rsqrt shape rms_norm silu sigmoid"
_OPS = tracing.CASTS | set(_ARITHMETIC.split())
_CONSTANTS = frozenset({-1, -0.5, 0, 0.5, 1, 2, torch.float32})
_WIDTH, _EPS = 40, 0.37  # large enough to show any misuse of it
_DTYPES = list(itertools.product((torch.float32, torch.bfloat16), repeat=2))  # of the input and the weight


class _Form(NamedTuple):
    casting: Any
    offset: float = 0.0
    promotes: bool = False  # a wider weight widens the result
    activation: Any = None

    @property
    def op(self) -> Any:
        return llm.gated_rms_norm if self.activation else llm.rms_norm

    def exact(self, inputs: list[Tensor], weight: Any, eps: float) -> Any:
        reference = find_spec(self.op).reference
        if self.activation:
            return reference(*inputs, weight, eps, activation=self.activation, casting=self.casting)
        if self.promotes:
            return weight * reference(*inputs, None, eps)
        return reference(*inputs, weight, eps, offset=self.offset, casting=self.casting)


class PlainNorm(NamedTuple):
    """One that has a weight and no gate."""

    offset: float
    casting: Any
    # From the module and an input: its weight and epsilon, or None unless one call of `rms_norm` would serve.
    arguments: Callable[[Any, Tensor], tuple[Tensor, float] | None]


_WEIGHTLESS = [_Form("llama")]
_WEIGHTED = [_Form("llama", promotes=True), _Form("llama"), _Form("gemma"), _Form("gemma", offset=1.0)]
_GATED = [_Form(casting, activation=name) for name in ("silu", "sigmoid") for casting in ("llama", "gemma")]


def _samples(count: int, eps: float) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Rows of every rank that models use, both far from epsilon and near it."""
    shapes = (24, _WIDTH), (5, 6, _WIDTH), (3, 4, 5, _WIDTH), (3, 8, _WIDTH)
    for shape, scale, (dtype, weight_dtype) in zip(shapes, itertools.cycle((eps**0.5, 3)), _DTYPES, strict=False):
        x, gate, weight = numerics.numbers(shape, shape, shape[-1:])
        yield [(scale * x).to(dtype), (2 * gate).to(dtype)][:count], weight.to(weight_dtype)


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    trace = tracing.trace(attribute(stock, "forward"), module, assumptions)
    trace.require_ops(_OPS)
    weights, floats, literals = trace.attributes(Tensor), trace.attributes(float), trace.odd_constants(_CONSTANTS)
    if trace.children() or trace.attributes(bool) or len(weights) > 1 or len(trace.inputs) not in (1, 1 + len(weights)):
        raise NoMatch("it has more inputs, weights or layers than an RMS norm")
    if len(floats) + len(literals) != 1 or not all(type(eps) is float and 0 < eps < 1 for eps in literals):
        raise NoMatch("its constants are not one epsilon")
    eps = _EPS if floats else literals[0]
    forms = _GATED if len(trace.inputs) == 2 else _WEIGHTED if weights else _WEIGHTLESS
    for inputs, weight in _samples(len(trace.inputs), eps):
        stand_in = numerics.StandIn(module, dict.fromkeys(weights, weight) | dict.fromkeys(floats, eps))
        found = trace.run(inputs, stand_in)
        forms = [form for form in forms if numerics.agrees(found, form.exact(inputs, weight if weights else None, eps))]
    if not forms:
        raise NoMatch("its values or its roundings differ from each RMS norm that opdock has")
    weight_of = getter(weights[0]) if weights else lambda module: None
    eps_of = getter(floats[0]) if floats else lambda module: eps
    return _replacement(forms[0], trace.binder(), weight_of, eps_of, bool(weights))


def _is_row_major(x: Tensor) -> bool:
    strides = x.stride()
    return all(strides[i] >= strides[i + 1] for i in range(len(strides) - 1))


def _widens(x: Tensor, weight: Tensor) -> bool:
    """Under autocast a per-head norm may stay narrow, as attention follows. Another's dtype may reach the output."""
    return not keeps_dtype(x, weight, autocast_follows=x.ndim == 4)


def _replacement(form: _Form, bind: Any, weight_of: Any, eps_of: Any, is_weighted: bool) -> Replacement:
    op, (casting, offset, promotes, activation) = form.op, form

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (inputs := bind(args, kwargs)) is None:
            return OTHER_ARGUMENTS
        x, weight = inputs[0], weight_of(self)
        if is_weighted and (weight is None or weight.shape != x.shape[-1:]):
            return "its weight is not one value for each feature"
        if reason := why_op_declines(op, *inputs, weight):
            return reason
        if activation and (inputs[1].shape != x.shape or inputs[1].dtype != x.dtype):
            return "its gate differs from its input in shape or dtype"
        # Stock's result lies in memory as its input does, and a later `view` may count on that.
        if x.is_contiguous() or _is_row_major(x):
            return normalised(self, inputs, weight)
        if x.ndim > 2 and _is_row_major(x.transpose(-3, -2)):  # heads that were moved before the tokens
            return normalised(self, [tensor.transpose(-3, -2) for tensor in inputs], weight).transpose(-3, -2)
        result = normalised(self, inputs, weight)
        return torch.empty_like(x, dtype=result.dtype).copy_(result)

    def normalised(self: Any, inputs: Any, weight: Any) -> Any:
        x = inputs[0]
        if activation:
            return op(x, inputs[1], weight, eps_of(self), activation=activation, casting=casting)
        if promotes and weight.dtype != x.dtype and _widens(x, weight):
            return weight * op(x, None, eps_of(self))
        return op(x, weight, eps_of(self), offset=offset, casting=casting)

    def arguments(self: Any, x: Tensor) -> tuple[Tensor, float] | None:
        weight = weight_of(self)
        if not are_plain(weight) or weight.shape != x.shape[-1:] or bind((x,), {}) is None:
            return None
        return None if promotes and weight.dtype != x.dtype and _widens(x, weight) else (weight, eps_of(self))

    plain = PlainNorm(offset, casting, arguments) if is_weighted and not activation else None
    return Replacement(lambda fall_back: forward, lambda module: (op.opdock_name, ""), form=plain)


def _looks_like(module: nn.Module) -> bool:
    is_named = any(re.search("(?i)rms_?norm|l2norm", cls.__name__) for cls in type(module).__mro__)
    return is_named and not any(_looks_like(child) for child in module.children())


KIND = Kind("norm", ("llm.rms_norm", "llm.gated_rms_norm"), _match, _looks_like, is_inlined=True)
