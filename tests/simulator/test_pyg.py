"""A patched PyG model on an accelerator: when the host waits, and when PyG's own code runs."""

import pytest
import torch

pytest.importorskip("torch_geometric")

import opdock
from opdock.ops.graph import csr
from support.pyg import LAYERS, NODES, STOCK, WIDTH, Stack, assert_same, edges, twins


def on_npu(*kinds):
    stock, patched = twins(Stack(*[LAYERS[kind]() for kind in kinds]), torch.float32)
    return stock, patched.to("npu"), torch.randn(NODES, WIDTH), edges()


@pytest.fixture
def waits(monkeypatch):
    """Each comparison of ids whose answer the host reads."""
    seen, equal = [], torch.equal
    monkeypatch.setattr(torch, "equal", lambda a, b: seen.append(a.device.type) or equal(a, b))
    return lambda: seen.count("npu")


def test_the_host_compares_the_ids_once_in_a_forward(waits):
    stock, patched, x, edge_index = on_npu("sage", "gin", "gcn", "gat")
    own = edge_index.to("npu")
    opdock.set_default("reference")
    for step in range(3):
        torch.testing.assert_close(patched(x.to("npu"), own).cpu(), stock(x, edge_index))
        assert waits() == step
        own.data.copy_(edge_index := edges())


@pytest.mark.parametrize("hidden", [False, True])
def test_an_edit_between_two_layers_is_followed_or_raises(hidden):
    stock, patched, x, edge_index = on_npu("sage", "gin")
    own, other = edge_index.to("npu"), edges()
    expected = stock.layers[1](stock.layers[0](x, edge_index).tanh(), other).tanh()
    patched.layers[1].register_forward_pre_hook(lambda *_: ((own.data if hidden else own).copy_(other), None)[1])
    opdock.set_default("reference")
    with torch.no_grad():
        if hidden:
            with pytest.raises(IndexError, match="`edge_index` was written during the model's forward"):
                patched(x.to("npu"), own)
        else:
            torch.testing.assert_close(patched(x.to("npu"), own).cpu(), expected)
        torch.testing.assert_close(patched(x.to("npu"), own).cpu(), stock(x, other))


def test_layers_that_are_called_on_their_own_follow_any_edit():
    stock, patched, x, edge_index = on_npu("sage", "gin")
    own = edge_index.to("npu")
    opdock.set_default("reference")
    patched(x.to("npu"), own)
    for theirs, ours in zip(stock.layers, patched.layers, strict=True):
        own.data.copy_(edge_index := edges())
        torch.testing.assert_close(ours(x.to("npu"), own).cpu(), theirs(x, edge_index))


def test_without_a_plugin_pygs_code_runs_and_a_warning_says_so(scratch_registry, logged_warnings):
    stock, patched, x, edge_index = on_npu("gcn", "sage")
    assert_same(stock.to("npu"), patched, x.to("npu"), edge_index.to("npu"), runs=STOCK)
    assert len(logged_warnings()) == 1 and "no plugin has a graph.spmm kernel" in logged_warnings()[0]


@pytest.mark.parametrize("bad", [None, -3, 4, 6, 2**31 - 1])
def test_every_way_of_sorting_gives_the_same_groupings_without_a_search(bad, monkeypatch):
    """With a bad id, the offsets of its end alone must fail to span the edges."""
    sizes, good = (4, 6), torch.stack([torch.randint(4, (20,)), torch.randint(6, (20,))]).int()
    for end in (0, 1):
        ids = good.clone()
        ids[end, 7] = ids[end, 7] if bad is None else bad
        expected = [csr.group(ids, side, sizes[side]) for side in (0, 1)]
        with monkeypatch.context() as changes:
            changes.delattr(torch, "searchsorted")
            own = ids.to("npu")
            both, apart = csr.group_both(own, sizes), [csr.group(own, side, sizes[side]) for side in (0, 1)]
        for found in (both, apart, csr.group_both(ids, sizes)):
            for side, ((table, offsets), (own_table, own_offsets)) in enumerate(zip(expected, found, strict=True)):
                assert own_offsets.tolist() == offsets.tolist()
                assert own_table[1:].tolist() == table[1:].tolist()
                assert side == end or own_table[0].tolist() == table[0].tolist()
