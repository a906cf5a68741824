"""Models that `kernels`, accelerate, peft or a quantiser has changed before `patch`, and what `patch` says."""

import copy
import functools
import logging
import re
from collections import Counter
from types import MethodType

import pytest
import torch
import transformers
from torch import nn

import opdock
from opdock.integrations.transformers import patch, unpatch
from opdock.integrations.transformers.lazy_tensor import LazyTensor
from opdock.runtime.base import environment
from support.language_models import reported, some_ids, stock_and_patched, tiny, unfused
from support.tiny_families import build

IDS = some_ids()
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
ON_THE_HOST = "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"


def step(model):
    with opdock.record() as calls:
        loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
    learnt = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return (loss, torch.autograd.grad(loss, learnt) if loss.requires_grad else ()), Counter(unfused(calls))


def assert_all_runs(model, report, expected):
    found, ops = step(model)
    assert ops == Counter(reported(report))
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.fixture
def hub(monkeypatch):
    """Local layers in the place of the Hub's, one for training and one for inference. It counts their calls."""
    pytest.importorskip("transformers", minversion="5.27")  # which applies them by default
    kernels = pytest.importorskip("kernels")
    llama, calls = transformers.models.llama.modeling_llama, Counter()

    def norm(self, hidden_states):
        return llama.LlamaRMSNorm.forward(self, hidden_states)

    def rotate(self, q, k, cos, sin, unsqueeze_dim=1):
        return tuple(x * cos[:, None] + llama.rotate_half(x) * sin[:, None] for x in (q, k))

    class Repository:
        def __init__(self, name, mode):
            self.name, self.mode = name, mode

        def load(self):
            def count():
                calls[self.name, self.mode] += 1

            forwards = {
                "RMSNorm": lambda self, x: count() or norm(self, x),
                "SiLU": lambda self, x: count() or x * x.sigmoid(),
                "rotary_pos_emb": lambda self, q, k, cos, sin, dim=1: count() or rotate(self, q, k, cos, sin),
            }
            return type(self.name, (nn.Module,), {"forward": forwards[self.name], "can_torch_compile": True})

    modes = {kernels.Mode.TRAINING: "training", kernels.Mode.INFERENCE: "inference"}
    mapping = {
        name: {"cpu": {mode: Repository(name, label) for mode, label in modes.items()}}
        for name in ("RMSNorm", "SiLU", "rotary_pos_emb")
    }
    monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel_mapping_transformers", lambda: mapping)
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield calls


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@pytest.mark.parametrize("offload", [False, True])
def test_layers_from_the_hub_are_taken_over_and_given_back(hub, tmp_path, family, offload):
    stock = tiny(family)
    stock.save_pretrained(tmp_path)
    devices = {"model.layers.1": "disk"} | dict.fromkeys(["model.layers.0", *ON_THE_HOST], "cpu")
    options = {"device_map": devices, "offload_folder": tmp_path / "offload"} if offload else {}
    model = type(stock).from_pretrained(tmp_path, **options).requires_grad_(not offload)
    expected, _ = step(stock.requires_grad_(not offload))

    def assert_on_the_hubs(mode):
        hub.clear()
        assert not step(model)[1]
        assert hub.keys() == {(name, mode) for name in ("RMSNorm", "SiLU", "rotary_pos_emb")}
        assert hub["RMSNorm", mode] == 5
        hub.clear()

    assert_on_the_hubs("inference")
    report = patch(model, strict=True, fused_loss=True)
    for training in (False, True, False, True):
        assert_all_runs(model.train(training), report, expected)
    assert not hub and {entry.kind for entry in report.skipped} <= {"residual add"}
    unpatch(model)
    assert_on_the_hubs("training")
    patch(model)
    model.use_kernels = False
    assert_all_runs(model, report, expected)
    unpatch(model)
    assert not step(model)[1] and not hub


def test_such_a_model_compiles_and_copies(hub, fresh_compiler):
    model = tiny(num_hidden_layers=1)
    expected, _ = step(model)
    model.set_use_kernels(True)
    report = patch(model, strict=True)
    assert_all_runs(torch.compile(model, fullgraph=True, backend="eager"), report, expected)
    assert_all_runs(copy.deepcopy(model).eval(), report, expected)
    model.model.layers[0].mlp.act_fn.forward = torch.relu  # `kernels` still has its note on the module
    with pytest.raises(opdock.FallbackError, match="another forward"):
        step(model)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_whose_weights_are_all_offloaded(tmp_path, tied):
    stock = tiny("Mixtral", tie_word_embeddings=tied).eval()
    stock.save_pretrained(tmp_path)
    devices = (
        {"model": "disk", "lm_head": "disk"}
        if not tied
        else dict.fromkeys(ON_THE_HOST, "cpu") | {"model.layers": "disk"}
    )
    model = type(stock).from_pretrained(tmp_path, device_map=devices, offload_folder=tmp_path / "offload")
    assert model.model.layers[0].input_layernorm.weight.is_meta and model.lm_head.weight.is_meta != tied
    report = patch(model, strict=True, fused_loss=True)
    with torch.no_grad():
        assert_all_runs(model, report, step(stock)[0])
        output = model(IDS, labels=IDS)
        assert isinstance(output.logits, LazyTensor) and output.logits.is_unread
        torch.testing.assert_close(output.logits, stock(IDS).logits, **CLOSE)
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(IDS, **options), stock.generate(IDS, **options))
        unpatch(model)
        assert_all_runs(model, type(report)((), ()), step(stock)[0])
    assert len(reported(report)) == 11


@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks_that_place_a_model_in_training(when):
    hooks = pytest.importorskip("accelerate.hooks")
    model = tiny()
    expected, report = step(model)[0], patch(model) if when == "after" else None
    hooks.attach_execution_device_hook(model, "cpu")
    assert_all_runs(model, report := report or patch(model, strict=True), expected)
    assert_all_runs(copy.deepcopy(model), report, expected)
    hooks.remove_hook_from_submodules(model)
    assert_all_runs(model, report, expected)
    unpatch(model)
    assert not step(model)[1] and not any("forward" in vars(entry) for entry in model.model.layers[0].children())


def test_a_users_own_wrapper_still_runs():
    stock, model = stock_and_patched()
    unpatch(model)
    for each in (stock, model):
        each.model.norm.forward = (lambda own: lambda x: 2 * own(x))(each.model.norm.forward)
    assert_all_runs(model, patch(model, strict=True), step(stock)[0])
    unpatch(model)
    assert not step(model)[1]


def test_a_wrapper_that_only_has_its_name_is_reported():
    norm = (model := tiny()).model.norm
    norm.forward = functools.wraps(norm.forward)(lambda x: x)
    assert [entry.path for entry in patch(model).skipped] == ["model", "model.norm"]


def test_unpatching_a_copy_of_a_prepared_model_leaves_the_original_patched():
    model = tiny()
    model.forward = MethodType(torch.autocast("cpu", enabled=False)(type(model).forward), model)  # as accelerate does
    expected, report = step(model)[0], patch(model, strict=True)
    unpatch(twin := copy.deepcopy(model))
    assert_all_runs(model, report, expected)
    assert not step(twin)[1]


def test_an_edit_through_a_patched_modules_class_outlives_unpatch(monkeypatch):
    model = stock_and_patched()[1]
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x * self.weight)
    expected, _ = step(model)
    unpatch(model)
    torch.testing.assert_close(step(model), (expected, {}), **CLOSE)


def test_the_report_lists_what_an_earlier_call_replaced():
    model = tiny()
    assert patch(model) == patch(model, exclude="rope")


def test_a_peft_model():
    peft = pytest.importorskip("peft")
    options = {"target_modules": "all-linear", "modules_to_save": ["norm"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny("Qwen3"), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    expected, report = step(model)[0], patch(model, strict=True, fused_loss=True)
    found, ops = step(model)
    torch.testing.assert_close(found, expected, **CLOSE)
    assert ops.keys() == set(reported(report)) and len(ops) == 6 and ops["llm.rms_norm"] == 9


class Int8Linear(nn.Linear):
    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.scale = linear.weight.detach().abs().amax(1, keepdim=True) / 127
        self.weight = nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.scale)


def test_quantised_layers_run_between_the_ops():
    model = tiny()
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, Int8Linear(child))
    expected, report = step(model)[0], patch(model, strict=True)
    assert [(entry.kind, "Int8Linear" in entry.reason) for entry in report.skipped] == [("loss", True)]
    assert_all_runs(model, report, expected)


def test_the_report_is_grouped_by_kind():
    model = tiny(num_hidden_layers=3)
    model.model.layers[0].mlp.act_fn = model.model.layers[1].mlp.act_fn = nn.ReLU()
    lines = [" ".join(line.split()) for line in str(patch(model)).splitlines()]
    assert {"norm | 7 of 7 | llm.rms_norm", "gated MLP | 1 of 3 | llm.swiglu"} < {*lines}
    assert lines[8:] == ["kept 2 LlamaMLP: no op has its activation, ReLU"]


def test_it_says_when_little_was_replaced():
    assert "Little was replaced: no norm" in str(patch(build("GPT2LMHeadModel")))
    assert "Little was replaced: 2 of 9" in str(patch(tiny(), include="rope"))


@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.Linear(2, 2)), lambda: build("BartForCausalLM")])
def test_replacing_nothing_warns(make):
    with pytest.warns(UserWarning, match="(?s)replaced nothing.*kept 1 "):
        assert "Nothing was replaced" in str(patch(make()))
    with pytest.raises(ValueError, match="strict is set"):
        patch(make(), strict=True)


FALLBACKS = {
    "LlamaMLP.*has a hook": lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *args: None),
    "LlamaRMSNorm.*has changed": lambda model: setattr(model.model.norm, "variance_epsilon", torch.tensor(0.1)),
    "LlamaAttention.*need a gradient": lambda model: model.model.rotary_emb.register_forward_hook(
        lambda module, args, tables: tuple(table.clone().requires_grad_() for table in tables)
    ),
}


@pytest.mark.parametrize("message", FALLBACKS)
def test_running_the_stock_code_is_logged_once_and_raises_under_strict(monkeypatch, caplog, message):
    monkeypatch.setattr(environment, "_warned", set())
    model = stock_and_patched()[1]
    FALLBACKS[message](model)
    with caplog.at_level(logging.WARNING, "opdock"):
        step(model), step(model)
    (line,) = caplog.messages
    assert re.search(message, line)
    with pytest.raises(opdock.FallbackError, match=message), opdock.use("reference", strict=True):
        step(model)
    patch(model := tiny(), strict=True)
    FALLBACKS[message](model := copy.deepcopy(model))
    with pytest.raises(opdock.FallbackError, match=message):
        step(model)


def test_so_it_is_when_compiled(monkeypatch, caplog, fresh_compiler):
    monkeypatch.setattr(environment, "_warned", set())
    model = stock_and_patched(num_hidden_layers=1)[1]
    FALLBACKS["LlamaMLP.*has a hook"](model)
    mlp, x = model.model.layers[0].mlp, torch.ones(1, 64)
    with caplog.at_level(logging.WARNING, "opdock"):
        torch.compile(mlp, fullgraph=True, backend="eager")(x)
    assert ["LlamaMLP" in line for line in caplog.messages] == [True]
    with pytest.raises(opdock.FallbackError, match="has a hook"), opdock.use("reference", strict=True):
        torch.compile(mlp, backend="eager")(x)


@pytest.mark.parametrize("setting", ["auto", True])
def test_the_loss_raises_only_if_it_must_always_be_fused(setting):
    patch(model := tiny(), strict=True, fused_loss=setting)
    model.lm_head.register_forward_hook(lambda *args: None)
    model(IDS)  # without labels there is no loss to fuse
    if setting is True:
        with pytest.raises(opdock.FallbackError, match="its head has a hook"):
            step(model)
    else:
        assert "llm.fused_linear_cross_entropy" not in step(model)[1]
