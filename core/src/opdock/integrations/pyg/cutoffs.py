"""Where PyG's own code is faster than opdock's ops, and the log that says why it ran.

The choice rests on sizes, threads and the policy, never on what is cached, so that every step takes the same path.
"""

import logging
import math
from typing import Any, Literal

import torch
from torch import Tensor

from opdock.integrations import patching
from opdock.runtime.base import caches
from opdock.runtime.base.environment import log, warn_once
from opdock.runtime.base.torch_private import may_hook_saved_tensors
from opdock.runtime.kernel_lookup import has_kernel
from opdock.runtime.selection import policy

Work = Literal["messages", "normalised", "attention", "scatter", "softmax"]

# The least edges x features at which opdock's ops run, for a graph that is new on each step.
# On an H200 a new graph costs the host 1 to 3 ms. It pays once PyG's step would keep the device busy for that long.
# A scatter alone saves less.
_ACCELERATOR: dict[Work, float] = {
    "messages": 2**28,
    "normalised": 2**27,
    "attention": 2**26,
    "scatter": 2**28,
    "softmax": 2**26,
}
_EDGES_IN_A_NODE = 4  # on an accelerator: the layer's matmul for one node takes as long as PyG's ops for these
# Where two layers that share a graph broke even with PyG's, forward and backward, on one x86 core.
_CPU_KERNELS: dict[Work, float] = {
    "messages": 3 * 2**17,
    "normalised": 2**18,
    "attention": 2**19,
    "scatter": 2**21,
    "softmax": 2**21,
}
_CPU_REFERENCE: dict[Work, float] = {
    "messages": 2**20,
    "normalised": 2**19,
    "attention": 2**22,
    "scatter": math.inf,
    "softmax": math.inf,
}
# More threads shorten PyG's ops and not opdock's Python, so the kernels' sizes grow with them, until memory limits.
_MOST_THREADS = 8
_LEAST_WIDTH = 64  # on an accelerator, a narrower row costs PyG about as much
_NARROWEST_HEAD = 16  # the reference pays for each head, and loses on narrower ones at any size

_cutoffs = caches.new_cache()
_left_to_sizes = caches.new_cache()  # the work, kinds of device and policies for which a cutoff has been found
_said: set[tuple[str, str]] = set()


def policy_of(module: Any) -> str:
    """A checkpoint must take the same path when backward runs it again, where `use` may not reach."""
    if torch.compiler.is_compiling():
        return policy.ambient.policy
    return patching.as_in_forward(module, "policy", policy.current())


def is_small(module: Any, work: Work, like: Tensor, edges: int, width: int, nodes: int = 0) -> bool:
    """A shortcut to PyG's code, outside compiled code. If it is true, so is `is_slower`, with nothing to log.

    It holds for any dtype and plugin, and so reads little: between aten calls, each question to torch misses the cache.
    """
    text = policy_of(module) if may_hook_saved_tensors() else policy.current()
    is_cpu = like.is_cpu
    if (work, is_cpu, text) not in _left_to_sizes or log.isEnabledFor(logging.INFO):
        return False
    if not is_cpu:
        width = width if width > _LEAST_WIDTH else _LEAST_WIDTH
        return (edges + _EDGES_IN_A_NODE * nodes) * width < _ACCELERATOR[work]
    size, least = edges * width, _CPU_KERNELS[work]
    return size < _CPU_REFERENCE[work] and (size < least or size < least * min(torch.get_num_threads(), _MOST_THREADS))


def has_few_rows(module: Any, src: Any) -> bool:
    """`is_small` for a scatter of anything. Under a tracer a size is no int."""
    if type(src) is not Tensor or not (shape := src.shape) or type(rows := shape[0]) is not int or not rows:
        return False
    return is_small(module, "scatter", src, rows, shape.numel() // rows)


def is_slower(
    module: Any, work: Work, like: Tensor, edges: int, width: int, head_width: int = 0, nodes: int = 0
) -> bool:
    """Whether opdock's ops would be, for so many rows of that width, with the dtype and device of `like`."""
    if patching.is_exporting():  # the program may run on any graph and device
        return False
    device_type, text = "cpu" if like.is_cpu else like.device.type, policy_of(module)
    least, narrowest, reason = _cutoff(work, device_type, like.dtype, text)
    if least == 0:
        return False
    if not torch.compiler.is_compiling():
        _left_to_sizes[work, like.is_cpu, text] = True
    size = edges * width if like.is_cpu else (edges + _EDGES_IN_A_NODE * nodes) * max(width, _LEAST_WIDTH)
    if head_width < narrowest:
        reason = f"the reference is slower for heads of fewer than {narrowest} features"
    elif least != math.inf and not _is_below(size, int(least)):
        return False
    return bool(say_why(type(module).__name__, reason))


def _is_below(size: Any, least: int) -> bool:
    """A size that depends on the data counts as large."""
    if not torch.compiler.is_compiling():
        return bool(size < least)
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "guard_or_false"):
        return symbolic_shapes.guard_or_false(size < least)
    return size < least  # type: ignore[no-any-return]  # torch 2.7 traces no other form


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _cutoff(work: Work, device_type: str, dtype: torch.dtype, policy_text: str) -> tuple[float, int, str]:
    key = work, device_type, dtype, policy_text, min(torch.get_num_threads(), _MOST_THREADS)
    if (found := _cutoffs.get(key)) is None:
        found = _cutoffs[key] = _find_cutoff(*key)
    return found


def _find_cutoff(
    work: Work, device_type: str, dtype: torch.dtype, policy_text: str, threads: int
) -> tuple[float, int, str]:
    chosen, op = policy.Policy.decode(policy_text), "graph.edge_softmax" if work == "softmax" else "graph.spmm"
    ops = [op, *(f"graph.{kind}_attention" for kind in ("gat", "gatv2", "dot") if work == "attention")]
    if chosen.strict or any(chosen.backend_for(name) != policy.AUTO for name in ops):
        return 0, 0, ""
    no_kernel = f"no plugin has a {op} kernel for {dtype} on {device_type}, and the reference is slower"
    if has_kernel(op, device_type, dtype, policy_text):
        least, narrowest = _CPU_KERNELS[work] * threads if device_type == "cpu" else _ACCELERATOR[work], 0
    elif device_type == "cpu":
        least, narrowest = _CPU_REFERENCE[work], _NARROWEST_HEAD if work == "attention" else 0
    else:
        warn_once(no_kernel, f"patched PyG layers run PyG's code: {no_kernel}")
        least, narrowest = math.inf, 0
    too_small = f"it is faster on {device_type} below {least:,} edges x features"
    return least, narrowest, no_kernel if least == math.inf else too_small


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
