"""Triton kernels for any warp-based GPU. Plugins register them; core never imports this package.

The kernels keep to the language of Triton 3.2. Their plans read `warp_size`, `cores` and `shared_memory` from the chip,
and `mixed_products` and `max_threads` if it has those.
"""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from opdock.plugin import Call, Chip, Kernel
from opdock.runtime.plugins.simt_ops import simt_ops
from opdock.simt.common.driver import why_unavailable
from opdock.simt.common.launch import MAX_THREADS, Launch, Profile
from opdock.simt.llm.cross_entropy_kernels import capped as softcapped
from opdock.simt.moe.products import OuterProduct, Products, RowProduct

__all__ = ["Launch", "OuterProduct", "Products", "RowProduct", "kernels", "softcapped", "why_unavailable"]


def _functions(op: str, module: str, *names: str) -> list[Any]:
    home = importlib.import_module(f"{__name__}.{op.partition('.')[0]}.{module}")
    return [getattr(home, name) for name in names]


_FUNCTIONS = {op: _functions(op, *row) for op, row in simt_ops().items()}


def kernels(
    launch: type[Launch] = Launch,
    products: Callable[[Chip], type[Products]] = lambda chip: Products,
    *,
    device_asserts: bool = False,
) -> dict[str, Kernel]:
    """Every kernel, by op name: all that `op = "simt"` claims in a manifest.

    `launch` is a subclass of Launch with a faster way to start kernels, and `products` gives for a chip a subclass of
    Products with faster matrix kernels. `device_asserts` says that a failed `tl.device_assert` stops the program. The
    kernels then check indices as they read them, which spares core's own launches for that.
    """

    def profile_of(chip: Chip) -> Profile:
        sizes = chip["warp_size"], chip["cores"], chip["shared_memory"]
        threads = 1 << min(chip.get("max_threads", MAX_THREADS), MAX_THREADS).bit_length() - 1
        return Profile(*sizes, launch, bool(chip.get("mixed_products")), device_asserts, threads)

    def on_chip(plan: Callable[..., Any]) -> Callable[[Call, Chip], Any]:
        if "engine" in inspect.signature(plan).parameters:
            return lambda call, chip: plan(call, profile_of(chip), products(chip))
        return lambda call, chip: plan(call, profile_of(chip))

    def kernel(plan: Callable[..., Any], forward: Callable[..., Any], backward: Any = None) -> Kernel:
        return Kernel(on_chip(plan), forward, backward, checks_indices=device_asserts)

    return {op: kernel(*functions) for op, functions in _FUNCTIONS.items()}
