"""A change to the code that a patched module stands for takes effect, whether it is made before or after `patch`."""

import contextlib
import functools
import inspect
import pkgutil
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import opdock
from opdock.integrations.transformers import patch, unpatch
from support.language_models import reported, some_ids, stock_and_patched, tiny, unfused

IDS = some_ids()
MODELS = "transformers.models"
LLAMA, MIXTRAL = f"{MODELS}.llama.modeling_llama", f"{MODELS}.mixtral.modeling_mixtral"
# What is replaced, a family that uses it, and the op that must then give way.
CHANGES = [
    (f"{LLAMA}:LlamaAttention.forward", "Llama", "llm.rope"),
    (f"{LLAMA}:apply_rotary_pos_emb", "Llama", "llm.rope"),
    (f"{LLAMA}:rotate_half", "Llama", "llm.rope"),
    (f"{LLAMA}:LlamaMLP.forward", "Llama", "llm.swiglu"),
    (f"{LLAMA}:LlamaRMSNorm.forward", "Llama", "llm.rms_norm"),
    (f"{LLAMA}:LlamaForCausalLM.forward", "Llama", "llm.fused_linear_cross_entropy"),
    (f"{MODELS}.gemma2.modeling_gemma2:Gemma2RMSNorm._norm", "Gemma2", "llm.rms_norm"),
    (f"{MODELS}.llama4.modeling_llama4:apply_rotary_emb", "Llama4", "llm.llama4_rope"),
    (f"{MIXTRAL}:MixtralExperts.forward", "Mixtral", "moe.experts"),
    (f"{MIXTRAL}:MixtralExperts._apply_gate", "Mixtral", "moe.experts"),
    ("transformers.integrations.moe:_grouped_linear", "Mixtral", "moe.experts"),
    ("transformers.activations:SiLUActivation.forward", "Llama", "llm.swiglu"),
    ("torch.nn:Embedding.forward", "Llama", "llm.embedding"),
    ("torch.nn.functional:embedding", "Llama", "llm.embedding"),
    ("torch.nn.functional:silu", "Llama", "llm.swiglu"),
    ("torch.nn.functional:silu", "Mixtral", "moe.experts"),
    ("torch.nn.functional:linear", "Llama", "llm.fused_linear_cross_entropy"),
    ("torch.nn.functional:cross_entropy", "Llama", "llm.fused_linear_cross_entropy"),
    ("torch:rsqrt", "Llama", "llm.rms_norm"),
    ("torch:Tensor.mean", "Llama", "llm.rms_norm"),
]


def scaled(function):
    def changed(*args, **kwargs):
        result = function(*args, **kwargs)
        if isinstance(result, dict):
            return type(result)(loss=0.5 * result.loss)
        return (0.5 * result[0], *result[1:]) if isinstance(result, tuple) else 0.5 * result

    return changed if isinstance(function, torch.nn.Module) else functools.wraps(function)(changed)


def change(monkeypatch, target):
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    monkeypatch.setattr(owner, name, scaled(getattr(owner, name)))


def run(model, **options):
    with opdock.record() as calls:
        loss = model(IDS, labels=IDS, use_cache=False, **options).loss
    return loss, set(unfused(calls))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("target", "family", "op"), CHANGES, ids=[row[0].partition(":")[2] for row in CHANGES])
def test_a_change_takes_effect(monkeypatch, target, family, op, when):
    stock, patched = stock_and_patched(family, num_hidden_layers=1, use_qk_norm=False)
    before, ops = run(patched)
    with monkeypatch.context() as patcher:
        change(patcher, target)
        if when == "before":
            unpatch(patched)
            is_kept = target.endswith(("Attention.forward", "CausalLM.forward"))  # opdock runs inside such a wrapper
            report = patch(patched)
            assert (op in {entry.op for entry in report.replaced}) == is_kept != bool(report.skipped)
        (expected, _), (found, remaining) = run(stock), run(patched)
    assert abs(expected - before) > 1e-4 and op in ops
    assert (op in remaining) == (when == "before" and is_kept)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert when == "before" or run(patched)[1] == ops


@pytest.mark.parametrize("target", [f"{LLAMA}:LlamaMLP.forward", f"{LLAMA}:rotate_half"])
def test_it_does_in_a_model_that_was_compiled_before_it(monkeypatch, fresh_compiler, target):
    stock, patched = stock_and_patched(num_hidden_layers=1)
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    before, _ = run(compiled)
    change(monkeypatch, target)
    assert abs(run(stock)[0] - before) > 1e-4
    torch.testing.assert_close(run(compiled)[0], run(stock)[0], rtol=0, atol=1e-5)


def assert_takes_effect(family, edit, compiled, **config):
    """`edit(model)` changes the loss of the stock model, and that of a patched one that has already run."""
    stock, patched = stock_and_patched(family, num_hidden_layers=1, **config)
    called = torch.compile(patched, fullgraph=True, backend="eager") if compiled else patched
    (before, _), (_, ops) = run(stock), run(called)
    assert ops == run(patched)[1]
    for model in (stock, patched):
        edit(model)
    assert abs(run(stock)[0] - before) > 1e-4
    torch.testing.assert_close(run(called)[0], run(stock)[0], rtol=0, atol=1e-5)
    return patched


@pytest.mark.parametrize(("family", "compiled"), [("Gemma2", False), ("Gemma2", True), ("Llama4", False)])
@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_norms_own_method_runs(monkeypatch, fresh_compiler, owner, family, compiled):
    def edit(model):
        norm = model.model.norm
        if owner == "instance":
            norm._norm = lambda x: x
        elif hasattr(norm, "opdock_stock"):
            monkeypatch.setattr(type(norm), "_norm", lambda self, x: x)
        else:  # a change to the stock class would reach both models
            kind = type("Mine", (type(norm),), {"_norm": lambda self, x: x})
            for module in [module for module in model.modules() if type(module) is type(norm)]:
                module.__class__ = kind

    patched = assert_takes_effect(family, edit, compiled)
    assert "its _norm has been overridden" in {entry.reason for entry in patch(patched).skipped}


@pytest.mark.thorough(only="partial-True")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("act", [torch.relu, functools.partial(F.softplus, beta=2)], ids=["function", "partial"])
def test_the_function_inside_a_gelu_runs(fresh_compiler, act, compiled):
    assert_takes_effect("Gemma2", lambda model: setattr(model.model.layers[0].mlp.act_fn, "act", act), compiled)


@pytest.mark.parametrize(
    ("family", "path", "name", "function"),
    [
        ("Llama", "model.layers.0.mlp.act_fn", "forward", torch.relu),
        ("Mixtral", "model.layers.0.mlp.experts", "_apply_gate", lambda gate_up: gate_up.chunk(2, -1)[0]),
    ],
    ids=["forward", "_apply_gate"],
)
def test_compiled_code_sees_a_method_set_on_an_instance(fresh_compiler, family, path, name, function):
    def edit(model):
        setattr(model.get_submodule(path), name, function)

    assert_takes_effect(
        family, edit, compiled=True, experts_implementation="batched_mm" if family == "Mixtral" else None
    )


def test_an_exact_gelu_inside_the_experts_activation_runs():
    stock, patched = stock_and_patched("Mixtral", num_hidden_layers=1, hidden_act="gelu_pytorch_tanh")
    assert "moe.experts" in run(patched)[1]
    for model in (stock, patched):
        model.model.layers[0].mlp.experts.act_fn.act = functools.partial(F.gelu, approximate="none")
    assert "moe.experts" not in run(patched)[1]
    torch.testing.assert_close(run(patched)[0], run(stock)[0])


CODE = {
    f"{LLAMA}:LlamaMLP.forward": lambda self, x: self.down_proj(self.gate_proj(x)),
    f"{LLAMA}:LlamaRMSNorm.forward": lambda self, x: x * self.weight,
    f"{LLAMA}:LlamaAttention.forward": lambda self, hidden_states, *args, **kwargs: (hidden_states, None),
    f"{LLAMA}:rotate_half": lambda x: 0 * x,
    "torch.nn.functional:silu": lambda input, inplace=False: input.relu(),
    "transformers.loss.loss_utils:fixed_cross_entropy": lambda source, *args, **kwargs: source.square().mean(),
}


@pytest.mark.thorough(only="(RMSNorm.forward|rotate_half)-after compiling")
@pytest.mark.parametrize("when", ["before", "after", "after compiling"])
@pytest.mark.parametrize("target", CODE)
def test_new_code_in_a_stock_function_runs(monkeypatch, fresh_compiler, target, when):
    # Dynamo would remember the new code's parameters for this function in later tests.
    monkeypatch.setattr("torch._dynamo.variables.functions._spec_cache", {}, raising=False)
    function = inspect.unwrap(pkgutil.resolve_name(target))
    patched = assert_takes_effect(
        "Llama", lambda model: monkeypatch.setattr(function, "__code__", CODE[target].__code__), "compiling" in when
    )
    if when == "before":
        expected = run(patched)[0]
        unpatch(patched)
        assert len(reported(patch(patched))) < 7
        torch.testing.assert_close(run(patched)[0], expected, rtol=0, atol=1e-5)


class Smoothing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        extra = {"label_smoothing": 0.5} if function is F.cross_entropy else {}
        return function(*args, **{**(kwargs or {}), **extra})


class FunctionRelu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].relu() if function is F.silu else function(*args, **kwargs or {})


class DispatchRelu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return args[0].relu() if op is torch.ops.aten.silu.default else op(*args, **kwargs or {})


class Idle(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [Smoothing, FunctionRelu, DispatchRelu])
def test_a_users_mode_gets_the_stock_code(mode):
    stock, patched = stock_and_patched(num_hidden_layers=1)
    before, ops = run(patched)
    with mode(), torch.device("cpu"), FlopCounterMode(display=False):  # it need not be the innermost
        (expected, _), (found, remaining) = run(stock), run(patched)
    assert abs(expected - before) > 1e-4 and found == expected and not remaining
    assert run(patched)[1] == ops


def test_a_users_function_mode_gets_it_in_compiled_code(fresh_compiler):
    stock, patched = stock_and_patched(num_hidden_layers=1)
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    with torch.device("cpu"):
        before, ops = run(compiled)
    assert ops == run(patched)[1]
    with FunctionRelu():
        (expected, _), (found, remaining) = run(stock), run(compiled)
    assert abs(expected - before) > 1e-4 and not remaining
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.device("cpu"),
        lambda: FlopCounterMode(display=False),
        lambda: checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])[0],
        torch.profiler.profile,
    ],
    ids=["device", "flops", "selective checkpointing", "profiler"],
)
def test_torchs_own_modes_keep_the_ops(mode):
    patched = stock_and_patched(num_hidden_layers=1)[1]
    with mode():
        assert run(patched)[1] >= {"llm.embedding", "llm.rms_norm", "llm.rope"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_run_again_as_it_first_ran(reentrant):
    models, none = stock_and_patched(num_hidden_layers=1), contextlib.nullcontext
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for forward, backward in [(Smoothing, Smoothing), (none, none), (Idle, none), (none, Idle), (Idle, Idle)]:
        for model in models:
            model.zero_grad()
            with forward():
                loss, ops = run(model)
            with backward():
                loss.backward()
        assert bool(ops) == (forward is none)
        gradients = ([parameter.grad for parameter in model.parameters()] for model in models)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_one_of_torchs_functions_in_anothers_place_is_a_change(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.relu)
    with pytest.raises(ValueError, match=r"has replaced torch.nn.functional.silu"):
        patch(tiny(), strict=True)


def test_a_global_that_attention_names_is_read_afresh(monkeypatch):
    stock, patched = stock_and_patched(num_hidden_layers=1, attn_implementation="eager")
    change(monkeypatch, f"{LLAMA}:eager_attention_forward")
    torch.testing.assert_close(run(patched)[0], run(stock)[0])


def test_so_is_one_that_is_no_function(monkeypatch):
    stock, patched = stock_and_patched(num_hidden_layers=1)
    before, functions = run(stock)[0], pkgutil.resolve_name(f"{LLAMA}:ALL_ATTENTION_FUNCTIONS")
    others = type(functions)()
    others["sdpa"] = scaled(functions["sdpa"])
    monkeypatch.setattr(f"{LLAMA}.ALL_ATTENTION_FUNCTIONS", others)
    assert abs(run(stock)[0] - before) > 1e-4
    torch.testing.assert_close(run(patched)[0], run(stock)[0])


@pytest.mark.parametrize("scope", [dict, lambda names: names], ids=["copied globals", "own globals"])
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("LlamaMLP", "self.up_proj(x)", "self.up_proj(3 * x)"), ("LlamaAttention", "=self.scaling", "=3 * self.scaling")],
)
def test_a_forward_rebuilt_from_edited_source_runs(monkeypatch, name, old, new, scope):
    stock, patched = stock_and_patched(num_hidden_layers=1)
    before, module, made = run(stock)[0], pkgutil.resolve_name(LLAMA), {}
    kind = getattr(module, name)
    exec(textwrap.dedent(inspect.getsource(kind.forward)).replace(old, new), scope(vars(module)), made)
    monkeypatch.setattr(kind, "forward", made["forward"])
    unpatch(patched)
    assert (name in {entry.class_name for entry in patch(patched).replaced}) == (scope is not dict)
    assert abs(run(stock)[0] - before) > 1e-4
    torch.testing.assert_close(run(patched)[0], run(stock)[0])


def test_a_users_entry_among_the_experts_functions_runs(monkeypatch):
    stock, patched = stock_and_patched("Mixtral", num_hidden_layers=1, experts_implementation="batched_mm")
    functions = pkgutil.resolve_name("transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS")
    monkeypatch.setitem(functions._local_mapping, "batched_mm", scaled(functions["batched_mm"]))
    torch.testing.assert_close(run(patched)[0], run(stock)[0])


def test_a_global_hook_sees_the_activation():
    stock, patched = stock_and_patched(num_hidden_layers=1)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, out: 3 * out if "SiLU" in type(module).__name__ else None
    ):
        torch.testing.assert_close(run(patched)[0], run(stock)[0])


@pytest.mark.parametrize("family", ["Llama", "Llama4"])
def test_one_position_for_all_tokens_is_broadcast_as_in_stock(family):
    options = {"position_ids": torch.tensor([[3], [5]]), "attention_mask": torch.ones_like(IDS)}
    stock, patched = (run(model, **options)[0] for model in stock_and_patched(family, num_hidden_layers=1))
    torch.testing.assert_close(patched, stock)


def test_tables_that_are_too_narrow_for_the_family_fail_as_in_stock():
    for model in stock_and_patched(num_hidden_layers=1):
        model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq[:4]
        with pytest.raises(RuntimeError, match="must match the size"):
            run(model)
