"""Views whose few elements lie more than 2^31 apart. On the CPU, the memory between them is never touched."""

import pytest
import torch

from support.cases import OPS, check_call, with_grad

FAR = 2**30 + 16  # fits an int32, where twice it does not


@pytest.mark.xdist_group("huge")  # one process at a time, or a GPU runs out of memory
@pytest.mark.parametrize("dimension", ["rows", "columns"])
@pytest.mark.parametrize("op", OPS)
def test_offsets_do_not_overflow(triton_backend, op, dimension):
    shape, strides = ((3, 8), (FAR, 1)) if dimension == "rows" else ((8, 4), (1, FAR - 2**28))
    far = torch.empty(3 * 2**30, dtype=torch.float16, device=triton_backend.device).as_strided(shape, strides)
    far.copy_(torch.randn(shape))
    heads = far[None, None]
    arguments = {
        "llm.rms_norm": {"x": far, "weight": far[0]},
        "llm.fused_add_rms_norm": {"x": far, "residual": far, "weight": far[0]},
        "llm.rope": {"q": heads, "k": heads, "cos": far, "sin": far},
    }.get(op, {"gate": far, "up": far})
    check_call(op, with_grad(op, arguments), lambda out: far.view(out.shape) if out.ndim == 2 else heads)
