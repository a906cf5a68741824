import pytest
import torch

import opdock
from opdock.plugin import Kernel
from support.plugins import Site


@pytest.fixture
def site(tmp_path, monkeypatch, scratch_registry):
    monkeypatch.syspath_prepend(tmp_path)
    return Site(tmp_path)


@pytest.fixture
def add_swiglu(scratch_registry):
    """Registers a CPU kernel for swiglu: by default a right one, with no backward."""

    def right(plan, gate, up):
        return (torch.nn.functional.silu(gate) * up,)

    def add(name, forward=right, backward=None, plan=lambda call, chip: None, **claims):
        claims = {"device_type": "cpu", "dtypes": [torch.float32]} | claims
        opdock.register_kernel("llm.swiglu", Kernel(plan, forward, backward), name=name, **claims)

    return add
