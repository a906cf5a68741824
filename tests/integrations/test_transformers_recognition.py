"""A module is recognised by what it computes: in a user's copy of a modeling file, and not if that copy is edited."""

import copy
import importlib.util
import inspect
import itertools
import re
import sys

import pytest
import torch
import transformers
from torch import nn

import opdock
from opdock.integrations.transformers import patch
from support.language_models import reported, some_ids, tiny, unfused
from support.tiny_families import CAUSAL, build

IDS = some_ids()
FUSED = "llm.fused_linear_cross_entropy"
_copies = itertools.count()


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """A tiny model from a copy of its family's file, with every class renamed and with some edits."""

    def make(family, *edits):
        original = build(CAUSAL[family])
        module, prefix = sys.modules[type(original).__module__], type(original).__name__.removesuffix("ForCausalLM")
        source = (
            inspect.getsource(module)
            .replace("from ... ", "from transformers ")
            .replace("from ...", "from transformers.")
        )
        source = source.replace("from ..", "from transformers.models.").replace("from .", f"from {module.__package__}.")
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        source = re.sub(
            r"(?m)^ *@auto_docstring$", "", re.sub(rf"\b{prefix}(?!Config|TextConfig)(?=[A-Z])", "Mine", source)
        )
        file = tmp_path / f"my_model_{next(_copies)}.py"
        file.write_text(source, encoding="utf-8")
        mine = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(file.stem, file))
        monkeypatch.setitem(sys.modules, file.stem, mine)
        spec.loader.exec_module(mine)
        model = mine.MineForCausalLM(original.config)
        model.load_state_dict(original.state_dict())
        return model

    return make


def step(model):
    ids = IDS.to(model.device)
    with opdock.record() as calls:
        output = model(ids, labels=ids, use_cache=False)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()), allow_unused=True)
    return (output.loss, gradients), set(
        unfused(calls, "llm.geglu" if "gemma" in model.config.model_type else "llm.swiglu")
    )


def patched_step(model):
    """The ops that run after the patch, which must change no result."""
    expected, _ = step(model)
    report = patch(model)
    found, ops = step(model)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    return report, ops


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "qwen3_next", "gpt_oss", "cohere"])
def test_a_users_copy_gets_what_the_original_does(copy_of, family):
    model = copy_of(family)
    original = getattr(transformers, CAUSAL[family])(model.config)
    report, ops = patched_step(model)
    assert all(entry.class_name.startswith(("Mine", "Embedding")) for entry in report.replaced)
    assert [(entry.path, entry.op) for entry in report.replaced] == [(e.path, e.op) for e in patch(original).replaced]
    assert ops == set(reported(report)) and len(ops) >= 4


VARIANCE = "variance = hidden_states.pow(2).mean(-1, keepdim=True)"
NORMED = "hidden_states * torch.rsqrt(variance + self.variance_epsilon)"
WEIGHTED = "return self.weight * hidden_states.to(input_dtype)"
GATED = "self.act_fn(self.gate_proj(x)) * self.up_proj(x)"
ROTATED = "q_embed = (q * cos) + (rotate_half(q) * sin)"
EXPERTS_GATE = "current_hidden_states = self.act_fn(gate) * up"
ALIKE = {
    "a square": ("llama", "llm.rms_norm", "hidden_states.pow(2)", "hidden_states.square()"),
    "a division": ("llama", "llm.rms_norm", NORMED, "hidden_states / (variance + self.variance_epsilon).sqrt()"),
    "a literal epsilon": ("llama", "llm.rms_norm", "variance + self.variance_epsilon", "variance + 1e-2"),
    "one rounding": ("llama", "llm.rms_norm", WEIGHTED, "return (self.weight * hidden_states).to(input_dtype)"),
    "swapped factors": ("llama", "llm.swiglu", GATED, "self.up_proj(x) * self.act_fn(self.gate_proj(x))"),
    "a function": ("llama", "llm.swiglu", GATED, "nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)"),
    "more steps": (
        "llama",
        "llm.swiglu",
        GATED,
        "3 * (self.act_fn(self.gate_proj(x).clamp(max=0.1)) * self.up_proj(x))",
    ),
    "a branch on the config": ("llama", "llm.swiglu", GATED, f"x if self.config.pretraining_tp > 1 else {GATED}"),
    "the other direction": ("llama", "llm.rope", "(-x2, x1)", "(x2, -x1)"),
}
# Most differ from the op by less than rounding on ordinary values, or only for some inputs.
UNLIKE = {
    "a tiny term": (
        "llama",
        "llm.rms_norm",
        "variance + self.variance_epsilon",
        "variance + self.variance_epsilon + 1e-12",
    ),
    "a doubled epsilon": ("llama", "llm.rms_norm", "+ self.variance_epsilon", "+ 2 * self.variance_epsilon"),
    "epsilon outside": ("llama", "llm.rms_norm", NORMED, "hidden_states / (variance.sqrt() + self.variance_epsilon)"),
    "a far limit": ("llama", "llm.rms_norm", VARIANCE, f"{VARIANCE}.clamp(max=1e6)"),
    "a sum": ("llama", "llm.rms_norm", ".mean(-1, keepdim", ".sum(-1, keepdim"),
    "the third dimension": ("llama", "llm.rms_norm", ".mean(-1, keepdim", ".mean(2, keepdim"),
    "an offset of 2": ("gemma3_text", "llm.rms_norm", "1.0 + self.weight", "2.0 + self.weight"),
    "no upcast": ("llama", "llm.rms_norm", "hidden_states = hidden_states.to(torch.float32)", "pass"),
    "an offset before the upcast": (
        "gemma3_text",
        "llm.rms_norm",
        "(1.0 + self.weight.float())",
        "(1.0 + self.weight)",
    ),
    "a rounded variance": ("llama", "llm.rms_norm", VARIANCE, f"{VARIANCE}.to(input_dtype)"),
    "a detached variance": ("llama", "llm.rms_norm", VARIANCE, f"{VARIANCE}.detach()"),
    "a branch on the size": ("llama", "llm.rms_norm", NORMED, f"hidden_states if len(variance) > 99 else {NORMED}"),
    "a branch on the dtype": ("llama", "llm.rms_norm", NORMED, f"variance if input_dtype is torch.half else {NORMED}"),
    "a branch on the mode": ("llama", "llm.rms_norm", NORMED, f"{NORMED} if torch.is_grad_enabled() else variance"),
    "a look-up of the dtype": (
        "llama",
        "llm.rms_norm",
        NORMED,
        f"variance if input_dtype in {{torch.half}} else {NORMED}",
    ),
    "a move": ("llama", "llm.rms_norm", WEIGHTED, f"{WEIGHTED}.to('cpu')"),
    "a look-up of the device": ("llama", "llm.swiglu", GATED, f"{GATED} * (2 if x.device.type in {{'cpu'}} else 1)"),
    "a formatted dtype": ("llama", "llm.swiglu", GATED, f"{GATED} * (2 if f'{{x.dtype}}' == 'torch.float32' else 1)"),
    "a look at __dict__": ("llama", "llm.swiglu", GATED, f"{GATED} / self.__dict__.get('hidden_size', 1)"),
    "a negative base": ("llama", "llm.swiglu", GATED, f"{GATED} * (-1) ** (x[..., :1] > 0).float()"),
    "a global that comes later": (
        "llama",
        "llm.rope",
        "        cos, sin = pos",
        "        self.training or later()\n        cos, sin = pos",
    ),
    "a side effect": ("llama", "llm.rms_norm", VARIANCE, f"self.last = {VARIANCE}"),
    "a gate before the norm": (
        "qwen3_next",
        "llm.gated_rms_norm",
        "hidden_states = self.weight * hidden_states.to(input_dtype)",
        "hidden_states = self.weight * hidden_states.to(input_dtype) * gate",
    ),
    "a rounded gate": ("qwen3_next", "llm.gated_rms_norm", "gate.to(torch.float32)", "gate"),
    "a sum of the branches": ("llama", "llm.swiglu", GATED, GATED.replace("*", "+")),
    "an activation of the product": ("llama", "llm.swiglu", GATED, "self.act_fn(self.gate_proj(x) * self.up_proj(x))"),
    "an activation used twice": (
        "llama",
        "llm.swiglu",
        GATED,
        "(a := self.act_fn(self.gate_proj(x))) * self.up_proj(x) + a",
    ),
    "a write in between": (
        "llama",
        "llm.swiglu",
        GATED,
        "self.act_fn((g := self.gate_proj(x)) * 1) * self.up_proj(x).add_(g)",
    ),
    "a scaled query": ("llama", "llm.rope", ROTATED, f"{ROTATED} * 1.000001"),
    "only the query reversed": ("llama", "llm.rope", ROTATED, ROTATED.replace("+", "-")),
    "a far slice": ("llama", "llm.rope", "x[..., x.shape[-1] // 2 :]", "x[..., x.shape[-1] // 2 : 256]"),
    "rounded tables": ("llama", "llm.rope", "cos = cos.unsqueeze", "cos = cos.half().to(q.dtype).unsqueeze"),
    "swapped halves": ("mixtral", "moe.experts", EXPERTS_GATE, "current_hidden_states = self.act_fn(up) * gate"),
    "a tiny factor": ("mixtral", "moe.experts", EXPERTS_GATE, f"{EXPERTS_GATE} * 1.000001"),
    "a far clamp": ("mixtral", "moe.experts", EXPERTS_GATE, f"{EXPERTS_GATE}.clamp(max=self.num_experts)"),
    "another shift": ("gpt_oss", "moe.experts", "(up + 1) * glu", "(up + 2) * glu"),
}


@pytest.mark.parametrize("case", ALIKE)
def test_another_spelling_is_recognised(copy_of, case):
    family, op, *edits = ALIKE[case]
    report, ops = patched_step(copy_of(family, *edits))
    assert op in ops and not report.skipped


@pytest.mark.parametrize("case", UNLIKE)
def test_a_look_alike_is_left_alone_and_reported(copy_of, case):
    family, op, *edits = UNLIKE[case]
    report, ops = patched_step(copy_of(family, *edits))
    assert op not in ops and len(ops) >= 3
    assert len({entry.reason for entry in report.skipped if entry.kind != "embedding"}) == 1


HEAD = "        loss = None\n"
STEPS = {
    "a scale": ("logits = logits / 4", True),
    "a scaled cap": ("logits = 0.7 * torch.tanh((3 * logits).float() / 2)", True),
    "a cap without its scale": ("logits = logits.contiguous().tanh()", True),
    "two caps": ("logits = (2 * logits.tanh()).tanh()", False),
    "a negative scale": ("logits = logits * -1", False),
    "a scale in place": ("logits.div_(4)", False),
    "a tensor scale": ("logits = logits * self.lm_head.weight.mean()", False),
    "a shift": ("logits = 1 - logits[..., :]", False),
    "a mask": ("logits[..., 5] = -9.0", False),
    "a function": ("logits = nn.functional.softplus(logits)", False),
    "a scale of an alias": ("alias = logits; alias /= 2", False),
    "a look at the head": ("logits = logits / 4 if isinstance(self.lm_head, nn.Linear) else logits", False),
}
ONLY_EAGER = {
    "a look at their type": ("logits = logits / 4 if isinstance(logits, torch.Tensor) else logits", True),
    "the functional tanh": ("logits = nn.functional.tanh(logits)", True),
}
HOOKS = {
    "a hook": ("logits.register_hook(lambda grad: grad / 4)", False),
    "a hook on an earlier step": (
        "raw, logits = logits, logits / 4; raw.register_hook(lambda g: 3 * g); del raw",
        False,
    ),
    "an earlier step that is kept": ("self.raw = logits; logits = logits / 4", False),
}


@pytest.mark.parametrize("case", STEPS | ONLY_EAGER | HOOKS)
def test_what_a_forward_does_to_the_logits_before_its_loss_counts(copy_of, case):
    line, is_fused = (STEPS | ONLY_EAGER | HOOKS)[case]
    stock = copy_of("llama", HEAD, f"        {line}\n{HEAD}")
    stock.lm_head.bias = nn.Parameter(torch.linspace(-1, 1, stock.config.vocab_size))
    model = copy.deepcopy(stock)
    assert (FUSED in patched_step(model)[1]) == is_fused
    results = []
    for each in (stock, model):
        output = each(IDS, labels=IDS)
        total = output.loss + output.logits.square().mean() + getattr(each, "raw", output.loss).mean()
        results.append((output.logits.detach(), torch.autograd.grad(total, list(each.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", STEPS | ONLY_EAGER)
@pytest.mark.thorough
def test_so_it_does_when_compiled(copy_of, fresh_compiler, case):
    line, is_fused = STEPS.get(case) or (ONLY_EAGER[case][0], False)
    stock = copy_of("llama", HEAD, f"        {line}\n{HEAD}")
    patch(model := copy.deepcopy(stock), include=["lm_head", "embedding"])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    found, ops = step(compiled)
    torch.testing.assert_close(found, step(stock)[0], rtol=1e-4, atol=1e-5)
    assert (FUSED in ops) == is_fused != torch.is_tensor(compiled(IDS, labels=IDS, use_cache=False).logits)


FORMS = ["qwen3_5_moe_text", "deepseek_v3", "gemma4_text", "glm4", "cohere", "granite"]


@pytest.mark.parametrize("family", FORMS)
def test_each_form_runs_on_the_kernels(triton_backend, family):
    with opdock.use(triton_backend.plugin, strict=True):
        report, ops = patched_step(build(CAUSAL[family]).to(triton_backend.device))
    assert ops == set(reported(report))


@pytest.mark.parametrize("family", FORMS)
def test_each_form_compiles_whole(fresh_compiler, family):
    stock = build(CAUSAL[family], **{"layer_types": ["full_attention"] * 2} if "qwen" in family else {})
    report = patch(model := copy.deepcopy(stock), strict=True)
    found, ops = step(torch.compile(model, fullgraph=True, backend="eager"))
    torch.testing.assert_close(found, step(stock)[0], rtol=1e-4, atol=1e-5)
    assert ops == set(reported(report))


def test_compiled_logits_are_real_wherever_the_forward_puts_them(copy_of, fresh_compiler):
    stock = copy_of(
        "llama",
        "        return CausalLMOutputWithPast(",
        "        self.last = logits\n        return (loss, [logits]) or dict(",
    )
    patch(model := copy.deepcopy(stock), include="lm_head")
    found = torch.compile(model, fullgraph=True, backend="eager")(IDS, labels=IDS, use_cache=False)
    torch.testing.assert_close((found, model.last), (stock(IDS, labels=IDS), stock.last))


def test_a_cast_that_does_nothing_leaves_the_loss_fused_in_inference_mode():
    patch(model := build(CAUSAL["mamba"]), include="lm_head", strict=True, fused_loss=True)
    with torch.inference_mode():
        assert model(IDS, labels=IDS).logits.is_unread


@pytest.mark.parametrize("dimensions", [(1, 2), (2, 3), (0, 1), (0, 0)])
def test_a_norms_result_has_stocks_strides(dimensions):
    stock, x = tiny().model.norm, torch.randn(2, 3, 64, 64).transpose(*dimensions)
    patch(norm := copy.deepcopy(stock))
    torch.testing.assert_close(norm(x), stock(x), check_stride=True)


def test_an_attribute_that_the_code_branches_on_is_tested_at_each_call():
    stock = build(CAUSAL["gemma4_text"])
    patch(model := copy.deepcopy(stock))
    for each in (stock, model):
        each.model.norm.with_scale, each.model.layers[0].input_layernorm.variance_epsilon = False, 0.5
    torch.testing.assert_close(step(model)[0], step(stock)[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_recognition_neither_depends_on_nor_disturbs_its_caller(copy_of, context):
    model, state = copy_of("mixtral"), torch.get_rng_state()
    with context(), opdock.record() as calls:
        report = patch(model, strict=True)
    assert not calls and torch.equal(state, torch.get_rng_state())
    assert step(model)[1] == set(reported(report))


def test_a_model_without_weights_can_be_patched():
    with torch.device("meta"):
        model = tiny("Mixtral", "meta")
    assert len(patch(model, strict=True, fused_loss=True).replaced) == 16
