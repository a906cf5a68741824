"""Views whose few elements lie more than 2^31 apart. On the CPU, the memory between them is never touched."""

import pytest
import torch

from opdock.ops import graph, moe
from support.cases import OPS, check_call, with_grad

FAR = 2**30 + 16  # fits an int32, where twice it does not


@pytest.mark.xdist_group("huge")  # one process at a time, or a GPU runs out of memory
@pytest.mark.parametrize("dimension", ["rows", "columns"])
@pytest.mark.parametrize("op", [*OPS, "llm.qk_norm_rope"])
def test_offsets_do_not_overflow(triton_backend, op, dimension):
    shape, strides = ((3, 8), (FAR, 1)) if dimension == "rows" else ((8, 4), (1, FAR - 2**28))
    far = torch.empty(3 * 2**30, dtype=torch.float16, device=triton_backend.device).as_strided(shape, strides)
    far.copy_(torch.randn(shape))
    heads = far[None, None]
    arguments = {
        "llm.rms_norm": {"x": far, "weight": far[0]},
        "llm.fused_add_rms_norm": {"x": far, "residual": far, "weight": far[0]},
        "llm.gated_rms_norm": {"x": far, "gate": far, "weight": far[0]},
        "llm.rope": {"q": heads, "k": heads, "cos": far, "sin": far},
        "llm.qk_norm_rope": {"q": heads, "k": heads, "q_weight": far[0], "k_weight": far[1], "cos": far, "sin": far},
    }.get(op, {"gate": far, "up": far})
    check_call(op, with_grad(op, arguments), lambda out: far.view(out.shape) if out.ndim == 2 else heads)


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("far_dimension", [0, 1, 2])
@pytest.mark.parametrize("op", ["moe.gather", "moe.scatter", "moe.grouped_mm"])
def test_moe_offsets_do_not_overflow(triton_backend, op, far_dimension):
    device, strides = triton_backend.device, [FAR if dim == far_dimension else 3**dim for dim in range(3)]
    far = torch.empty(3 * 2**30, dtype=torch.float16, device=device).as_strided((3, 3, 3), strides)
    far.copy_(torch.randn(3, 3, 3))
    matrix = far[0] if far_dimension else far[:, 0]
    indices, bin_ids, _, bins = moe.route(torch.tensor([2, 0, 1], device=device), 3)
    arguments = {"weight": far} if op == "moe.grouped_mm" else {"indices": indices, "bin_ids": bin_ids, "top_k": 1}
    arguments |= {"weights": matrix[0]} if op == "moe.scatter" else {}
    check_call(op, with_grad(op, {"x": matrix, "bins": bins} | arguments), lambda out: matrix)


@pytest.mark.xdist_group("huge")
def test_graph_offsets_do_not_overflow(triton_backend):
    device, rows = triton_backend.device, 2**24 + 2
    x = torch.empty(rows, 128, dtype=torch.float16, device=device)
    x[-2:] = torch.randn(2, 128)
    g = graph.Graph(torch.tensor([rows - 1, rows - 2], device=device), torch.tensor([1, 0], device=device), (rows, 2))
    assert torch.equal(graph.spmm(g, "copy_lhs", "sum", x), x[-2:])
    assert torch.equal(graph.sddmm(g, "copy_lhs", x), x[-2:].flip(0))
