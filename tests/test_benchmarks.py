"""The benchmark command runs. Its times are not judged here."""

import dataclasses
import json

import pytest
import torch

from benchmarks import cpu_graph, cpu_llm, gnn, graph, graph_data, harness, jobs, peers
from support.pages import ROOT


def test_the_rows_that_need_no_gpu(site, monkeypatch):
    monkeypatch.chdir(ROOT)
    (site.folder / "rows.json").write_text('{"Graphs": {"machine": {"device": "another"}, "results": []}}')
    result = site.python("-m", "benchmarks", "dispatch", "--json", site.folder / "rows.json")
    assert result.returncode == 0, result.stderr
    rows = json.loads((site.folder / "rows.json").read_text())["Host costs"]["results"]
    assert [row["name"] for row in rows] == ["dispatch of rms_norm", "dispatch of rope"]
    assert json.loads((site.folder / "rows.json").read_text())["Graphs"]["machine"] == {"device": "another"}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_the_graph_rows_agree_with_their_peers_on_a_tiny_graph():
    pytest.importorskip("torch_geometric")
    tiny = graph_data.Size("small", 60, 500)
    groups = graph.targets(tiny, "cpu"), gnn.full_batch(tiny, "cpu", peers=("stock",)), gnn.minibatches(tiny, "cpu", 4)
    rows = [row for group in groups for row in group]
    assert len(rows) == 9 and all(row.speedups for row in rows)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_graph_rows_agree_with_their_peers_on_a_tiny_graph(dtype):
    pytest.importorskip("torch_geometric")
    rows = list(cpu_graph.rows(dtype, graph_data.Size("small", 60, 500)))
    assert len(rows) == 5 and all(row.speedups for row in rows)


def test_the_cpu_transformer_rows_agree_with_aten_at_a_tiny_size():
    for workload in cpu_llm.workloads(torch.float32, rows=4, width=24, classes=40):
        without_compiling = dataclasses.replace(workload, peers={"aten": workload.peers["aten"]})
        (row,) = harness.by_name(without_compiling)[workload.name]()
        assert set(row.speedups) == {"aten"}
    (row,) = cpu_llm.smollm2(2, 8, num_hidden_layers=1, vocab_size=64)
    assert set(row.speedups) == {"stock"}


def test_a_peer_with_other_values_stops_a_graph_row():
    steps = {"opdock": lambda: [torch.ones(3)], "peer": lambda: [torch.zeros(3)]}
    with pytest.raises(AssertionError, match="peer differs from opdock"):
        graph_data.compare("row", steps, "cpu")


def test_one_wrong_index_among_many_is_an_error():
    indices = torch.arange(100_000)
    assert harness.relative_error([indices], [indices]) == 0
    assert harness.relative_error([indices.clamp(min=1)], [indices]) == 1


def shrunk(job):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "head_dim": 8}
    return dataclasses.replace(job, config=job.config | sizes | {"moe_intermediate_size": 8}, batch=(2, 8))


@pytest.mark.parametrize("job", jobs.FAMILIES, ids=lambda job: job.name)
@pytest.mark.thorough(only=r"Qwen")
def test_a_familys_contenders_agree_on_a_tiny_model(job):
    heads = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2} if "Deep" in job.name else {}
    (row,) = jobs.training(dataclasses.replace(job := shrunk(job), config=job.config | heads), "cpu")
    assert (set(row.speedups), row.unable) == ({"stock"}, {})


@pytest.mark.thorough(only="512|Llama|30B")
@pytest.mark.parametrize("job", jobs.TRAINING, ids=lambda job: job.name)
def test_a_training_jobs_contenders_agree_on_a_tiny_model(job):
    rows = list(jobs.training(shrunk(job), "cpu", "aot_eager"))
    assert [(set(row.speedups), row.unable) for row in rows] == [
        ({"stock", "compile by layer"}, {}),
        *[({"patched and eager", "compile by layer"}, {})] * job.also_compiled,
    ]


def test_generation_agrees_on_a_tiny_model():
    (row,) = jobs.generation(shrunk(jobs.GENERATION), "cpu", new_tokens=3)
    assert set(row.speedups) == {"stock"}


@pytest.mark.parametrize("scales", [(1.01, 1, 1), (1, 1, 0), (1, torch.nan, 1)])
def test_another_loss_or_a_lost_gradient_stops_a_job(scales):
    ours = torch.tensor(3.0), torch.ones(4), torch.ones(4)
    with pytest.raises(AssertionError, match="peer differs from opdock"):
        jobs.require_same_step("peer", tuple(x * scale for x, scale in zip(ours, scales, strict=True)), ours)


def test_a_peer_takes_part_only_where_it_is_installed():
    assert peers.optional("absent", "no_such_package.kernels:f") == {}
    assert peers.optional("present", "math:hypot", lambda f, x: f(x, 4))["present"](3) == 5
