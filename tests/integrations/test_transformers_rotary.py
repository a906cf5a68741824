"""Patched models against stock, with rotary tables in which every column is different."""

import sys

import pytest
import torch

import opdock
from opdock.integrations.transformers import patch
from support.language_models import DENSE, some_ids, stock_and_patched, tiny

_FEW_EXPERTS = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {family: {} for family in (*DENSE, "Mixtral", "Qwen2VL", "Llama4")} | {
    "Qwen3Moe": _FEW_EXPERTS | {"moe_intermediate_size": 16},
    "GptOss": _FEW_EXPERTS,
}


def scale_columns(module, inputs, tables):
    def scaled(table):
        return table * torch.linspace(0.5, 2, table.shape[-1], device=table.device)

    return scaled(tables) if torch.is_tensor(tables) else tuple(map(scaled, tables))


def hooked(family, device):
    models = stock_and_patched(family, device, **FAMILIES[family])
    for model in models:
        (rotary,) = (module for name, module in model.named_modules() if name.endswith("model.rotary_emb"))
        rotary.register_forward_hook(scale_columns)
    return models


def step(model, ids):
    logits = model(ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1).flatten()).backward()
    return logits, [parameter.grad for parameter in model.parameters()]


def assert_same_step(stock, patched, backend):
    ids = some_ids(backend.device)
    with opdock.record() as calls:
        found = step(patched, ids)
    torch.testing.assert_close(found, step(stock, ids), rtol=1e-4, atol=1e-5)
    assert {call.plugin for call in calls if call.op.endswith("rope")} == {backend.plugin}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hook_that_scales_each_column(backend, family):
    assert_same_step(*hooked(family, backend.device), backend)


def test_a_hook_that_scales_each_column_when_compiled(backend, fresh_compiler):
    stock, patched = hooked("Llama", backend.device)
    assert_same_step(stock, torch.compile(patched, fullgraph=True, backend="aot_eager"), backend)


def test_a_function_that_reads_half_of_each_table_is_left_in_place(monkeypatch):
    model = tiny()
    source = sys.modules[type(model).__module__]
    usual = source.apply_rotary_pos_emb

    def first_halves(q, k, *tables):
        return usual(q, k, *(table.chunk(2, -1)[0].repeat(1, 1, 2) for table in tables))

    monkeypatch.setattr(source, "apply_rotary_pos_emb", first_halves)
    assert (
        "apply_rotary_pos_emb"
        in {entry.path: entry.reason for entry in patch(model).skipped}["model.layers.0.self_attn"]
    )
