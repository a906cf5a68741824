"""What ids out of range give on a device that does not check them."""

import torch

from opdock.ops import graph
from support.graphs import build, leaf


def _nans(tensor):
    return tensor.detach().cpu().isnan().int().tolist()


def a_bad_source_spoils_its_edge_and_its_destination(device):
    for bad in (-1, 4, 2**32 + 1):
        g, x = build([2, bad, 1, 0], device=device, validate=False), leaf([1, 2, 3, 4], device)
        assert _nans(graph.sddmm(g, "add", x, x)) == [0, 1, 0, 0]
        for reduce in ("sum", "min"):
            w = leaf([1, 2, 3, 4], device)
            out = graph.spmm(g, "mul", reduce, x, w)
            assert _nans(out) == [0, 1, 0, 0]
            assert [_nans(t) for t in torch.autograd.grad(out.sum(), (x, w))] == [[1, 1, 1, 1], [0, 1, 0, 0]]


def a_bad_destination_spoils_every_node(device):
    for bad in (-1, 4):
        g, x = build(dst=[1, 1, bad, 2], device=device, validate=False), leaf([1, 2, 3, 4], device)
        assert _nans(graph.sddmm(g, "add", x, x)) == [0, 0, 1, 0]
        for out in (
            graph.spmm(g, "copy_lhs", "mean", x),
            graph.spmm(g, "copy_lhs", "max", x),
            graph.edge_softmax(g, x),
        ):
            assert _nans(out) == [1, 1, 1, 1]


def bad_lengths_spoil_everything(device):
    for bad in ([1, 2], [3, 2], [3, -1, 2], [3, -1, 1], [2**62] * 4 + [4]):
        lengths, values = torch.tensor(bad).to(device), leaf([1, 2, 3, 4], device)
        for op in (graph.segment_reduce, graph.segment_softmax):
            out = op(lengths, values)
            assert all(_nans(out)) and all(_nans(torch.autograd.grad(out.sum(), values)[0]))


CASES = [
    a_bad_source_spoils_its_edge_and_its_destination,
    a_bad_destination_spoils_every_node,
    bad_lengths_spoil_everything,
]
