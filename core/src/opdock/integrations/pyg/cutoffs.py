"""Where PyG's own code is faster than opdock's ops, and the log that says why it ran.

The choice rests on sizes and on the policy alone, never on what is cached, so that every step takes the same path.
"""

import logging
import math
import weakref
from typing import Any, Literal

import torch
from torch import Tensor

from opdock.ops.graph.served import has_kernel
from opdock.runtime.base import caches, torch_private
from opdock.runtime.base.environment import log, warn_once
from opdock.runtime.selection import policy

Work = Literal["messages", "normalised", "attention", "scatter", "softmax"]

# The least edges x features at which opdock's ops run.
# On an H200 an spmm on a new graph cost the host about 1 ms more than PyG's ops, which take that long over 2**26
# elements. A scatter alone saves a fraction of that. PyG's norm and attention take some 25 launches and a wait.
_ACCELERATOR: dict[Work, float] = {
    "messages": 2**26,
    "normalised": 0,
    "attention": 0,
    "scatter": 2**28,
    "softmax": 2**26,
}
_CPU_KERNELS: dict[Work, float] = {
    "messages": 2**18,
    "normalised": 0,
    "attention": 0,
    "scatter": 2**20,
    "softmax": 2**20,
}
_CPU_REFERENCE: dict[Work, float] = {
    "messages": 2**22,
    "normalised": 2**20,
    "attention": 2**22,
    "scatter": math.inf,
    "softmax": math.inf,
}
_LEAST_WIDTH = 64  # a narrower row costs about as much, for its ids

_cutoffs = caches.new_cache()
_said: set[tuple[str, str]] = set()
_checkpointed: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def policy_of(module: Any) -> str:
    """A checkpoint must take the same path when backward runs it again, where `use` may not reach."""
    if torch.compiler.is_compiling():
        return policy.ambient.policy
    text = policy.current()
    if torch_private.may_hook_saved_tensors():
        if torch_private.in_backward():
            return _checkpointed.get(module, text)
        _checkpointed[module] = text
    return text


def is_slower(module: Any, work: Work, like: Tensor, edges: int, width: int) -> bool:
    """Whether opdock's ops would be, for so many rows of that width, with the dtype and device of `like`."""
    if torch.compiler.is_exporting():  # the program may run on any graph and device
        return False
    least, reason = _cutoff(work, like.device.type, like.dtype, policy_of(module))
    if least == 0:
        return False
    if least == math.inf or _is_below(edges * max(width, _LEAST_WIDTH), int(least)):
        say_why(type(module).__name__, reason)
        return True
    return False


def _is_below(size: Any, least: int) -> bool:
    """A size that depends on the data counts as large."""
    if not torch.compiler.is_compiling():
        return bool(size < least)
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "guard_or_false"):
        return symbolic_shapes.guard_or_false(size < least)
    return symbolic_shapes.statically_known_true(size < least)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _cutoff(work: Work, device_type: str, dtype: torch.dtype, policy_text: str) -> tuple[float, str]:
    key = work, device_type, dtype, policy_text
    if (found := _cutoffs.get(key)) is None:
        found = _cutoffs[key] = _find_cutoff(*key)
    return found  # type: ignore[no-any-return]


def _find_cutoff(work: Work, device_type: str, dtype: torch.dtype, policy_text: str) -> tuple[float, str]:
    chosen, op = policy.Policy.decode(policy_text), "graph.edge_softmax" if work == "softmax" else "graph.spmm"
    ops = [op, *(f"graph.{kind}_attention" for kind in ("gat", "gatv2", "dot") if work == "attention")]
    if chosen.strict or any(chosen.backend_for(name) != policy.AUTO for name in ops):
        return 0, ""
    no_kernel = f"no plugin has a {op} kernel for {dtype} on {device_type}, and the reference is slower"
    if has_kernel(op, device_type, dtype, policy_text):
        least = (_CPU_KERNELS if device_type == "cpu" else _ACCELERATOR)[work]
    elif device_type == "cpu":
        least = _CPU_REFERENCE[work]
    else:
        warn_once(no_kernel, f"patched PyG layers run PyG's code: {no_kernel}")
        least = math.inf
    return least, no_kernel if least == math.inf else f"it is faster on {device_type} below {least:,} edges x features"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def fuses(op: str, device_type: str, dtype: torch.dtype, policy_text: str) -> bool:
    """False where the fused op would run its reference, and the separate ops have kernels."""
    return has_kernel(op, device_type, dtype, policy_text) or not has_kernel(
        "graph.spmm", device_type, dtype, policy_text
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def say_why(class_name: str, reason: str) -> bool:
    if log.isEnabledFor(logging.INFO) and (class_name, reason) not in _said:
        _said.add((class_name, reason))
        log.info("%s runs PyG's code: %s", class_name, reason)
    return True
