"""Bad input to the graph ops is a clear error. Where ids go unchecked, it is NaN."""

import re

import pytest
import torch

import opdock
from opdock.ops import graph
from opdock.ops.graph import Coo, Graph
from support import bad_graphs
from support.cases import function_of, samples
from support.graphs import build

G, IDS, ONES = build(num_nodes=(3, 5)), torch.tensor([0, 1]), torch.ones
COO = Coo(IDS, IDS, 2, 2)
CASES = [
    (lambda: Graph([0], IDS, 2), TypeError, "Graph: `src` has type list; expected a tensor"),
    (lambda: Graph(IDS.float(), IDS, 2), TypeError, "`src` has dtype torch.float32; expected int32 or int64"),
    (lambda: Graph(IDS, IDS.int(), 2), TypeError, "`dst` has dtype torch.int32; expected torch.int64"),
    (lambda: Graph(IDS, IDS[:1], 2), ValueError, "`dst` has 1 ids; expected 2"),
    (lambda: Graph(IDS, IDS.to("meta"), 2), ValueError, "`dst` is on meta; expected cpu"),
    (lambda: Graph(IDS, IDS, 2.0), TypeError, "`num_nodes` has type float; expected an int"),
    (lambda: Graph(IDS, IDS, (2, 2, 2)), ValueError, "expected an int or (num_src, num_dst)"),
    (lambda: Graph(IDS, IDS, 2**31), ValueError, "`num_nodes` is 2147483648; expected 0 to 2147483646"),
    (lambda: Graph(IDS, IDS, (2, 1)), IndexError, "`dst` holds 1 at position 1; expected ids from 0 to 0"),
    (lambda: Graph(IDS - 1, IDS, 2, validate=False), IndexError, "`src` holds -1 at position 0"),
    (lambda: Graph(IDS + 2**32, IDS, 2), IndexError, "`src` holds 4294967296 at position 0"),
    (lambda: Graph.from_edge_index(ONES(3, 2).long(), 2), ValueError, "has shape [3, 2]; expected [2, edges]"),
    (lambda: Graph.from_edge_index(ONES(2, 2).long(), 2, flow="up"), ValueError, "`flow` is 'up'"),
    (lambda: Graph.from_sparse(ONES(2, 2), rows="src"), TypeError, "expected a sparse COO, CSR or CSC tensor"),
    (lambda: Graph.from_sparse(ONES(2, 2, 2).to_sparse(), rows="src"), ValueError, "expected one matrix"),
    (lambda: G.add_self_loops(), ValueError, "has 3 sources and 5 destinations"),
    (lambda: G.in_edges([0, 5]), IndexError, "graph.in_edges: `nodes` holds 5 at position 1; expected ids from 0 to 4"),
    (lambda: G.in_edges([0.5]), TypeError, "expected an int, a list of ints or a tensor"),
    (lambda: G.in_edges(0, "both"), ValueError, "`form` is 'both'"),
    (lambda: graph.spmm(IDS, "mul", "sum"), TypeError, "graph.spmm: `g` has type Tensor"),
    (lambda: graph.spmm(G, "dot", "sum", ONES(3), ONES(4)), ValueError, "`op` is 'dot'; expected one of 'add'"),
    (lambda: graph.spmm(G, "mul", "prod", ONES(3), ONES(4)), ValueError, "`reduce` is 'prod'"),
    (lambda: graph.spmm(G, "mul", "sum", ONES(3)), TypeError, "`w` is None; expected a tensor, as `op` is 'mul'"),
    (lambda: graph.spmm(G, "copy_lhs", "sum", ONES(5)), ValueError, "expected [3, ...], a row for each source node"),
    (lambda: graph.spmm(G, "copy_rhs", "sum", w=ONES(())), ValueError, "`w` has shape []; expected [4, ...]"),
    (lambda: graph.spmm(G, "copy_lhs", "sum", ONES(3).long()), TypeError, "`x` has dtype torch.int64"),
    (
        lambda: graph.spmm(G, "mul", "sum", ONES(3, 2, 8), ONES(4, 2)),
        ValueError,
        "broadcast, from the right, with [2, 8]",
    ),
    (lambda: graph.spmm(G, "mul", "sum", ONES(3), ONES(4).double()), TypeError, "`w` has dtype torch.float64"),
    (lambda: graph.spmm(G, "copy_lhs", "sum", ONES(3, device="meta")), ValueError, "is on cpu; expected meta"),
    (lambda: graph.sddmm(G, "dot", ONES(3, 2), ONES(5, 1)), ValueError, "expected a last dimension of 2"),
    (lambda: graph.sddmm(G, "add", ONES(3), ONES(3)), ValueError, "`rhs` has shape [3]; expected [5, ...]"),
    (lambda: graph.sddmm(G, "add", ONES(3), ONES(5), "src"), ValueError, "`lhs_target` is 'src'"),
    (lambda: graph.edge_softmax(G, ONES(5)), ValueError, "`logits` has shape [5]; expected [4, ...]"),
    (lambda: graph.edge_softmax(G, ONES(4), norm_by="u"), ValueError, "`norm_by` is 'u'"),
    (
        lambda: graph.segment_reduce(IDS, ONES(2)),
        IndexError,
        "`lengths` adds up to 1; expected a sum of 2, the rows of `values`",
    ),
    (lambda: graph.segment_softmax(torch.tensor([2, -1, 1]), ONES(2)), IndexError, "`lengths` holds -1 at position 1"),
    (lambda: graph.segment_reduce(torch.full((4,), 2**62), ONES(0)), IndexError, "expected lengths from 0 to 0"),
    (lambda: graph.segment_reduce(ONES(2), ONES(2)), TypeError, "`lengths` has dtype torch.float32"),
    (lambda: graph.reduce_by_degree(G, {"a": ONES(3)}, max), ValueError, "`messages['a']` has shape [3]"),
    (lambda: graph.reduce_by_degree(G, ONES(4), lambda _, box: box.sum()), ValueError, "`fn's result` has shape []"),
    (
        lambda: graph.reduce_by_degree(G.reverse(), ONES(4), lambda _, box: box),
        ValueError,
        "for degree 2; expected ([1],",
    ),
    (lambda: graph.coo_row_nnz(COO, 2), IndexError, "`rows` holds 2 at position 0; expected ids from 0 to 1"),
    (lambda: graph.coo_row_entries(COO, -1), IndexError, "graph.coo_row_entries: `rows` holds -1"),
    (lambda: graph.coo_slice_rows(COO, slice(1, 3)), IndexError, "expected 0 <= start <= stop <= 2"),
    (lambda: graph.coo_slice_rows(Coo(IDS, IDS, 1, 2), [0]), IndexError, "`row` holds 1 at position 1"),
    (lambda: graph.coo_sort(Coo(IDS, IDS[:1], 2, 2)), ValueError, "`col` has shape [1]; expected [2]"),
    (lambda: graph.coo_sort(G), TypeError, "`coo` has type Graph"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[message for *_, message in CASES])
def test_the_error_says_what_is_wrong(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()


@pytest.mark.parametrize("op", ["graph.spmm", "graph.sddmm", "graph.edge_softmax", "graph.in_edges"])
def test_an_op_checks_the_graph_tensors_that_it_is_handed(op):
    opdock.set_default("reference")  # a C++ kernel checks only the ids that it uses
    arguments = next(iter(samples(op, torch.float32, "cpu").values()))
    for name, ids in arguments.items():
        if torch.is_tensor(ids) and not ids.is_floating_point():
            with pytest.raises(IndexError, match=op):
                function_of(op)(**arguments | {name: ids + 1000})


@pytest.mark.parametrize("case", bad_graphs.CASES)
def test_kernels_make_unchecked_ids_nan(triton_backend, unchecked_indices, monkeypatch, case):
    monkeypatch.setattr(graph.ids, "check_ranges", lambda *args: None)
    case(triton_backend.device)
