"""Whole models train on the simulated Ascend NPU as they do on the CPU."""

import copy
import importlib
import sys

import pytest
import torch

import opdock
from opdock import integrations
from opdock.runtime.base import caches
from opdock.runtime.plugins import registry
from plugins.ascend import helpers
from support import megablocks as sdist
from support import training


@pytest.fixture
def trains_alike(simulator):
    """Returns the kernel of each op that ran."""
    helpers.become_ascend(simulator)

    def check(stock, ours, loss_of, strict=True):
        expected = training.trained(stock, loss_of, "cpu")
        opdock.set_default("ascend", strict=strict)
        with helpers.only_what_ascend_runs_well(simulator), helpers.fused_calls(), opdock.record() as calls:
            found = training.trained(ours, loss_of, "npu")
        training.assert_trained_alike(found, expected)
        return {call.op: call.kernel for call in calls}

    return check


@pytest.mark.parametrize(
    ("family", "mlp"), [("Llama", {"llm.swiglu": "triton"}), ("Mixtral", {"moe.experts": "torch_npu"})]
)
def test_a_patched_transformer(trains_alike, family, mlp):
    ran = trains_alike(*training.transformer(family))
    shared = {"llm.rms_norm": "triton", "llm.rope": "triton", "llm.fused_linear_cross_entropy": "triton"}
    assert ran.items() >= (shared | mlp).items()


def test_without_triton_ascend_the_other_kernels_and_the_references_serve(trains_alike, monkeypatch, request):
    plugin = next(plugin for plugin in registry.installed if plugin.name == "ascend")
    monkeypatch.setitem(plugin.absent, "triton", "triton-ascend is not installed")
    caches.invalidate()
    request.addfinalizer(caches.invalidate)
    ran = trains_alike(*training.transformer(), strict=False)
    assert (ran["llm.swiglu"], ran["llm.fused_linear_cross_entropy"]) == ("torch_npu", "reference")
    assert ran["llm.rms_norm"] == ran["llm.rope"] == "torch_npu"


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
    assert trains_alike(*training.gcn())["graph.spmm"] == "triton"
