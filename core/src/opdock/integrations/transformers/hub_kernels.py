"""The door to the `kernels` library, which sets a forward from the Hub on a module, and again at `train` and `eval`.

Such a layer promises to compute what the module's own code does, so an op may stand for it too.
"""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from opdock.integrations import patching


def _loaded_layers() -> dict[Any, Any]:
    """By repository. No public name tells a layer's forward from any other function."""
    decorator = getattr(sys.modules.get("kernels"), "use_kernel_forward_from_hub", None)
    return getattr(sys.modules[decorator.__module__], "_CACHED_LAYER", {}) if decorator else {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_layer(function: Any) -> bool:
    return any(function is layer.forward for layer in _loaded_layers().values())


def class_members(stock: Any) -> dict[str, Callable[..., Any]]:
    """What a patched class needs to keep its place, and to give it back."""

    def __setattr__(self: Any, name: str, value: Any) -> None:
        is_from_hub = name == "forward" and isinstance(value, MethodType) and is_layer(value.__func__)
        if not (is_from_hub and getattr(self, patching.SETTING)):
            stock.__setattr__(self, name, value)

    def opdock_own_forward(self: Any) -> Any:
        """`kernels` notes its latest choice on the module."""
        return _loaded_layers().get(vars(self).get("_kernel_repo"), stock).forward

    members = {"__setattr__": __setattr__, "opdock_own_forward": opdock_own_forward}
    return members if hasattr(stock, "kernel_layer_name") else {}  # type: ignore[return-value]
