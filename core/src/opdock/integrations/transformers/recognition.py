"""Finds what each module of a model computes, and gives it the class that runs opdock's op for that."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from opdock.integrations import patching, report, wrappers
from opdock.integrations.transformers import (
    attention,
    embedding,
    experts,
    hub_kernels,
    lora,
    loss,
    mlp,
    norms,
    residual,
    router,
)
from opdock.integrations.transformers.guards import is_called_plainly
from opdock.integrations.transformers.replacement import Kind
from opdock.integrations.transformers.verdicts import Verdict

# The first to match a module has it.
_BY_CODE = (loss.KIND, experts.KIND, attention.KIND, norms.KIND, mlp.KIND, router.KIND, residual.KIND)
KINDS = (embedding.KIND, lora.KIND, *_BY_CODE)

# In compiled code on a GPU. With fewer, the launches of a layer of Qwen3-0.6B can take longer than an H200 does.
_FEWEST_TOKENS = 2**14

Restore = Callable[[Any], nn.Module]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    op: str
    reason: str  # why the module keeps its own code, or empty
    verdict: Verdict

    @property
    def part(self) -> str:
        return str(self.verdict.result.part if self.verdict.result else "lm_head" * (self.kind is loss.KIND))


def _kinds_for(module: nn.Module) -> Iterable[Kind]:
    for kind in (embedding.KIND, lora.KIND):  # these go by class
        if kind.looks_like(module):
            return (kind,)
    is_torchs = patching.own_class(module).__module__.startswith("torch.")  # containers, and layers that aten has fused
    return () if is_torchs else _BY_CODE


def _is_own_forward(module: nn.Module) -> Callable[[Any], bool]:
    own = patching.own_class(module).forward
    return lambda function: function is own or patching.is_ours(function) or hub_kernels.is_layer(function)


def examine(module: nn.Module) -> Finding | None:
    """None if it neither is nor looks like any kind of module that has an op."""
    failures = []
    for kind in _kinds_for(module):
        if (verdict := kind.verdict_on(module)).reason:
            failures.append(Finding(kind, kind.ops[0], verdict.reason, verdict))
            continue
        op, reason = verdict.result.inspect(module)
        if not wrappers.reaches_own_forward(module, _is_own_forward(module)):
            reason = "another library has set this module's forward to one that does not call its own"
        return Finding(kind, op, reason, verdict)
    return next((failure for failure in failures if failure.kind.looks_like(module)), None)


def replace(module: nn.Module, finding: Finding, restore: Restore) -> None:
    is_own, strict = _is_own_forward(module), bool(vars(module).get(patching.STRICT))
    patched = _patched_class(finding.kind, finding.verdict, strict, restore)
    wrappers.set_inner_class(module, patched)
    wrappers.replace_forward(module, is_own, patched.forward, unbound=True)


@functools.cache
def _patched_class(kind: Kind, verdict: Verdict, strict: bool, restore: Restore) -> type[nn.Module]:
    stock, name, is_optional = verdict.stock, verdict.stock.__name__, kind.is_optional

    def fall_back(reason: str) -> None:
        report.fall_back(name, reason, strict=strict, is_optional=is_optional)

    ours, applies = verdict.result.build(fall_back), verdict.result.applies
    is_inlined = kind.is_inlined

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and is_inlined and _is_launch_bound(args[0] if args else kwargs.get("hidden_states")):
            return stock.forward(self, *args, **kwargs)
        if getattr(self, patching.SETTING, False) and (applies is None or applies(self, args, kwargs)):
            result = verdict.why_not_now(self) or ours(self, *args, **kwargs)
            if type(result) is not str:
                return result
            fall_back(result)
        return stock.forward(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # Dynamo counts recompilations for each code object
    # Without `__wrapped__`: accelerate follows that to its end when it takes its own wrapper off.
    del patching.with_signature_of(stock.forward, forward).__wrapped__  # type: ignore[attr-defined]
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    forward.__annotations__ = stock.forward.__annotations__
    # transformers and peft find out what a model supports, and how to save it, from its module.
    source = {"__module__": stock.__module__} if kind in (loss.KIND, residual.KIND) else {}
    patched: Any = patching.subclass(stock, forward, restore, **source, **hub_kernels.class_members(stock))
    if is_called_plainly(stock):
        patched.opdock_replaced = patched.forward, stock.__call__, verdict
    return patched  # type: ignore[no-any-return]


def _is_launch_bound(x: Any) -> bool:
    """As in decoding, or on a GPU with few tokens. The compiler's own kernels then cost the host the least."""
    if not isinstance(x, Tensor) or patching.is_exporting():
        return False
    if x.is_cuda and x.is_floating_point() and x.ndim > 2:
        return _is_known(x.shape[0] * x.shape[1] < _FEWEST_TOKENS) or _is_known(x.shape[1] == 1)
    return any(_is_known(size == 1) for size in (x.shape[1:-1] if x.is_floating_point() else x.shape[1:]))


def _is_known(condition: bool) -> bool:
    """Without a guard, but on torch 2.7, which cannot trace that question."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.statically_known_true(condition) if hasattr(symbolic_shapes, "guard_or_false") else condition


@functools.cache
def awaiting_state(stock: Any, restore: Restore) -> Any:
    """The class of a patched module while it is unpickled or copied. What it computes depends on its attributes."""

    def __setstate__(self: nn.Module, state: Any) -> None:
        self.__class__ = stock
        stock.__setstate__(self, state)
        if (finding := examine(self)) and not finding.verdict.reason:
            replace(self, finding, restore)

    return type(stock.__name__, (stock,), {"__setstate__": __setstate__})
