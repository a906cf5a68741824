import pytest
import torch

import opdock
from opdock.plugin import Kernel


@pytest.fixture
def add_swiglu(scratch_registry):
    """Registers a CPU kernel for swiglu: by default a right one, with no backward and no need of a self-test."""

    def right(plan, gate, up):
        return (torch.nn.functional.silu(gate) * up,)

    def add(name, forward=right, backward=None, plan=lambda call, chip: None, **entries):
        entries = {"device_type": "cpu", "dtypes": [torch.float32], "evidence": "hardware"} | entries
        opdock.register_kernel("llm.swiglu", Kernel(plan, forward, backward), name=name, **entries)

    return add
