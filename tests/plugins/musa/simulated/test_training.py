"""Whole models train on the simulated musa as they do on the CPU."""

import pytest

import opdock
from plugins.musa import helpers
from support import training


def kernels_that_train(simulator, stock, patched, loss_of, *, strict):
    expected, syncs = training.trained(stock, loss_of, "cpu"), simulator.device_syncs
    with opdock.use("musa", strict=strict), opdock.record() as calls:
        training.assert_trained_alike(training.trained(patched, loss_of, "musa"), expected)
    assert simulator.device_syncs == syncs
    return {call.op: call.kernel for call in calls}


@pytest.mark.parametrize(("family", "mlp"), [("Llama", "llm.gated_mlp"), ("Mixtral", "moe.experts")])
def test_a_patched_transformer(simulator, family, mlp):
    helpers.become_musa(simulator)
    ran = kernels_that_train(simulator, *training.transformer(family), strict=True)
    assert {ran[op] for op in ("llm.rms_norm", "llm.rope", mlp, "llm.fused_linear_cross_entropy")} == {"triton"}


def test_a_patched_gcn(simulator):
    helpers.become_musa(simulator)
    assert kernels_that_train(simulator, *training.gcn(), strict=True)["graph.spmm"] == "triton"


def test_without_musas_triton_the_fused_ops_and_the_references_train_both(simulator, monkeypatch):
    mixtral, gcn = training.transformer("Mixtral"), training.gcn()  # their libraries look for torch_musa when imported
    helpers.pose_as_torch_musa(simulator, monkeypatch)
    ran = kernels_that_train(simulator, *mixtral, strict=False) | kernels_that_train(simulator, *gcn, strict=False)
    assert [ran[op] for op in ("llm.rms_norm", "moe.experts", "graph.spmm")] == ["rms_norm", "reference", "reference"]
