"""A stored graph is checked when it loads."""

import copy
import io
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode

from opdock.ops.graph import Graph

EDGES = torch.tensor([[2, 0, 1, 0], [1, 1, 3, 2]], dtype=torch.int32)
GOOD = {"format": 1, "edges": EDGES, "num_nodes": (3, 4), "id_dtype": "int64"}
BAD = {
    "source too large": ({"edges": EDGES.index_fill(1, torch.tensor(1), 3)}, IndexError, "`src` holds 3 at position 1"),
    "destination too large": ({"edges": EDGES * torch.tensor([[1], [2]]).int()}, IndexError, "`dst` holds 6"),
    "negative id": ({"edges": EDGES - 1}, IndexError, "`src` holds -1"),
    "too few sources": ({"num_nodes": (2, 4)}, IndexError, "ids from 0 to 1"),
    "too few destinations": ({"num_nodes": (4, 3)}, IndexError, "`dst` holds 3"),
    "transposed": ({"edges": EDGES.T}, ValueError, r"has shape \[4, 2\]"),
    "flat": ({"edges": EDGES.flatten()}, ValueError, r"has shape \[8\]"),
    "floats": ({"edges": EDGES.float()}, TypeError, "float32"),
    "int64": ({"edges": EDGES.long()}, TypeError, "int64; expected int32"),
    "sparse": ({"edges": EDGES.to_sparse()}, TypeError, "layout"),
    "list": ({"edges": EDGES.tolist()}, TypeError, "has type list"),
    "one count": ({"num_nodes": 4}, ValueError, "`num_nodes` is 4"),
    "no counts": ({"num_nodes": None}, ValueError, "`num_nodes` is None"),
    "three counts": ({"num_nodes": (4, 4, 4)}, ValueError, "`num_nodes`"),
    "negative count": ({"num_nodes": (-1, 4), "edges": EDGES[:, :0]}, ValueError, "`num_nodes` is -1"),
    "huge count": ({"num_nodes": (3, 2**31)}, ValueError, "`num_nodes` is 2147483648"),
    "float count": ({"num_nodes": (3.0, 4)}, TypeError, "has type float"),
    "narrow ids": ({"id_dtype": "int8"}, ValueError, "id_dtype"),
    "sorted orders": ({"by_dst": EDGES}, ValueError, "by_dst"),
}


def saved(state, monkeypatch, **options):
    file = io.BytesIO()
    with monkeypatch.context() as changes:
        changes.setattr(Graph, "__getstate__", lambda self: state)
        torch.save(Graph.__new__(Graph), file, **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize(("change", "error", "words"), BAD.values(), ids=BAD)
def test_a_bad_state_does_not_load(change, error, words, monkeypatch):
    with pytest.raises(error, match=f"loading a Graph: .*{words}"):
        torch.load(saved(GOOD | change, monkeypatch))


@pytest.mark.parametrize("state", [[EDGES], *({k: v for k, v in GOOD.items() if k != key} for key in GOOD)])
def test_a_state_that_lacks_a_part_does_not_load(state, monkeypatch):
    monkeypatch.setattr(Graph, "__getstate__", lambda self: state)
    with pytest.raises((TypeError, ValueError), match="loading a Graph: the pickle"):
        pickle.loads(pickle.dumps(Graph.__new__(Graph)))


def test_torchs_format_that_fills_tensors_last_is_checked_at_first_use(monkeypatch):
    def load(state):
        with torch.inference_mode():
            file = saved(state, monkeypatch, _use_new_zipfile_serialization=False)
            return torch.load(file, weights_only=False)

    g, bad = load(GOOD), load(GOOD | {"num_nodes": (2, 4)})
    assert (g.in_degrees().tolist(), g.out_degrees().tolist()) == ([0, 2, 1, 1], [2, 1, 1])
    for _ in range(2):
        with pytest.raises(IndexError, match="loading a Graph: `src` holds 2"):
            bad.in_degrees()


def test_graphs_without_values_or_edges_load(monkeypatch):
    on_meta = torch.load(saved(GOOD, monkeypatch), map_location="meta")
    with FakeTensorMode():
        fake = copy.copy(Graph(torch.arange(4), torch.arange(4), (3, 4)))
    for g in (on_meta, copy.deepcopy(on_meta), fake):
        assert (g.num_src, g.num_dst, g.num_edges) == (3, 4, 4)
    assert pickle.loads(pickle.dumps(Graph(*EDGES[:, :0], 0))).num_edges == 0
