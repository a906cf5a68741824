"""Where kernels run in this test session."""

import os
from typing import NamedTuple

import torch

import opdock
from opdock.runtime import registry

HAS_GPU = torch.cuda.is_available()
# Few cores, so that small inputs still make each persistent program loop.
INTERPRETED_CHIP = {"warp_size": 32, "cores": 2, "shared_memory": 232448}


class Backend(NamedTuple):
    plugin: str
    device: str


REFERENCE = Backend("reference", "cuda" if HAS_GPU else "cpu")
TRITON = Backend("cuda", "cuda") if HAS_GPU else Backend("interpreter", "cpu")


def install_interpreter():
    """Register each claim of the cuda manifest for CPU tensors, to run only when asked for by name."""
    os.environ["TRITON_INTERPRET"] = "1"
    _round_bfloat16_to_nearest()
    import opdock_cuda

    kernels = opdock_cuda.opdock_kernels()
    cuda = next(plugin for plugin in registry.installed if plugin.name == "cuda")
    for claim in cuda.manifest.claims:
        kernel = kernels[claim.name][claim.op]
        opdock.register_kernel(
            claim.op,
            opdock.plugin.Kernel(
                lambda call, _, k=kernel: k.plan(call, INTERPRETED_CHIP), kernel.forward, kernel.backward
            ),
            name=f"interpreter/{claim.name}",
            device_type="cpu",
            dtypes=claim.dtypes,
            priority=-1,
            requires=claim.requires,
            limits=claim.limits,
        )


def _round_bfloat16_to_nearest():
    """A GPU rounds fp32 to bf16, where the interpreter truncates. It also mishandles bf16's subnormals."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    original = interpreter._convert_float

    def convert(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(np.array(data)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return np.asarray(data).view(np.uint16).astype(np.uint32) << 16
        return original(data, source, target, rounding)

    interpreter._convert_float = convert
