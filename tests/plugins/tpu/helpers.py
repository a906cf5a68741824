"""The tpu plugin's kernels on CPU tensors, through its DLPack bridge, as the plugin `pallas`."""

import os
from importlib.util import find_spec

import pytest
import torch

import opdock
import opdock_tpu
from opdock.plugin import Kernel
from opdock.runtime.plugins import discovery

# Whatever a test asks of JAX, it starts no TPU back end and queries no metadata host.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

MANIFEST = next(plugin.manifest for plugin in discovery.discover() if plugin.name == "tpu")
needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs JAX 0.10.2, which needs Python 3.11")


def install(chip="simulated", evidence="hardware", **facts):
    """Register each claim for the CPU, planned for a chip's facts. By default no self-test doubles the work."""
    kernels, chip = opdock_tpu.opdock_plans(), MANIFEST.chips[chip] | facts
    for entry in MANIFEST.entries:
        kernel = kernels[entry.name][entry.op]
        opdock.register_kernel(
            entry.op,
            Kernel(lambda call, _, k=kernel: k.plan(call, chip), kernel.forward, kernel.backward),
            name=f"pallas/{entry.name}",
            device_type="cpu",
            evidence=evidence,
            **{key: getattr(entry, key) for key in ("dtypes", "priority", "deterministic", "requires", "limits")},
        )


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def trace(program, tensors):
    """The program's jaxpr, and unwritten tensors like its results."""
    import jax

    from opdock_tpu.pallas.over_torch_tpu import on_chip, shapes_of

    with on_chip(program.plan.device_kind):
        jaxpr = jax.jit(program).trace(*shapes_of(tensors)).jaxpr
    return jaxpr.jaxpr, [tensors[0].new_empty(a.shape, dtype=getattr(torch, a.dtype.name)) for a in jaxpr.out_avals]
