"""Where kernels run in this test session."""

from typing import NamedTuple

import torch

import opdock
from opdock.runtime.plugins import registry
from opdock.testing.simulator.interpreter import interpret_triton

HAS_GPU = torch.cuda.is_available()


class Backend(NamedTuple):
    plugin: str
    device: str


REFERENCE = Backend("reference", "cuda" if HAS_GPU else "cpu")
TRITON = Backend("cuda", "cuda") if HAS_GPU else Backend("interpreter", "cpu")
NATIVE = Backend("cpu", "cpu")


def runs_gluon():
    from opdock_cuda import triton_compat

    return (
        HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0) and triton_compat.HAS_GLUON
    )


def install_interpreter():
    """Register the cuda plugin's portable kernels for CPU tensors, to run only when asked for by name."""
    interpret_triton()
    import opdock_cuda

    kernels = opdock_cuda.opdock_kernels()["triton"]
    cuda = next(plugin for plugin in registry.installed if plugin.name == "cuda")
    chip = cuda.manifest.chips["simulated"]
    for entry in (entry for entry in cuda.manifest.entries if entry.name == "triton"):
        kernel = kernels[entry.op]
        opdock.register_kernel(
            entry.op,
            opdock.plugin.Kernel(lambda call, _, k=kernel: k.plan(call, chip), kernel.forward, kernel.backward),
            name=f"interpreter/{entry.name}",
            device_type="cpu",
            dtypes=entry.dtypes,
            evidence=entry.evidence,
            priority=-1,
            requires=entry.requires,
            limits=entry.limits,
        )
