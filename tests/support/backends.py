"""Where kernels run in this test session."""

from typing import NamedTuple

import torch

import opdock
from opdock.runtime import registry
from opdock.testing.simulator.interpreter import interpret_triton

HAS_GPU = torch.cuda.is_available()


class Backend(NamedTuple):
    plugin: str
    device: str


REFERENCE = Backend("reference", "cuda" if HAS_GPU else "cpu")
TRITON = Backend("cuda", "cuda") if HAS_GPU else Backend("interpreter", "cpu")


def install_interpreter():
    """Register each claim of the cuda manifest for CPU tensors, to run only when asked for by name."""
    interpret_triton()
    import opdock_cuda

    kernels = opdock_cuda.opdock_kernels()
    cuda = next(plugin for plugin in registry.installed if plugin.name == "cuda")
    chip = cuda.manifest.chips["simulated"]
    for claim in cuda.manifest.claims:
        kernel = kernels[claim.name][claim.op]
        opdock.register_kernel(
            claim.op,
            opdock.plugin.Kernel(lambda call, _, k=kernel: k.plan(call, chip), kernel.forward, kernel.backward),
            name=f"interpreter/{claim.name}",
            device_type="cpu",
            dtypes=claim.dtypes,
            evidence=claim.evidence,
            priority=-1,
            requires=claim.requires,
            limits=claim.limits,
        )
