"""Graphs for tests, and a comparison of a graph function with its oracle."""

import torch

from opdock.ops import graph
from support.oracles import assert_within_tolerance, widened

SRC, DST = [2, 0, 1, 0], [1, 1, 2, 2]  # the worked examples' four nodes


def build(src=SRC, dst=DST, num_nodes=4, device="cpu", dtype=torch.int64, **options):
    return graph.Graph(*(torch.tensor(ids, dtype=dtype).to(device) for ids in (src, dst)), num_nodes, **options)


def leaf(values, device="cpu", dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype).to(device).requires_grad_()


def with_gradients(out, *leaves):
    """The values, and each leaf's gradient under a gradient of ones, as lists."""
    return [t.tolist() for t in (out, *torch.autograd.grad(out, leaves, torch.ones_like(out)))]


def check(op, function, oracle, *operands, make_grad=torch.randn):
    """Values and gradients. An operand that is None stays None."""
    operands = [t if t is None else t.detach().requires_grad_() for t in operands]
    wide = [widened(t) for t in operands]
    out, exact = function(*operands), oracle(*wide)
    leaves, wide = ([t for t in tensors if t is not None] for tensors in (operands, wide))
    assert out.dtype == leaves[0].dtype and out.is_contiguous()
    grad = make_grad(out.shape).to(out.device, out.dtype)
    found = out, *torch.autograd.grad(out, leaves, grad)
    expected = exact, *torch.autograd.grad(exact, wide, grad.cpu().double())
    for position, (tensor, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_within_tolerance(op, tensor, wanted, out.dtype, f"result {position}")
