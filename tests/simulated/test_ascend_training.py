"""Whole models train on the simulated Ascend NPU as they do on the CPU."""

import copy
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F

import opdock
from opdock import integrations
from opdock.runtime import caches, registry
from support import ascend
from support import megablocks as sdist

STEPS = 3


def trained(model, loss_of, device):
    """The losses of SGD, and how far it moved each parameter."""
    start, losses = copy.deepcopy(model.state_dict()), []
    model = model.to(device)
    for _ in range(STEPS):
        losses.append(loss := loss_of(model, device))
        with torch.no_grad():
            parameters = list(model.parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter -= 0.1 * gradient
    moves = {name: parameter.detach().cpu() - start[name] for name, parameter in model.named_parameters()}
    return [loss.item() for loss in losses], moves


@pytest.fixture
def trains_alike(simulator):
    """Returns the kernel of each op that ran."""
    ascend.become_ascend(simulator)

    def check(stock, ours, loss_of, strict=True):
        expected_losses, expected_moves = trained(stock, loss_of, "cpu")
        opdock.set_default("ascend", strict=strict)
        with ascend.only_what_ascend_runs_well(simulator), ascend.fused_calls(), opdock.record() as calls:
            losses, moves = trained(ours, loss_of, "npu")
        assert losses == pytest.approx(expected_losses, rel=1e-5) and losses[-1] < losses[0]
        for name, expected in expected_moves.items():
            assert (moves[name] - expected).norm() < 1e-3 * expected.norm(), name
        return {call.op: call.kernel for call in calls}

    return check


@pytest.mark.parametrize(
    ("family", "mlp"), [("Llama", {"llm.swiglu": "triton"}), ("Mixtral", {"moe.experts": "torch_npu"})]
)
def test_a_patched_transformer(trains_alike, family, mlp):
    from support.language_models import some_ids, stock_and_patched

    models = stock_and_patched(family, fused_loss=True, num_hidden_layers=1)
    ran = trains_alike(*models, lambda model, device: model(some_ids(device), labels=some_ids(device)).loss)
    shared = {"llm.rms_norm": "torch_npu", "llm.rope": "torch_npu", "llm.fused_linear_cross_entropy": "triton"}
    assert ran.items() >= (shared | mlp).items()


def test_without_triton_ascend_the_other_kernels_and_the_references_serve(trains_alike, monkeypatch, request):
    from support.language_models import some_ids, stock_and_patched

    plugin = next(plugin for plugin in registry.installed if plugin.name == "ascend")
    monkeypatch.setitem(plugin.absent, "triton", "triton-ascend is not installed")
    caches.invalidate()
    request.addfinalizer(caches.invalidate)
    models = stock_and_patched(fused_loss=True, num_hidden_layers=1)
    ran = trains_alike(*models, lambda model, on: model(some_ids(on), labels=some_ids(on)).loss, strict=False)
    assert (ran["llm.swiglu"], ran["llm.fused_linear_cross_entropy"]) == ("torch_npu", "reference")


@pytest.fixture(scope="module")
def megablocks(tmp_path_factory):
    with sdist.own_imports():
        sys.path.insert(0, str(sdist.source(tmp_path_factory.mktemp("sdist"))))
        integrations.megablocks.install(force=True)
        yield importlib.import_module("megablocks")


@pytest.mark.network
def test_megablocks_layers(trains_alike, megablocks):
    sizes = {"hidden_size": 16, "ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2, "moe_loss_weight": 0}
    plain = {"mlp_impl": "grouped", "fp16": False, "bias": False, "return_bias": False, "device": "cpu"}
    init = dict.fromkeys(["init_method", "output_layer_init_method"], lambda w: torch.nn.init.normal_(w, std=0.2))
    arguments = megablocks.Arguments(**sizes, **plain, **init)
    layers = torch.nn.Sequential(megablocks.dMoE(arguments), megablocks.MoE(arguments))
    x, y = torch.randn(2, 14, 1, 16)
    ran = trains_alike(layers, copy.deepcopy(layers), lambda model, on: (model(x.to(on)) - y.to(on)).square().mean())
    expected = {"moe.sort": "torch", "moe.histogram": "torch", "moe.grouped_mm": "torch_npu"}
    assert ran.items() >= (expected | dict.fromkeys(["moe.scatter", "moe.binned_gather"], "triton")).items()


def test_a_patched_gcn(trains_alike):
    from torch_geometric.nn import GCN

    stock, x, edges, labels = GCN(8, 16, 2, 3), torch.randn(12, 8), torch.randint(12, (2, 40)), torch.randint(3, (12,))
    patched = copy.deepcopy(stock)
    integrations.pyg.patch(patched)
    ran = trains_alike(stock, patched, lambda model, on: F.cross_entropy(model(x.to(on), edges.to(on)), labels.to(on)))
    assert ran["graph.spmm"] == "triton"
