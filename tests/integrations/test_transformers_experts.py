"""Patched mixture-of-experts models against stock transformers."""

import copy
import functools
import inspect
import io
import subprocess
import sys
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize

import opdock
from opdock.integrations.transformers import patch, unpatch
from support.language_models import reported, unfused

FAMILIES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 24, "mlp_only_layers": [1], "head_dim": 16},
    "GptOss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 4},
}
ENDS = {"llm.embedding": 1, "llm.fused_linear_cross_entropy": 1}
OPS = {
    "Mixtral": ENDS | {"llm.rms_norm": 5, "llm.rope": 2, "moe.experts": 2},
    "Qwen3Moe": ENDS | {"llm.rms_norm": 9, "llm.rope": 2, "moe.experts": 1, "llm.swiglu": 1},
    "GptOss": ENDS | {"llm.rms_norm": 5, "llm.rope": 2, "moe.experts": 2},
}
PATH = "model.layers.0.mlp.experts"
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def tiny(family, device="cpu", **overrides):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options = sizes | tokens | {"num_hidden_layers": 2, "num_experts_per_tok": 2, "initializer_range": 0.1}
    config = getattr(transformers, f"{family}Config")(**options | FAMILIES[family] | overrides)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "bias" in name:  # at their initial values, ignoring them would pass
                parameter.add_(0.2 * torch.randn_like(parameter))
    if family == "GptOss":
        for layer in model.model.layers:
            layer.mlp.experts.alpha, layer.mlp.experts.limit = 1.3, 0.6  # low enough to clamp
    return model.to(device)


def stock_and_patched(family, device="cpu", **overrides):
    stock = tiny(family, device, **overrides)
    patched = copy.deepcopy(stock)
    assert not patch(patched).skipped
    return stock, patched


def some_ids(device="cpu"):
    return torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)


def step(model, device="cpu"):
    """Everything that one training step computes, and the calls of opdock's ops."""
    ids = some_ids(device)
    with opdock.record() as calls:
        output = model(ids, labels=ids, output_router_logits=True, use_cache=False)
    output.loss.backward()
    gradients = {name.removeprefix("_orig_mod."): value.grad for name, value in model.named_parameters()}
    return {"logits": model(ids).logits, "loss": output.loss, "aux_loss": output.aux_loss} | gradients, calls


def assert_same_step(stock, patched, device="cpu"):
    (theirs, _), (ours, calls) = step(stock, device), step(patched, device)
    torch.testing.assert_close(ours, theirs, **CLOSE)
    return calls


def experts_run(calls):
    return sum(call.op == "moe.experts" for call in calls)


def choices(device="cpu"):
    generator = torch.Generator().manual_seed(2)
    x, scores = torch.randn(13, 32, generator=generator), torch.rand(13, 4, generator=generator)
    weights, ids = scores.topk(2)
    return x.to(device), ids.to(device), weights.to(device)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_losses_and_gradients_match_stock(backend, family):
    stock, patched = stock_and_patched(family, backend.device)
    calls = assert_same_step(stock, patched, backend.device)
    assert Counter(unfused(calls)) == OPS[family]
    assert {call.plugin for call in calls if call.op != "llm.multi_linear"} == {backend.plugin}
    assert all(parameter.grad.any() for parameter in patched.model.layers[0].mlp.parameters())


def test_tanh_gelu_experts_match_stock():
    assert experts_run(assert_same_step(*stock_and_patched("Mixtral", hidden_act="gelu_pytorch_tanh"))) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_compiles_whole(fresh_compiler, family):
    stock, patched = stock_and_patched(family, num_hidden_layers=1)
    compiled, results = torch.compile(patched, fullgraph=True, backend="aot_eager"), []
    with opdock.record() as calls:
        for model in (stock, compiled):
            logits = model(some_ids(), use_cache=False).logits
            results.append((logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))))
    torch.testing.assert_close(*results, **CLOSE)
    assert experts_run(calls) == 1


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_experts_export_as_the_op(family):
    stock, patched = (model.get_submodule(PATH) for model in stock_and_patched(family))
    exported = torch.export.export(patched, choices(), strict=False).module()
    with opdock.record() as calls:
        torch.testing.assert_close(exported(*choices()), stock(*choices()), **CLOSE)
    assert experts_run(calls) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_matches_stock(family):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    stock, patched = (model.eval().generate(some_ids(), **options) for model in stock_and_patched(family))
    assert torch.equal(stock, patched)


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_half_precision_keeps_stock_dtypes_and_accuracy(backend, family, precision):
    """The routing is given, as rounding may flip a choice. The router's weights stay fp32."""
    stock, patched = (model.get_submodule(PATH) for model in stock_and_patched(family, backend.device))
    stock.config._experts_implementation = "eager"  # the others ignore autocast
    x, ids, weights = choices(backend.device)

    def run(module, dtype, autocast):
        inputs = x.to(dtype).requires_grad_(), weights.clone().requires_grad_()
        with torch.autocast(backend.device, torch.bfloat16, enabled=autocast):
            out = module.to(dtype)(inputs[0], ids, inputs[1])
        return out, *torch.autograd.grad(out.float().square().sum(), [*inputs, *module.parameters()])

    if family == "GptOss":
        stock.limit = patched.limit = 7.0  # a value that rounds across the limit would swamp every other error
    exact = run(stock, torch.float32, False)
    setting = (torch.float32, True) if precision == "autocast" else (torch.bfloat16, False)
    with opdock.record() as calls:
        theirs, ours = run(stock, *setting), run(patched, *setting)
    assert experts_run(calls) == 1
    assert [tensor.dtype for tensor in ours] == [tensor.dtype for tensor in theirs]
    # The op rounds where stock does in bf16. Under autocast, GPT-OSS's fp32 biases spare stock some of that.
    for mine, rounded, truth in zip(ours, run(stock, torch.bfloat16, False), exact, strict=True):
        assert (mine - truth).norm() < 2 * (rounded - truth).norm()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("body", [torch.float32, torch.bfloat16])
def test_hidden_states_have_stock_dtypes_under_autocast(family, body):
    dtypes = []
    for model in stock_and_patched(family):
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(torch.float32 if "norm" in name else body)
        with torch.autocast("cpu", torch.bfloat16):
            output = model(some_ids(), output_hidden_states=True)
        dtypes.append([tensor.dtype for tensor in (output.logits, *output.hidden_states)])
    assert dtypes[0] == dtypes[1]


def test_the_gpt_oss_norm_rounds_once():
    stock, patched = (model.model.norm.bfloat16() for model in stock_and_patched("GptOss"))
    x = torch.randn(64, 32).bfloat16()
    assert (patched(x) != stock(x)).float().mean() < 0.01  # rounding twice changes about a quarter


def test_gpt_oss_weights_are_not_copied():
    experts, saved = stock_and_patched("GptOss")[1].get_submodule(PATH), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        experts(*choices())
    assert {t.data_ptr() for t in saved if t.ndim == 3} == {p.data_ptr() for p in experts.parameters() if p.ndim == 3}


def test_the_id_of_another_ranks_expert_adds_nothing():
    stock, patched = (model.get_submodule(PATH) for model in stock_and_patched("Mixtral"))
    x, ids, weights = choices()
    expected = stock(x, ids, weights * (ids != 3))
    torch.testing.assert_close(patched(x, top_k_index=ids + (ids == 3), top_k_weights=weights), expected, **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_that_model_changes_and_unpatch_restores_it(family):
    model, bystander = tiny(family), tiny(family)
    sources = sys.modules[type(model).__module__], transformers.integrations.moe

    def facts():
        modules = [(type(m).__name__, inspect.signature(m.forward)) for m in model.modules()]
        implementations = list(sources[1].ALL_EXPERTS_FUNCTIONS), model.config._experts_implementation
        scopes = [dict(vars(source)) for source in sources]
        return modules, list(model.state_dict()), model.config.to_json_string(), implementations, scopes

    classes, before = [type(module) for module in model.modules()], facts()
    report = patch(model)
    assert facts() == before
    assert (Counter(reported(report)), report.skipped) == (OPS[family], ())
    assert patch(model) == report
    assert step(bystander)[1] == []
    unpatch(model)
    assert [type(module) for module in model.modules()] == classes


def through_pickle(model):
    stored = io.BytesIO()
    torch.save(model, stored)
    stored.seek(0)
    return torch.load(stored, weights_only=False)


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
def test_a_copy_stays_patched_and_uses_its_own_weights(family, clone):
    stock, patched = stock_and_patched(family)
    twin = clone(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert Counter(unfused(assert_same_step(stock, twin))) == OPS[family]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_op_is_one_of_transformers_implementations(fresh_compiler, family, compiled):
    stock = tiny(family, num_hidden_layers=1, experts_implementation="eager")
    model = tiny(family, num_hidden_layers=1, experts_implementation="opdock")
    model.load_state_dict(stock.state_dict())
    if compiled:
        model.get_submodule(PATH).compile(fullgraph=bool(torch.__version__ >= "2.13"), backend="eager")
    with opdock.use("reference", strict=True):
        assert [call.op for call in assert_same_step(stock, model)] == ["moe.experts"]
    for each in (stock, model):
        each.zero_grad()
        each.get_submodule(PATH)._apply_gate = lambda hidden: hidden[..., ::2].tanh()
    stock.set_experts_implementation("grouped_mm")
    assert not assert_same_step(stock, model)


@pytest.mark.parametrize("imports", ["opdock, transformers", "transformers.integrations.moe, opdock"])
def test_it_is_one_whichever_is_imported_first(imports):
    script = f"""
import sys, {imports}
assert ("transformers.integrations.moe" in sys.modules) == {"moe" in imports}
from transformers.integrations import moe
assert "opdock" in moe.ALL_EXPERTS_FUNCTIONS and type(moe.__loader__) is type(opdock.__loader__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_experts_can_be_picked_by_name():
    model = tiny("Qwen3Moe")
    patch(model, include="experts", strict=True)
    assert [call.op for call in step(model)[1]] == ["moe.experts"]


def test_a_dense_family_ignores_a_users_own_experts():
    config = transformers.LlamaConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=1, vocab_size=9)
    model = transformers.LlamaModel(config)
    model.extra = type("MyExperts", (nn.Module,), {})()
    assert patch(model, strict=True).skipped == ()


class Doubled(torch.Tensor):
    """Stands for a quantised or sharded tensor: its memory does not hold its values."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.Tensor.__getitem__ else result


def other_activation(experts, monkeypatch):
    experts.act_fn = nn.ReLU()
    return "ReLU"


def instance_gate(experts, monkeypatch):
    experts._apply_gate = lambda hidden: hidden[..., ::2].tanh()
    return "gate has been overridden"


def class_gate(experts, monkeypatch):
    stock = next(base for base in type(experts).__mro__ if "_apply_gate" in vars(base))
    gate = stock._apply_gate
    monkeypatch.setattr(stock, "_apply_gate", functools.wraps(gate)(lambda self, hidden: 2 * gate(self, hidden)))
    return "_apply_gate is wrapped"


def own_implementation(experts, monkeypatch):
    interface = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(interface._local_mapping, "mine", lambda module, x, ids, weights: 3 * x)
    experts.config._experts_implementation = "mine"
    return "implementation 'mine'"


def other_layout(experts, monkeypatch):
    experts.has_bias = False
    return "layout"


def tensor_subclass(experts, monkeypatch):
    experts.config._experts_implementation = "eager"
    experts._parameters["down_proj"] = experts.down_proj.detach().as_subclass(Doubled)
    return "type Doubled"


def learned_alpha(experts, monkeypatch):
    experts.alpha = torch.tensor(0.5, requires_grad=True)
    return "other constants, weights"


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "alter"),
    [
        ("Mixtral", other_activation),
        ("Mixtral", instance_gate),
        ("Mixtral", class_gate),
        ("Mixtral", own_implementation),
        ("Mixtral", tensor_subclass),
        ("GptOss", instance_gate),
        ("GptOss", class_gate),
        ("GptOss", other_layout),
        ("GptOss", learned_alpha),
    ],
)
def test_altered_experts_keep_their_own_code_and_the_report_says_why(family, alter, when, monkeypatch):
    model = tiny(family, num_hidden_layers=1)
    experts = model.get_submodule(PATH)
    own, unaltered = type(experts).forward, experts(*choices())
    if when == "after":
        patch(model)
    reason = alter(experts, monkeypatch)
    assert reason in {entry.path: entry.reason for entry in patch(model).skipped}[PATH]
    with pytest.raises(ValueError, match=f"strict.*{reason}"):
        patch(model, strict=True)
    assert torch.equal(experts(*choices()), own(experts, *choices()))
    assert not torch.allclose(experts(*choices()), unaltered, **CLOSE)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["hook", "forward", "gate"])
def test_a_change_to_the_gating_after_the_patch_is_honoured(fresh_compiler, change, compiled):
    stock, patched = (model.get_submodule(PATH) for model in stock_and_patched("Mixtral"))
    for experts in (stock, patched):
        experts.config._experts_implementation = "batched_mm"  # it compiles in fp32
        if change == "hook":
            experts.act_fn.register_forward_hook(lambda module, args, out: out * 3)
        elif change == "forward":
            experts.act_fn.forward = lambda gate: gate.tanh()
        else:
            experts._apply_gate = lambda hidden: hidden[..., ::2].tanh()
    run = torch.compile(patched, fullgraph=True, backend="eager") if compiled else patched
    torch.testing.assert_close(run(*choices()), stock(*choices()), **CLOSE)


def test_a_wrapped_class_forward_is_reported(monkeypatch):
    model = tiny("Mixtral")
    stock = type(model.get_submodule(PATH))
    own = stock.forward
    monkeypatch.setattr(stock, "forward", functools.wraps(own)(lambda *args: 2 * own(*args)))
    assert "its forward is not that of" in {entry.path: entry.reason for entry in patch(model).skipped}[PATH]


def test_quantised_experts_are_reported():
    model = tiny("Mixtral")
    first, second = (layer.mlp for layer in model.model.layers)
    first.experts.down_proj = nn.Parameter(first.experts.down_proj.detach().to(torch.float8_e4m3fn))
    second.experts = type("FP8Experts", (nn.Module,), {"num_experts": 4})()
    reasons = [entry.reason for entry in patch(model).skipped]
    assert len(reasons) == 2
    assert "quantised to torch.float8_e4m3fn" in reasons[0]
    assert "lacks transformers' use_experts_implementation" in reasons[1]


class LowRank(nn.Module):
    def __init__(self, weight):
        super().__init__()
        experts, rows, columns = weight.shape
        self.left = nn.Parameter(torch.linspace(-0.3, 0.3, experts * rows).view(experts, rows, 1))
        self.right = nn.Parameter(torch.linspace(0.4, -0.2, experts * columns).view(experts, 1, columns))

    def forward(self, weight):
        return weight + self.left @ self.right


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_parametrised_weights_give_stock_values(family, when):
    stock = tiny(family)
    patched = copy.deepcopy(stock)
    if when == "after":
        patch(patched)
    for model in (stock, patched):
        experts = model.get_submodule(PATH)
        parametrize.register_parametrization(experts, "gate_up_proj", LowRank(experts.gate_up_proj))
    patch(patched, strict=True)
    assert experts_run(assert_same_step(stock, patched)) == 2
    for model in (stock, patched):
        parametrize.remove_parametrizations(model.get_submodule(PATH), "gate_up_proj")
        model.zero_grad()
    assert experts_run(assert_same_step(stock, patched)) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_vmap_over_routings_keeps_the_stock_code(family):
    inputs, results = (torch.randn(3, 5, 32), torch.randint(4, (3, 5, 2)), torch.rand(3, 5, 2)), []
    for model in stock_and_patched(family):
        model.set_experts_implementation("batched_mm")
        results.append(torch.func.vmap(model.get_submodule(PATH))(*inputs))
    assert torch.equal(*results)
