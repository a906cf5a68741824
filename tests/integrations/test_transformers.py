"""Patched models against stock transformers."""

import copy
import inspect
import io
import sys
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

import opdock
from opdock.integrations.transformers import patch, unpatch
from support.backends import TRITON
from support.language_models import DENSE, reported, some_ids, stock_and_patched, tiny, unfused

FAMILIES = (*DENSE, "Llama4", "Qwen2VL")
LLAMA_OPS = {"llm.embedding", "llm.rms_norm", "llm.swiglu", "llm.rope"}


def ops_run(model, ids=None):
    with opdock.record() as calls:
        model(some_ids() if ids is None else ids)
    return set(unfused(calls))


def plugins_of(calls):
    return {call.plugin for call in calls if call.op != "llm.multi_linear"}  # which needs no kernel


def assert_same_step(stock, patched, ids):
    results = []
    for model in (stock, patched):
        logits = model(ids).logits
        nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1).flatten()).backward()
        results.append((logits, {name: parameter.grad for name, parameter in model.named_parameters()}))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_stock(backend, family):
    stock, patched = stock_and_patched(family, backend.device)
    with opdock.record() as calls:
        assert_same_step(stock, patched, some_ids(backend.device))
    gated = "llm.geglu" if family == "Gemma2" else "llm.swiglu"
    expected = Counter({"llm.embedding": family != "Gemma2", "llm.rms_norm": 5, "llm.rope": 2, gated: 2})
    if family in ("Qwen3", "Gemma2"):
        expected["llm.rms_norm"] = 9
    if family == "Llama4":  # a dense layer with a rotation and two more norms, then one with experts and neither
        expected.update({"llm.rms_norm": 2, "llm.rope": -2, "llm.llama4_rope": 1, gated: 1})
    assert Counter(unfused(calls, gated)) == +expected
    assert plugins_of(calls) == {backend.plugin}


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_with_a_cache_and_padding_matches_stock(family):
    ids = some_ids()
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"attention_mask": mask, "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    stock, patched = (model.eval().generate(ids, **options) for model in stock_and_patched(family))
    assert torch.equal(stock, patched)


def train(model, ids, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("mode", ["eager", "compiled", "checkpointed", "reentrant"])
def test_training_follows_the_stock_loss_curve(triton_backend, fresh_compiler, mode):
    stock, patched = stock_and_patched("Llama", triton_backend.device)
    on_gpu = triton_backend.device == "cuda"
    ids, steps = some_ids(triton_backend.device), 20 if on_gpu else 4
    if mode not in ("eager", "compiled"):
        patched.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    compiler = "inductor" if on_gpu else "aot_eager"
    if mode == "compiled":
        patched = torch.compile(patched, fullgraph=True, backend=compiler)
    with opdock.record() as calls:
        losses = train(patched, ids, steps)
    torch.testing.assert_close(losses, train(stock, ids, steps), rtol=1e-3, atol=0)
    assert losses[-1] < 0.9 * losses[0]
    assert set(unfused(calls)) == {*LLAMA_OPS, "llm.fused_linear_cross_entropy"}
    assert plugins_of(calls) == {triton_backend.plugin}
    assert sum(call.op == "llm.rope" for call in calls) == steps * (2 if mode in ("eager", "compiled") else 4)


@pytest.mark.parametrize("family", ["Qwen3", "Gemma2", "Phi3", "Llama4", "Qwen2VL"])
def test_other_families_compile_whole(fresh_compiler, family):
    stock, patched = stock_and_patched(family)
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    assert len(ops_run(compiled)) == (3 if family == "Gemma2" else 4)
    torch.testing.assert_close(compiled(some_ids()).logits, stock(some_ids()).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_half_precision_is_as_close_to_fp32_as_stock_is(backend, precision):
    stock, patched = stock_and_patched("Qwen3", backend.device)
    ids = some_ids(backend.device)
    exact = stock(ids).logits
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    with torch.autocast(backend.device, torch.bfloat16, enabled=precision == "autocast"), opdock.record() as calls:
        theirs, ours = (model.to(dtype)(ids).logits for model in (stock, patched))
    assert ours.dtype == theirs.dtype
    assert set(unfused(calls)) == LLAMA_OPS
    assert (ours - exact).norm() < 1.2 * (theirs - exact).norm()


def test_a_wider_norm_weight_still_promotes_outside_autocast():
    stock, patched = (model.model.norm for model in stock_and_patched())
    x = torch.randn(3, 64).bfloat16()
    torch.testing.assert_close(patched(x), stock(x), rtol=0, atol=0)


def test_learned_tables_keep_their_gradient():
    gradients = []
    for model in stock_and_patched():
        attention, angles = (
            model.model.layers[0].self_attn,
            torch.linspace(0, 3, 5 * 16).view(1, 5, 16).requires_grad_(),
        )
        x = torch.linspace(-1, 1, 5 * 64).view(1, 5, 64)
        attention(x, (angles.cos(), angles.sin()), None)[0].sum().backward()
        gradients.append(angles.grad)
    assert gradients[0].abs().sum() > 0
    torch.testing.assert_close(*gradients)


def test_a_hook_or_a_new_activation_is_honoured_after_the_patch():
    stock, patched = stock_and_patched()
    for model in (stock, patched):
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, out: out * 3)
        model.model.layers[1].mlp.act_fn = nn.ReLU()
    assert_same_step(stock, patched, some_ids())


def test_a_forward_set_on_the_activation_is_honoured():
    stock, patched = stock_and_patched()
    for model in (stock, patched):
        model.model.layers[0].mlp.act_fn.forward = torch.tanh
    assert_same_step(stock, patched, some_ids())


def test_only_that_model_changes_and_unpatch_restores_it():
    model, bystander = tiny(), tiny()
    source = sys.modules[type(model).__module__]

    def facts():
        modules = [(type(m).__name__, inspect.signature(m.forward)) for m in model.modules()]
        return modules, list(model.state_dict()), model.config.to_json_string(), dict(vars(source))

    classes, before = [type(module) for module in model.modules()], facts()
    report = patch(model)
    assert facts() == before
    assert (len(report.replaced), report.skipped) == (14, ())
    assert patch(model) == report
    assert (ops_run(model), ops_run(bystander)) == (LLAMA_OPS, set())
    unpatch(model)
    assert [type(module) for module in model.modules()] == classes
    assert ops_run(model) == set()


def through_pickle(model):
    stored = io.BytesIO()
    torch.save(model, stored)
    stored.seek(0)
    return torch.load(stored, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
def test_a_copy_stays_patched_and_uses_its_own_weights(clone):
    stock, patched = stock_and_patched()
    twin = clone(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert ops_run(twin) == LLAMA_OPS
    assert_same_step(stock.double(), twin.double(), some_ids())


def test_a_data_parallel_replica_uses_its_own_weight():
    norm = stock_and_patched()[1].model.norm
    replica, x = norm._replicate_for_data_parallel(), torch.randn(2, 64)
    replica.weight = norm.weight.detach() * 2
    with opdock.record() as calls:
        torch.testing.assert_close(replica(x), 2 * norm(x))
    assert len(calls) == 2


def test_a_saved_model_loads_as_stock(tmp_path):
    stock, patched = stock_and_patched()
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(some_ids()).logits, stock(some_ids()).logits)


def test_attentions_and_hidden_states_can_still_be_asked_for():
    outputs = []
    for model in stock_and_patched():
        model.set_attn_implementation("eager")
        output = model(some_ids(), output_attentions=True, output_hidden_states=True)
        outputs.append((output.attentions, output.hidden_states))
    assert len(outputs[1][0]) == 2
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["rope"]}, {"llm.rope"}),
        ({"include": "llm.rms_norm"}, {"llm.rms_norm"}),
        ({"exclude": [opdock.ops.llm.rope, "*.mlp", "lm_head"]}, {"llm.rms_norm", "llm.embedding"}),
        ({"include": ["model.layers.0"], "exclude": ["*norm"]}, {"llm.rope", "llm.swiglu"}),
    ],
)
def test_include_and_exclude(options, expected):
    model = tiny()
    report = patch(model, strict=True, **options)
    assert ops_run(model) == set(reported(report)) == expected
    assert len(report.replaced) + len(report.skipped) == 14


@pytest.mark.parametrize(
    ("options", "message"),
    [({"exclude": ["rop"]}, "`exclude`.*'rop'.*llm.rope"), ({"fused_loss": "yes"}, "`fused_loss` is 'yes'")],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        patch(tiny(), **options)


def test_a_subclass_is_patched_and_stays_one():
    stock, model = stock_and_patched()
    unpatch(model)
    mine = model.model.norm.__class__ = type("MyNorm", (type(model.model.norm),), {})
    assert ("model.norm", "MyNorm") in {(entry.path, entry.class_name) for entry in patch(model, strict=True).replaced}
    assert isinstance(model.model.norm, mine)
    assert_same_step(stock, model, some_ids())


def with_instance_forward(model, monkeypatch):
    model.model.norm.forward = lambda x: x
    return "model.norm", "has set this module's forward"


def with_class_forward(model, monkeypatch):
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x)
    return "model.norm", "constants are not one epsilon"


def with_other_activation(model, monkeypatch):
    model.model.layers[0].mlp.act_fn = nn.GELU()
    return "model.layers.0.mlp", "GELU"


def with_other_rotation(model, monkeypatch):
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    return "model.layers.0.self_attn", "differ from each rotation"


@pytest.mark.parametrize(
    "alter", [with_instance_forward, with_class_forward, with_other_activation, with_other_rotation]
)
def test_altered_modules_are_skipped_with_a_reason(alter, monkeypatch):
    model = tiny()
    path, reason = alter(model, monkeypatch)
    expected = model(some_ids()).logits
    with pytest.raises(ValueError, match=f"strict.*{reason}"):
        patch(model, strict=True)
    assert ops_run(model) == set()
    assert reason in {entry.path: entry.reason for entry in patch(model).skipped}[path]
    torch.testing.assert_close(model(some_ids()).logits, expected, rtol=1e-4, atol=1e-5)


def test_a_new_attention_function_runs_beside_opdocks_rope(monkeypatch):
    patch(tiny())
    model, seen = tiny(), []
    model.set_attn_implementation("eager")
    source = sys.modules[type(model).__module__]
    attend = source.eager_attention_forward
    monkeypatch.setattr(source, "eager_attention_forward", lambda *a, **k: seen.append(1) or attend(*a, **k))
    patch(model, strict=True)
    assert "llm.rope" in ops_run(model)
    assert len(seen) == 2


def test_qwen2_vl_keeps_time_height_and_width_apart():
    stock, patched = (model.model.language_model for model in stock_and_patched("Qwen2VL"))
    positions = torch.randint(40, (3, 2, 11))
    expected = stock(some_ids(), position_ids=positions).last_hidden_state
    assert not torch.allclose(expected, stock(some_ids(), position_ids=positions.flip(0)).last_hidden_state, atol=1e-2)
    torch.testing.assert_close(
        patched(some_ids(), position_ids=positions).last_hidden_state, expected, rtol=1e-4, atol=1e-5
    )


def test_qwen2_vl_takes_an_image():
    stock, patched = stock_and_patched("Qwen2VL")
    ids = some_ids()[:1]
    ids[0, 2:7] = torch.tensor([51, 50, 50, 50, 50])
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    results = []
    for model in (stock, patched):
        loss = model(ids, labels=ids, mm_token_type_ids=(ids == 50).int(), **image).loss
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert "VisionAttention" in {entry.class_name for entry in patch(patched, strict=True).replaced}


def test_llama4_rotates_each_batch_entry_by_its_own_positions():
    positions = torch.stack([torch.arange(11), torch.arange(11) * 3])
    options = {"position_ids": positions, "attention_mask": torch.ones(2, 11)}
    stock, patched = (model(some_ids(), **options).logits for model in stock_and_patched("Llama4"))
    torch.testing.assert_close(patched, stock, rtol=1e-4, atol=1e-5)


def test_the_padding_row_is_read_and_gets_no_gradient():
    stock, patched = stock_and_patched()
    for model in (stock, patched):
        model.model.embed_tokens.weight.data[0] = 0.3
    assert_same_step(stock, patched, some_ids().index_fill(1, torch.tensor([2, 5]), 0))
    assert not patched.model.embed_tokens.weight.grad[0].any()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("option", "value"), [("max_norm", 0.1), ("sparse", True), ("scale_grad_by_freq", True)])
def test_an_embedding_with_options_keeps_its_own_code(option, value, when):
    stock, patched = stock_and_patched()
    if when == "before":
        unpatch(patched)
    for model in (stock, patched):
        setattr(model.model.embed_tokens, option, value)
    (entry,) = patch(patched, strict=True).skipped
    assert (entry.path, option in entry.reason) == ("model.embed_tokens", True)
    assert_same_step(stock, patched, some_ids())
    assert "llm.embedding" not in ops_run(patched)


def test_embeddings_can_be_resized_after_the_patch():
    stock, patched = stock_and_patched()
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(64, mean_resizing=False)
    ids = some_ids() + 14
    torch.testing.assert_close(patched(ids, labels=ids).loss, stock(ids, labels=ids).loss)


@pytest.mark.network
@pytest.mark.thorough
def test_smollm2_gives_stock_logits_and_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(TRITON.device)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    prompt = prompt.to(TRITON.device)

    with torch.no_grad():
        stock, stock_text = model(**prompt).logits, model.generate(**prompt, max_new_tokens=24, do_sample=False)
        patch(model, strict=True)
        text = model.generate(**prompt, max_new_tokens=24, do_sample=False)
        for plugin in ("reference", TRITON.plugin):
            with opdock.use(plugin, strict=True), opdock.record() as calls:
                logits = model(**prompt).logits
            assert (plugins_of(calls), len(unfused(calls))) == ({plugin}, 1 + 61 + 30 + 30)
            assert (logits - stock).norm() / stock.norm() < 32 * torch.finfo(torch.float32).eps
    assert torch.equal(text, stock_text)
    assert "Paris" in tokenizer.decode(text[0])
