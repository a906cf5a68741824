"""Graph, and the ops on structure alone."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opdock.ops import graph
from opdock.ops.graph import Coo, Graph, structure
from support import graph_oracles
from support.cases import as_tuple, function_of, samples
from support.graphs import DST, SRC, build, leaf, with_gradients

ID_DTYPES = [torch.int32, torch.int64]


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def described(g):
    return g.num_src, g.num_dst, *lists(g.edges()), g.in_degrees().dtype


@pytest.mark.parametrize("dtype", ID_DTYPES)
def test_what_a_graph_answers(dtype):
    g = build(num_nodes=(3, 4), dtype=dtype)
    assert (g.num_src, g.num_dst, g.num_edges, g.device.type) == (3, 4, 4, "cpu")
    assert lists([g.in_degrees(), g.out_degrees()]) == [[0, 2, 2, 0], [2, 1, 1]]
    assert lists(g.in_edges([2, 1], "all")) == [[1, 0, 2, 0], [2, 2, 1, 1], [2, 3, 0, 1]]
    assert lists(g.in_edges(torch.tensor([1, 1, 2]))) == [[2, 0, 2, 0, 1, 0], [1, 1, 1, 1, 2, 2]]
    assert lists([g.in_edges(2, "eid"), g.in_edges(0, "eid"), g.in_edges([], "eid")]) == [[2, 3], [], []]
    assert {t.dtype for t in (*g.edges(), g.in_degrees(), g.out_degrees(), *g.in_edges(1, "all"))} == {dtype}
    assert repr(g) == "Graph(num_src=3, num_dst=4, num_edges=4, device=cpu)"


def test_derived_graphs():
    g = build(num_nodes=(3, 4))
    for reverse in (g.reverse(), g.prepare().reverse()):
        assert described(reverse) == (4, 3, DST, SRC, torch.int64)
        assert graph.spmm(reverse, "mul", "sum", leaf([1, 2, 3, 4]), leaf([1, 2, 3, 4])).tolist() == [16, 9, 2]
    assert described(build([1], [1], 2).add_self_loops()) == (2, 2, [1, 0, 1], [1, 0, 1], torch.int64)
    assert g.to("cpu") is g and g.to("meta").device.type == "meta"


def test_other_forms_of_a_graph():
    assert lists(Graph.from_edge_index(torch.tensor([SRC, DST]), 4).edges()) == [SRC, DST]
    flipped = Graph.from_edge_index(torch.tensor([DST, SRC]), (3, 4), flow="target_to_source")
    assert described(flipped) == (3, 4, SRC, DST, torch.int64)
    dense, x = torch.tensor([[0.0, 2, 3], [4, 0, 5]]), torch.randn(3, 2)
    for adj in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()):
        g = Graph.from_sparse(adj, rows="dst")
        torch.testing.assert_close(graph.spmm(g, "mul", "sum", x, adj.values()), dense @ x)
        assert described(Graph.from_sparse(adj, rows="src")) == described(g.reverse())


@pytest.mark.parametrize("dtype", ID_DTYPES)
def test_a_graph_owns_its_ids(dtype):
    src, dst = torch.tensor(SRC, dtype=dtype), torch.tensor(DST, dtype=dtype)
    g = Graph(src, dst, 4)
    for tensor in (src, dst, *g.edges(), g.in_degrees()):
        tensor.zero_()
    assert lists([*g.edges(), g.in_degrees()]) == [SRC, DST, [0, 2, 2, 0]]


def test_each_side_is_sorted_once_and_only_when_needed(monkeypatch):
    sorted_ends, group = [], structure.group
    monkeypatch.setattr(structure, "group", lambda *args: sorted_ends.append(args[1]) or group(*args))
    g, x = build(), leaf([1, 2, 3, 4])
    graph.sddmm(g, "add", x.detach(), x.detach())
    assert sorted_ends == []
    graph.spmm(g, "copy_lhs", "sum", x.detach())
    assert sorted_ends == [1]
    for _ in range(2):
        graph.spmm(g, "mul", "sum", x, graph.edge_softmax(g, graph.sddmm(g, "add", x, x))).sum().backward()
    assert sorted_ends == [1, 0]


def test_a_graph_from_inference_mode_can_train():
    with torch.inference_mode():
        graphs = [build().prepare(), build().reverse().reverse(), pickle.loads(pickle.dumps(build()))]
    for g in graphs:
        x = leaf([1, 2, 3, 4])
        out = graph.spmm(g, "copy_rhs", "sum", w=graph.sddmm(g, "copy_lhs", x))
        assert with_gradients(out, x) == [[0, 4, 3, 0], [2, 1, 1, 0]]


def test_copies_and_stored_graphs():
    g, stored = build(num_nodes=(3, 4), dtype=torch.int32).prepare(), io.BytesIO()
    torch.save(g, stored)
    stored.seek(0)
    for twin in (copy.deepcopy(g), pickle.loads(pickle.dumps(g)), torch.load(stored, weights_only=True)):
        assert described(twin) == described(g)
    assert b"opdock.ops.graph.structure" not in pickle.dumps(g)


def test_format_1_opens_and_a_later_one_says_so():
    state = {"format": 1, "edges": torch.tensor([SRC, DST]).int(), "num_nodes": (3, 4), "id_dtype": "int64"}
    g = Graph.__new__(Graph)
    g.__setstate__(state)
    assert described(g) == (3, 4, SRC, DST, torch.int64)
    with pytest.raises(ValueError, match="has format 2; expected 1"):
        g.__setstate__(state | {"format": 2})


@pytest.mark.parametrize("op", graph_oracles.ON_INTEGERS)
def test_samples_match_the_oracle(op):
    for arguments in samples(op, torch.float32, "cpu").values():
        found = as_tuple(function_of(op)(**arguments))
        torch.testing.assert_close(found, graph_oracles.ON_INTEGERS[op](**arguments), rtol=0, atol=0)


def entries(coo):
    return *lists([coo.row, coo.col, coo.data]), coo.num_rows, coo.row_sorted, coo.col_sorted


@pytest.mark.parametrize("dtype", ID_DTYPES)
def test_coo_worked_examples(dtype):
    coo = Coo(torch.tensor(SRC, dtype=dtype), torch.tensor(DST, dtype=dtype), 4, 4)
    assert lists([graph.coo_row_nnz(coo, [0, 3, 0]), graph.coo_row_nnz(coo, 1)]) == [[2, 0, 2], 1]
    assert lists(graph.coo_row_entries(coo, 0)) == [[1, 3], [1, 2]]
    assert entries(graph.coo_slice_rows(coo, slice(1, 3))) == ([1, 0], [1, 2], [0, 2], 2, False, False)
    assert entries(graph.coo_slice_rows(coo, [2, 0])) == ([0, 1, 1], [1, 1, 2], [0, 1, 3], 2, False, False)
    ordered = graph.coo_sort(coo, sort_column=True)
    assert entries(ordered) == ([0, 0, 1, 2], [1, 2, 2, 1], [1, 3, 2, 0], 4, True, True)
    assert graph.coo_sort(ordered) is ordered
    assert entries(graph.coo_slice_rows(ordered, slice(1, None))) == ([0, 1], [2, 1], [2, 0], 3, True, True)
    assert entries(graph.coo_slice_rows(ordered, [2, 1])) == ([1, 0], [2, 1], [2, 0], 2, False, False)
    assert {t.dtype for t in (ordered.data, graph.coo_row_nnz(coo, 0), *graph.coo_row_entries(coo, 3))} == {dtype}


@given(
    st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=40), st.lists(st.integers(0, 4), max_size=7), st.booleans()
)
def test_any_coo_matrix(triples, rows, sort_column):
    row, col, data = torch.tensor(triples, dtype=torch.int64).view(-1, 3).unbind(1)
    coo, wanted = Coo(row, col, 5, 5, data), torch.tensor(rows, dtype=torch.int64)
    assert lists([graph.coo_row_nnz(coo, rows)]) == lists(graph_oracles.coo_row_nnz(row, wanted, 5))
    assert [*entries(graph.coo_slice_rows(coo, rows))[:3]] == lists(
        graph_oracles.coo_slice_rows(row, col, data, wanted, 5)
    )
    assert [*entries(graph.coo_sort(coo, sort_column))[:3]] == lists(
        graph_oracles.coo_sort(row, col, data, sort_column)
    )


def test_reduce_by_degree():
    g, messages, seen = build([0] * 6, [3, 1, 3, 0, 1, 4], 5), leaf([[1], [2], [3], [4], [5], [6]]), []

    def last(nodes, mailbox):
        seen.append((nodes.tolist(), mailbox.flatten(1).tolist()))
        return mailbox.mul_(2)[:, -1]

    found = with_gradients(graph.reduce_by_degree(g, messages, last), messages)
    assert seen == [([0, 4], [[4], [6]]), ([1, 3], [[2, 5], [1, 3]])]
    assert found == [[[8], [10], [0], [6], [12]], [[0], [0], [2], [2], [2], [2]]]
    both = graph.reduce_by_degree(
        g, {"a": messages, "b": torch.arange(6)}, lambda nodes, box: {"ids": box["b"].sum(1) + nodes}
    )
    assert {name: t.tolist() for name, t in both.items()} == {"ids": [3, 6, 0, 5, 9]}


def test_reduce_by_degree_without_edges():
    messages = leaf(torch.ones(0, 2))
    assert with_gradients(graph.reduce_by_degree(build([], [], 2), messages, pytest.fail), messages) == [
        [[0, 0]] * 2,
        [],
    ]


def test_ids_in_a_tensor_subclass_are_checked():
    EdgeIndex = pytest.importorskip("torch_geometric").EdgeIndex

    assert lists(Graph.from_edge_index(EdgeIndex([SRC, DST]), 4).edges()) == [SRC, DST]
    with pytest.raises(IndexError, match="`src` holds 2 at position 0"):
        Graph.from_edge_index(EdgeIndex([SRC, DST]), 2)
