"""Puts the plugin's kernels together: a launcher for this Triton, `simt`, and Hopper's own matrix kernels."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

from opdock import simt
from opdock.plugin import Call, Chip, Kernel, Refusal
from opdock_cuda import checked_launcher, precompile, triton_compat
from opdock_cuda.head import cross_entropy, log_probs
from opdock_cuda.launcher import CachedLaunch

_GROUPED_PRODUCTS = "moe.grouped_mm", "moe.experts"
_LOSS, _LOG_PROBS = "llm.fused_linear_cross_entropy", "llm.fused_linear_log_probs"
_MLP = "llm.gated_mlp"
_OLDEST_FOR_PRODUCTS = 80


class _SplitProducts(simt.Products):
    # Each fp32 factor is split into three of bf16 for the matrix unit. That is both faster and closer to fp64.
    _precision = "bf16x6"


def launch_type() -> type[simt.Launch]:
    if triton_compat.is_interpreting():
        return simt.Launch
    is_tried = triton_compat.VERSION in triton_compat.C_LAUNCHER_RELEASES
    return CachedLaunch if is_tried else checked_launcher.CheckedLaunch


def notes() -> list[str]:
    return [checked_launcher.note()] if launch_type() is checked_launcher.CheckedLaunch else []


def portable(launch: type[simt.Launch]) -> dict[str, Kernel]:
    def products(chip: Chip) -> type[simt.Products]:
        return _SplitProducts if chip.get("architecture") == "sm_90" and triton_compat.HAS_BF16X6 else simt.Products

    kernels = simt.kernels(launch, products, device_asserts=True)
    kernels |= {op: _unless(_too_old, kernels[op]) for op in _GROUPED_PRODUCTS}
    return _precompiled(kernels, launch, precompile.OPS)


def gluon(launch: type[simt.Launch]) -> dict[str, Kernel] | Refusal:
    if triton_compat.is_interpreting():
        return Refusal("Triton's interpreter does not run Gluon")
    if not triton_compat.HAS_GLUON:
        return Refusal(f"it needs Triton 3.6 or later, which comes with torch 2.10; this is {triton_compat.VERSION}")
    try:
        from opdock_cuda import hopper
    except Exception as error:
        return Refusal(f"Gluon has changed in Triton {triton_compat.VERSION}: {type(error).__name__}: {error}")
    kernels = simt.kernels(launch, lambda chip: hopper.HopperProducts, device_asserts=True)
    own = {op: _unless(lambda call, chip: hopper.refusal(call), kernels[op]) for op in _GROUPED_PRODUCTS}
    products = hopper.HeadProducts(launch)
    own[_LOSS], own[_LOG_PROBS] = (
        cross_entropy.kernel(launch, products, kernels[_LOSS]),
        log_probs.kernel(launch, products),
    )
    mlp = simt.kernels(launch, lambda chip: hopper.gated_mlp.MlpProducts)[_MLP]
    return _precompiled(own, launch, own) | {_MLP: _unless(lambda call, chip: hopper.gated_mlp.refusal(call), mlp)}


def _too_old(call: Call, chip: Chip) -> Refusal | None:
    """There Triton's products use no tensor cores, spill registers, and take half a minute each to compile."""
    if (capability := chip.get("capability", _OLDEST_FOR_PRODUCTS)) < _OLDEST_FOR_PRODUCTS:
        return Refusal(
            f"Triton uses tensor cores from capability {_OLDEST_FOR_PRODUCTS}, and this GPU has {capability}"
        )
    return None


def _unless(refusal: Callable[[Call, Chip], Refusal | None], kernel: Kernel) -> Kernel:
    def plan(call: Call, chip: Chip) -> Any:
        return refusal(call, chip) or kernel.plan(call, chip)

    return dataclasses.replace(kernel, plan=plan)


def _precompiled(kernels: dict[str, Kernel], launch: type[simt.Launch], ops: Container[str]) -> dict[str, Kernel]:
    if not issubclass(launch, CachedLaunch):
        return kernels
    return {op: precompile.precompiled(kernel) if op in ops else kernel for op, kernel in kernels.items()}
