"""Patched PyG models on a real device, on graphs that are new at each step, on both sides of the cutoff."""

import pytest
import torch

pytest.importorskip("torch_geometric")

import opdock
from opdock.ops.graph import csr
from support.pyg import FUSED, LAYERS, STOCK, WIDTH, Stack, outcome, twins, watching

pytestmark = pytest.mark.gpu


def skewed(nodes, edges):
    return (torch.rand(2, edges, device="cuda").square() * nodes).long()


@pytest.mark.parametrize(("sizes", "count"), [((5, 9), 1), ((50, 31), 333), ((3000, 3000), 20_001)])
def test_one_sort_gives_both_groupings(sizes, count):
    edges = torch.stack([torch.randint(size, (count,)) for size in sizes]).int()
    for end, found in enumerate(csr.group_both(edges.to("cuda"), sizes)):
        assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in found)
        torch.testing.assert_close([tensor.cpu() for tensor in found], list(csr.group(edges, end, sizes[end])))


@pytest.mark.parametrize("runs", [STOCK, FUSED])
@pytest.mark.parametrize("kind", ["gat", "gat_v2", "sage", "gin"])
def test_new_and_edited_graphs_match_fp64(kind, runs):
    if runs == FUSED:
        opdock.set_default("cuda", strict=True)
    stock, patched = twins(Stack(LAYERS[kind](), LAYERS[kind](flow="target_to_source")), torch.float32)
    stock, patched = stock.to("cuda", torch.float64), patched.to("cuda")
    for nodes, count in ((101, 403), (103, 411)):
        x, edge_index = torch.randn(nodes, WIDTH, device="cuda") / 4, skewed(nodes, count)
        for _ in range(2):
            with watching() as how:
                found = outcome(patched, x.detach().requires_grad_(), edge_index)
            assert how()[0] == runs
            exact = outcome(stock, x.double().requires_grad_(), edge_index)
            for ours, wanted in zip(found, exact, strict=True):
                ours, wanted = (torch.cat([tensor.flatten() for tensor in each]) for each in (ours, wanted))
                assert (ours - wanted).norm() < 2**-13 * wanted.norm()
            edge_index.data.copy_(skewed(nodes, count))


@pytest.mark.parametrize("kind", ["gat", "sage"])
@pytest.mark.parametrize("bad", [-1, 9, 2**32 + 1])
def test_a_bad_id_is_named(kind, bad):
    opdock.set_default("cuda", strict=True)
    patched, edge_index = twins(LAYERS[kind](), torch.float32)[1].to("cuda"), skewed(9, 30)
    edge_index[1, 4] = bad
    with pytest.raises(IndexError, match="names a node that does not exist"):
        patched(torch.randn(9, WIDTH, device="cuda"), edge_index)
