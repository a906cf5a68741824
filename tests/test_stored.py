"""Files that an earlier release stored, by stored/write.py. Every later release must load them and agree."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import opdock
from opdock.ops import graph
from opdock.runtime.plugins.manifest import read_manifest

FOLDER = Path(__file__).parent / "stored" / "e56b9a9"
SRC, DST = torch.tensor([2, 0, 1, 0, 4, 3, 3]), torch.tensor([1, 1, 2, 2, 0, 3, 1])
FUSED = "llm.fused_linear_cross_entropy"
needs_writers_torch = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch 2.13 wrote the file, and an older one need not read it"
)


def values(name):
    """The inputs, and the results of plain PyTorch or of the stock model."""
    return torch.load(FOLDER / "values.pt")[name]


def exported(name):
    return torch.export.load(FOLDER / f"{name}.pt2").module()


def ops_of(calls):
    return {call.op for call in calls}


@needs_writers_torch
@pytest.mark.parametrize(
    ("load", "sizes", "dtype"),
    [
        (lambda: pickle.loads((FOLDER / "graph.pickle").read_bytes()), (5, 5), torch.int64),
        (lambda: torch.load(FOLDER / "graph.pt", weights_only=True), (6, 4), torch.int32),
    ],
    ids=["pickled", "saved"],
)
def test_a_graph(load, sizes, dtype):
    g, x = load(), torch.randn(sizes[0], 3)
    assert (g.num_src, g.num_dst) == sizes
    torch.testing.assert_close(g.edges(), (SRC.to(dtype), DST.to(dtype)))
    torch.testing.assert_close(graph.spmm(g, "copy_lhs", "sum", x), torch.zeros(sizes[1], 3).index_add(0, DST, x[SRC]))


@needs_writers_torch
@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("llm", "embedding rms_norm rope swiglu cross_entropy fused_linear_cross_entropy tvd"),
        ("moe", "route gather grouped_mm scatter experts"),
        ("graph", "sddmm edge_softmax spmm segment_reduce"),
    ],
    ids=["llm", "moe", "graph"],
)
def test_an_exported_program(family, ops):
    args, expected = values(family)
    with opdock.record() as calls:
        found = exported(family)(*([graph.Graph(SRC, DST, 5)] if family == "graph" else []), *args)
    torch.testing.assert_close(found, expected)
    assert ops_of(calls) >= {f"{family}.{op}" for op in ops.split()}


@needs_writers_torch
def test_an_exported_tvd_trains():
    (ids, table, scale, cos, sin, teacher), expected = values("llm")
    with opdock.record() as calls:
        found = exported("llm")(ids, table.requires_grad_(), scale, cos, sin, teacher)[-1]
    x = F.rms_norm(table[ids], scale.shape, scale, 1e-6)
    q, k = (t * cos[0] + torch.cat([-t[:, 4:], t[:, :4]], 1) * sin[0] for t in (x, x.flip(0)))
    plain = F.l1_loss((F.silu(q) * k @ table.T).softmax(-1), teacher, reduction="sum") / (2 * len(ids))
    assert "llm.tvd" in ops_of(calls)
    torch.testing.assert_close([found, plain], [expected[-1]] * 2)
    torch.testing.assert_close(torch.autograd.grad(found, table), torch.autograd.grad(plain, table))


@needs_writers_torch
def test_an_exported_pyg_model():
    args, expected = values("pyg")
    with opdock.record() as calls:
        torch.testing.assert_close(exported("pyg")(*args), expected)
    assert "graph.spmm" in ops_of(calls)


@needs_writers_torch
def test_a_pickled_pyg_model():
    pytest.importorskip("torch_geometric")
    (x, edge_index), expected = values("pyg")
    for layer in torch.load(FOLDER / "pyg.pt", weights_only=False):
        with opdock.use("reference"), opdock.record() as calls:  # on so small a graph, PyG's code would run
            x = layer(x, edge_index)
        assert ops_of(calls) & {"graph.spmm", "graph.gat_attention", "graph.gatv2_attention"}
    torch.testing.assert_close(x, expected)


@needs_writers_torch
@pytest.mark.parametrize("form", ["pickled", "exported"])
def test_a_llama_trains(form):
    pytest.importorskip("transformers", minversion="5.27")  # which wrote it
    pytest.importorskip("transformers.modeling_outputs")  # the class that the program returns
    ids, expected = values("llama")
    model = exported("llama") if form == "exported" else torch.load(FOLDER / "llama.pt", weights_only=False)
    with opdock.record() as calls:
        out = model(ids, labels=ids.clone(), use_cache=False)
    assert ops_of(calls) >= {FUSED, "llm.rope", "llm.swiglu", "llm.rms_norm"}
    if form == "pickled":
        torch.testing.assert_close(out.logits.log_softmax(-1), expected["logits"].log_softmax(-1))
    out.loss.backward()
    torch.testing.assert_close(out.loss, expected["loss"])
    torch.testing.assert_close({name: p.grad for name, p in model.named_parameters()}, expected["gradients"])


@needs_writers_torch
def test_ops_a_routing_and_a_matrix():
    named, routing, coo = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert len(named) == 40
    for name, value in named.items():
        family, _, member = name.partition(".")
        assert value is getattr(getattr(opdock.ops, family), member)
        assert pickle.loads(pickle.dumps(value)) is value and value.__module__ == f"opdock.ops.{family}"
    assert (type(routing), routing.bins.tolist()) == (opdock.ops.moe.Routing, [1, 4, 6, 7])
    assert graph.coo_row_nnz(coo, [0, 1, 3]).tolist() == [2, 1, 2]


def test_a_manifest():
    manifest = read_manifest(FOLDER / "opdock.toml")
    entries = {(entry.op, entry.name): entry for entry in manifest.entries}
    assert (manifest.device_type, manifest.notes, len(entries)) == ("musa", (), 34)
    assert manifest.chips["mp_31"]["warp_size"] == 32
    assert entries["graph.spmm", "triton"].priority == 10
    fused = entries["llm.rms_norm", "rms_norm"]
    assert (fused.dtypes, fused.evidence) == ((torch.float32, torch.float16, torch.bfloat16), "simulated")
    assert (fused.requires, fused.limits) == ({"contiguous": True, "non_empty": True}, {"max_elements": 2**31 - 1})


LOAD = """
import pathlib, sys, torch, opdock

def run_fresh(name, op):
    args, kwargs, expected = torch.load(f"{sys.argv[2]}/{name}.pt")
    with opdock.record() as calls:
        found = torch.export.load(f"{sys.argv[2]}/{name}.pt2").module()(*args, **kwargs)
    torch.testing.assert_close(getattr(found, "loss", found), expected)
    assert op in {call.op for call in calls}

programs = {name: torch.export.load(f"{sys.argv[1]}/{name}.pt2") for name in ("llm", "moe", "graph", "pyg")}
args, expected = torch.load(f"{sys.argv[1]}/values.pt")["pyg"]
torch.testing.assert_close(programs["pyg"].module()(*args), expected)
if pathlib.Path(sys.argv[2], "pyg.pt2").exists():
    run_fresh("pyg", "graph.spmm")
assert not {"torch_geometric", "transformers"} & sys.modules.keys()
import transformers.modeling_outputs  # the class that it returns, as for a stock model
torch.export.load(f"{sys.argv[1]}/llama.pt2")
run_fresh("llama", "llm.fused_linear_cross_entropy")
assert "opdock.integrations.transformers" not in sys.modules
"""


def export_afresh(folder):
    """Patched models as this release exports them, each with its inputs and the stock model's result."""
    from support.language_models import some_ids, stock_and_patched

    def write(name, patched, args, kwargs, expected, *, strict):
        torch.export.save(torch.export.export(patched, args, kwargs, strict=strict), folder / f"{name}.pt2")
        torch.save((args, kwargs, expected), folder / f"{name}.pt")

    (stock, patched), ids = stock_and_patched(num_hidden_layers=1), some_ids()
    options = {"labels": ids.clone(), "use_cache": False}
    write("llama", patched, (ids,), options, stock(ids, **options).loss, strict=False)
    try:
        from support import pyg
    except ImportError:  # PyG does not import on every torch
        return
    (stock, patched), args = pyg.twins(pyg.LAYERS["sage"]()), (pyg.floats(pyg.NODES, pyg.WIDTH), pyg.edges())
    write("pyg", patched, args, {}, stock(*args), strict=True)  # otherwise it would record PyG's own code


@needs_writers_torch
def test_stored_and_fresh_programs_load_after_importing_opdock_alone(tmp_path):
    export_afresh(tmp_path)
    subprocess.run([sys.executable, "-c", LOAD, FOLDER, tmp_path], check=True)
