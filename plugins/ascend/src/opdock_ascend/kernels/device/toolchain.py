"""Builds all that a launch needs, without a launch. It imports no torch, so the compiler's own environment runs it."""

from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource


@triton.jit
def store_ones(OUT: tl.tensor) -> None:
    tl.store(OUT + tl.arange(0, 8), tl.full([8], 1.0, tl.float32))


def build_launcher(compiled: Any) -> None:
    """Each signature has a C++ launcher, which Triton-Ascend builds at its first launch against torch's headers."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def why_it_cannot_build() -> str | None:
    """Takes a small kernel through every stage, each of which Triton caches."""
    stage = "its driver"
    try:
        target = triton.runtime.driver.active.get_current_target()
        if target.backend != "npu":
            return f"Triton compiles for {target.backend}; uninstall triton, then reinstall triton-ascend"
        stage = "a kernel"
        compiled = triton.compile(ASTSource(store_ones, {"OUT": "*fp32"}), target=target)
        stage = "a launcher"
        build_launcher(compiled)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        cause = next((line for line in lines if "error:" in line.lower()), lines[-1])[-300:]
        advice = "install the release for your CANN and torch"
        return f"triton-ascend cannot build {stage} ({type(error).__name__}: {cause}); {advice}"
    return None
