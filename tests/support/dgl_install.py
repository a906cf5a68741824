"""Runs a DGL program with and without `install`."""

import torch

import opdock
from opdock.integrations import dgl as ours

NODES, EDGES, WIDTH = 9, 30, 4
SPMM, SDDMM, SOFTMAX = "graph.spmm", "graph.sddmm", "graph.edge_softmax"
SEGMENTS, MATMUL = "graph.segment_reduce", "moe.grouped_mm"
ATTENTION = {SPMM, SDDMM, SOFTMAX}


def floats(*shape, dtype=torch.float64):
    return (torch.rand(*shape, dtype=dtype) + 0.5).requires_grad_()


def with_gradients(run, leaves):
    out = run()
    outs = list(out.values()) if isinstance(out, dict) else list(out) if isinstance(out, tuple) else [out]
    leaves = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    grads = [torch.linspace(-1, 2, each.numel(), dtype=each.dtype).view(each.shape) for each in outs]
    return outs, torch.autograd.grad(outs, leaves, grads, allow_unused=True)


def assert_same_when_installed(run, leaves, plugin="reference", tolerance=1e-10, installed_run=None):
    """Gives the ops that opdock ran."""
    with opdock.use(plugin, strict=True):
        with opdock.record() as calls:
            expected = with_gradients(run, leaves)
        assert not calls
        ours.install()
        with opdock.record() as calls:
            found = with_gradients(installed_run or run, leaves)
        ours.uninstall()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return {call.op for call in calls}
