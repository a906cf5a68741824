"""Operands for the graph attention ops, and a comparison of each op with its oracle."""

import torch
import torch.nn.functional as F

from opdock.ops import graph
from support import graph_oracles
from support.cases import as_tuple
from support.graphs import build
from support.oracles import assert_within_tolerance, widened

OPS = ["gat_attention", "gatv2_attention", "dot_attention"]


def operands(op, sizes, count, heads=2, width=4, edges=False, value_width=None):
    """In the public function's order, with scores of about 1."""
    (u, v), row, value_row = sizes, (heads, width), (heads, value_width or width)
    nodes, on_edges = {
        "gat_attention": ([(u, heads), (v, heads), (u, *row)], [(count, heads)]),
        "gatv2_attention": ([(u, *row), (v, *row), row], [(count, *row)]),
        "dot_attention": ([(v, *row), (u, *row), (u, *value_row)], [(count, *row), (count, *value_row)]),
    }[op]
    tensors = [torch.randn(shape) for shape in nodes + on_edges * edges]
    if op == "gatv2_attention":
        tensors[2] /= max(width, 1) ** 0.5
    return tensors


def step(op, g, tensors, **options):
    """The outputs, then every gradient under a gradient that is the same on each call."""
    leaves = [tensor.detach().to(g.device).requires_grad_() for tensor in tensors]
    outputs = as_tuple(getattr(graph, op)(g, *leaves, **options))
    return *outputs, *torch.autograd.grad(outputs, leaves, [_pattern(output) for output in outputs])


def _pattern(like):
    return torch.arange(like.numel()).mul(1.7).sin().bfloat16().view(like.shape).to(like)


def check(op, device, src, dst, sizes, tensors, **options):
    """Values and gradients against fp64. Dropout must keep what `F.dropout` would from the same seed."""
    torch.manual_seed(1)
    found = step(op, build(src, dst, sizes, device), tensors, **options)
    torch.manual_seed(1)
    ones = torch.ones(len(src), tensors[0].shape[1], device=device, dtype=tensors[0].dtype)
    keep = F.dropout(ones, options["dropout"]).cpu() != 0 if options.get("dropout") else None
    wide, count = [widened(tensor).requires_grad_() for tensor in tensors], 1 + options.pop("return_weights", False)
    outputs = getattr(graph_oracles, op)(src, dst, *wide, keep=keep, **options)[:count]
    exact = *outputs, *torch.autograd.grad(outputs, wide, [_pattern(output) for output in outputs])
    coarsest = max((tensor.dtype for tensor in tensors), key=lambda dtype: torch.finfo(dtype).eps)
    for position, (tensor, wanted) in enumerate(zip(found, exact, strict=True)):
        assert_within_tolerance(f"graph.{op}", tensor, wanted, coarsest, f"result {position}")
    return found
