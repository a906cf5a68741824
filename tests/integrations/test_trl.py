"""TRL's trainers on tiny models: patched against stock, and the policy against its reference."""

import contextlib
import math
import os
import subprocess
import sys

import pytest
import torch

import opdock
from opdock.integrations import patching
from support.language_models import reported, unfused

trl = pytest.importorskip("trl", reason="TRL is not installed")
datasets, peft, tokenizers, transformers = map(pytest.importorskip, ("datasets", "peft", "tokenizers", "transformers"))

pytestmark = [pytest.mark.xdist_group("trl"), pytest.mark.usefixtures("isolated")]
HEAD = "llm.fused_linear_log_probs"
WORDS = ["<pad>", "<eos>", *(f"w{i}" for i in range(45))]
REMEDY = r"opdock\.integrations\.trl\.patch"


@pytest.fixture
def isolated(monkeypatch):
    """Trainers also leave their settings in the environment and in accelerate."""
    environment = dict(os.environ)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *args, **kwargs: None)
    yield
    os.environ.clear()
    os.environ.update(environment)
    for state in sys.modules["accelerate.state"].AcceleratorState, sys.modules["accelerate.state"].PartialState:
        state._shared_state.clear()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Folders of models, from which a trainer loads its reference model too."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": len(WORDS), "initializer_range": 0.3}
    sizes |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    configs = {
        "llama": transformers.LlamaConfig(**sizes),
        "softcapped": transformers.Gemma2Config(**sizes, head_dim=16, final_logit_softcapping=3.0),
        "scaled": transformers.GraniteConfig(**sizes, logits_scaling=4.0),
    }
    folders = {name: str(tmp_path_factory.mktemp(name)) for name in configs}
    for name, config in configs.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders


def text(seed, length):
    return "".join(f" w{(7 * seed + 3 * i * i) % 45}" for i in range(length))


def dataset(kind):
    rows = [{"prompt": text(i, 2 + i % 3)} for i in range(4)]
    for i, row in enumerate(rows):
        good, bad = text(i + 9, 3 + i), text(i + 20, 6 - i)
        kto = {"completion": good, "label": i % 2 == 0}
        row |= {"SFT": {"completion": good}, "DPO": {"chosen": good, "rejected": bad}, "KTO": kto}.get(kind, {})
    return datasets.Dataset.from_list(rows)


def reward(completions, **_):
    return [float(sum(completion.encode())) for completion in completions]


@pytest.fixture
def make(saved, tmp_path):
    def trainer(
        kind, family="llama", dtype=torch.float32, *, lora=False, before=None, data=None, model=None, **options
    ):
        model = model or transformers.AutoModelForCausalLM.from_pretrained(saved[family], dtype=dtype)
        if before:
            before(model)
        common = {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 0.02}
        common |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        common |= {"optim": "sgd", "gradient_checkpointing": False}
        extra = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])} if lora else {}
        if kind == "GRPO":
            common |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "temperature": 0.8}
            extra["reward_funcs"] = reward
        config = getattr(trl, f"{kind}Config")(str(tmp_path), **common | options)
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=data or dataset(kind), **extra)

    return trainer


def logs(trainer):
    trainer.train()
    return [{key: value for key, value in row.items() if "time" not in key} for row in trainer.state.log_history[:-1]]


def ops_in(calls):
    return set(unfused(calls))


def assert_starts_at_log_2(trainer):
    first = logs(trainer)[0]
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-6)


@pytest.mark.thorough(only="KTO|precompute")
@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        ("SFT", "llama", {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}),
        ("SFT", "softcapped", {"packing": True, "max_length": 16}),
        ("SFT", "llama", {"packing": True, "max_length": 16, "lora": True, "gradient_checkpointing": True}),
        ("DPO", "scaled", {}),
        ("DPO", "llama", {"lora": True}),
        ("DPO", "llama", {"precompute_ref_log_probs": True}),
        ("GRPO", "llama", {"entropy_coef": 0.1}),
        ("GRPO", "llama", {"lora": True}),
        ("KTO", "llama", {"precompute_ref_log_probs": True}),
    ],
    ids=str,
)
def test_the_losses_and_metrics_are_stock_s(make, kind, family, options):
    expected, trainer = logs(make(kind, family, **options)), make(kind, family, **options)
    report = opdock.integrations.trl.patch(trainer)
    heads = [entry.path for entry in report.replaced if entry.op == HEAD]
    assert heads == ["model", "ref_model"][: 1 + (getattr(trainer, "ref_model", None) is not None)]
    with opdock.record() as calls:
        found = logs(trainer)
    assert {HEAD, "llm.rms_norm"} <= ops_in(calls) and expected[0]["grad_norm"] > 0
    assert found == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in expected]


def test_only_rows_with_a_label_reach_the_head(make, monkeypatch):
    trainer, rows = make("SFT", max_steps=1), []
    opdock.integrations.trl.patch(trainer)
    keywords = opdock.integrations.trl.log_probs.apply.__kwdefaults__
    op = keywords["op"]
    monkeypatch.setitem(keywords, "op", lambda x, *args, **kwargs: rows.append(len(x)) or op(x, *args, **kwargs))
    trainer.train()
    assert rows == [4 + 5 + 6 + 7]  # the completions, each with its <eos>


@pytest.mark.parametrize(
    "options",
    [
        {"bf16": True},
        {"lora": True},
        {"precompute_ref_log_probs": True},
        {"before": lambda model: opdock.integrations.transformers.patch(model, exclude="rope")},
    ],
    ids=["autocast", "lora", "precomputed", "patched before"],
)
def test_dpo_starts_at_log_2_in_bf16(make, options):
    trainer = make("DPO", dtype=torch.bfloat16, max_steps=1, **options)
    opdock.integrations.trl.patch(trainer)
    with opdock.record() as calls:
        assert_starts_at_log_2(trainer)
    assert HEAD in ops_in(calls)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"lora": True}, {"precompute_ref_log_probs": True}], ids=str)
def test_so_it_does_on_a_gpu(make, options):
    trainer = make("DPO", dtype=torch.bfloat16, max_steps=1, use_cpu=False, bf16=True, **options)
    opdock.integrations.trl.patch(trainer, strict=True)
    with opdock.record() as calls:
        assert_starts_at_log_2(trainer)
    assert {call.plugin for call in calls if call.op == HEAD} == {"cuda"}


@pytest.mark.gpu
def test_the_metrics_are_those_of_trl_s_triton_head(make):
    expected, trainer = logs(make("SFT", use_cpu=False)), make("SFT", use_cpu=False)
    opdock.integrations.trl.patch(trainer, strict=True)
    assert logs(trainer) == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in expected]


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_patched_policy_beside_a_stock_reference_raises(make, kind):
    with pytest.raises(RuntimeError, match=REMEDY):
        make(kind, before=opdock.integrations.transformers.patch).train()


@pytest.mark.parametrize("precompute", [False, True])
def test_so_does_one_that_is_patched_later_and_only_evaluated(make, precompute):
    trainer = make("DPO", precompute_ref_log_probs=precompute)
    opdock.integrations.transformers.patch(trainer.model)
    with pytest.raises(RuntimeError, match=REMEDY):
        trainer.evaluate(dataset("DPO"))


def test_a_stock_model_s_cached_log_probs_do_not_serve_a_patched_one(make, tmp_path):
    dataset("DPO").save_to_disk(tmp_path / "data")
    options = {"dtype": torch.bfloat16, "max_steps": 1, "precompute_ref_log_probs": True}
    stock, patched = (
        make("DPO", data=datasets.load_from_disk(tmp_path / "data"), before=before, **options)
        for before in (None, opdock.integrations.transformers.patch)
    )
    assert list(stock.train_dataset["ref_chosen_logps"]) != list(patched.train_dataset["ref_chosen_logps"])
    assert_starts_at_log_2(patched)
    with pytest.raises(RuntimeError, match="the policy's weights have changed"):
        opdock.integrations.trl.patch(patched)
    opdock.integrations.trl.unpatch(patched)
    with pytest.raises(RuntimeError, match="the model that precomputed its reference log-probabilities"):
        patched.train()


def test_a_fused_loss_that_trl_bypasses_is_logged(make, caplog, monkeypatch):
    monkeypatch.setattr(opdock.runtime.base.environment, "_warned", set())
    make("SFT", max_steps=1, before=opdock.integrations.transformers.patch).train()
    assert "TRL computes the loss with its own head. opdock.integrations.trl.patch(trainer)" in caplog.text


@pytest.mark.parametrize("options", [{"bf16": True}, {"precompute_ref_log_probs": True}], ids=str)
def test_unpatch_gives_stock_back_and_another_trainer_never_changes(make, options):
    one, other = (make("DPO", dtype=torch.bfloat16, max_steps=1, **options) for _ in range(2))
    for _ in range(2):
        opdock.integrations.trl.patch(one)
    with opdock.record() as calls:
        expected = logs(other)
        opdock.integrations.trl.unpatch(one)
        assert logs(one) == expected
    assert not ops_in(calls)


def test_a_model_that_an_earlier_trainer_has_wrapped(make):
    """Each trainer puts its own head over the model's forward, and in bf16 accelerate wraps that."""
    first = make("SFT", dtype=torch.bfloat16, bf16=True, max_steps=1, learning_rate=0.0)
    opdock.integrations.trl.patch(first)
    first.train()
    opdock.integrations.trl.unpatch(first)
    with opdock.record() as calls:
        first.evaluate(dataset("SFT"))
    assert not ops_in(calls)
    second = make("DPO", model=first.model, max_steps=1)
    opdock.integrations.trl.patch(second)
    with opdock.record() as calls:
        assert_starts_at_log_2(second)
    assert [call.op for call in calls].count(HEAD) == 2


@pytest.mark.thorough
def test_a_compiled_trainer(make, fresh_compiler):
    expected, trainer = logs(make("SFT")), make("SFT", torch_compile=True, torch_compile_backend="aot_eager")
    opdock.integrations.trl.patch(trainer, strict=True)
    with opdock.record() as calls:
        assert logs(trainer) == [pytest.approx(row, rel=1e-4) for row in expected]
    assert HEAD in ops_in(calls)


def hook_the_head(trainer, monkeypatch):
    trainer.ref_model.lm_head.register_forward_hook(lambda *_: None)


def change_trl(trainer, monkeypatch):
    function = trl.kernels.ChunkedLogProbFunction
    own = function.forward
    monkeypatch.setattr(function, "forward", staticmethod(lambda *args: own(*args)))


def shard(trainer, monkeypatch):
    trainer.model.lm_head.weight.ds_id = 0


def adapt_the_head(trainer, monkeypatch):
    torch.nn.utils.parametrize.register_parametrization(trainer.model.lm_head, "weight", torch.nn.Identity())


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"use_weighting": True}, None, "wants log_sum_sq_probs"),
        ({"family": "softcapped"}, None, "mean of softcapped logits"),
        ({}, hook_the_head, "has a hook"),
        ({}, change_trl, "TRL's code for its head has been changed"),
        ({}, shard, "sharded by DeepSpeed"),
        ({}, adapt_the_head, "not a plain nn.Linear"),
    ],
)
def test_what_is_not_covered_runs_trl_s_head_in_both_models(make, monkeypatch, options, change, reason):
    trainer = make("DPO", max_steps=1, **options)
    if change:
        change(trainer, monkeypatch)
    with pytest.raises(ValueError, match=reason):
        opdock.integrations.trl.patch(trainer, strict=True)
    report = opdock.integrations.trl.patch(trainer)
    assert [entry.path for entry in report.skipped if reason in entry.reason] == ["model", "ref_model"]
    with opdock.record() as calls:
        trainer.train()
    assert HEAD not in ops_in(calls) and "llm.rms_norm" in ops_in(calls)


@pytest.mark.parametrize(("change", "strict"), [(hook_the_head, False), (change_trl, False), (hook_the_head, True)])
def test_so_does_a_change_after_the_patch(make, monkeypatch, change, strict):
    trainer = make("DPO", max_steps=1)
    opdock.integrations.trl.patch(trainer, strict=strict)
    change(trainer, monkeypatch)
    outcome = pytest.raises(opdock.FallbackError, match="has a hook") if strict else contextlib.nullcontext()
    with opdock.record() as calls, outcome:
        trainer.train()
    assert HEAD not in ops_in(calls)


def test_a_module_that_one_model_must_keep_is_kept_in_both(make):
    trainer = make("DPO", dtype=torch.bfloat16, max_steps=1)
    mlp = trainer.ref_model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))
    report = opdock.integrations.trl.patch(trainer, exclude="lm_head")
    kept = {entry.path for entry in report.skipped}
    assert kept == {"model", "ref_model", "model.model.layers.0.mlp", "ref_model.model.layers.0.mlp"}
    assert not isinstance(trainer.model.model.layers[0].mlp, patching.Patched)
    assert_starts_at_log_2(trainer)


def test_exclude_overrides_an_earlier_patch(make):
    trainer = make("SFT", max_steps=1, before=opdock.integrations.transformers.patch)
    report = opdock.integrations.trl.patch(trainer, exclude="rope")
    with opdock.record() as calls:
        trainer.train()
    assert ops_in(calls) == set(reported(report))
    assert ops_in(calls) == {HEAD, "llm.embedding", "llm.rms_norm", "llm.swiglu"}


def test_a_model_is_not_a_trainer():
    with pytest.raises(TypeError, match="`trainer` has type Linear; expected one of TRL's trainers"):
        opdock.integrations.trl.patch(torch.nn.Linear(1, 1))


@pytest.mark.thorough
@pytest.mark.parametrize("integration", ["transformers", "trl"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_guard_is_there_in_any_order_of_imports(integration, order):
    imports = ["from trl import DPOTrainer", f"import opdock.integrations.{integration}"][::order]
    code = "; ".join([*imports, "print(DPOTrainer.compute_loss.__code__.co_filename)"])
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert found.strip().endswith(os.path.join("trl", "guard.py"))
