"""Other libraries' kernels. Each is a peer where it is installed, and is imported at its first call."""

import functools
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Any

Peers = dict[str, Callable[..., Any]]

LIGER_CUTE = "liger_kernel.ops.cutedsl.ops"
_NEEDS = {"liger cute": ("liger_kernel", "cutlass"), "sonicmoe": ("sonicmoe", "quack")}


@functools.cache
def load(name: str) -> Any:
    """What `module:attribute` names."""
    return pkgutil.resolve_name(name)


def optional(peer: str, name: str, call: Callable[..., Any] = lambda function, *inputs: function(*inputs)) -> Peers:
    """The peer that runs `call(load(name), *inputs)`, or none if its packages are missing."""
    if not all(map(importlib.util.find_spec, _NEEDS.get(peer, [name.partition(":")[0].partition(".")[0]]))):
        return {}
    return {peer: lambda *inputs: call(load(name), *inputs)}
