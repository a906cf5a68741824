"""Patched models follow the stock loss curve under Trainer, peft and mixed precision."""

import copy
import os

import accelerate
import peft
import pytest
import torch
import transformers

import opdock
from opdock.integrations.transformers import patch, unpatch
from support.language_models import some_ids, stock_and_patched

FUSED = "llm.fused_linear_cross_entropy"
STABLE_RATE = 0.02  # at 0.1, training amplifies rounding until stock's own bfloat16 curve is 5% from its fp32 one


@pytest.fixture(autouse=True)
def _own_accelerate_state(monkeypatch):
    """Trainer keeps its precision in the environment and in accelerate's singletons."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, these tiny ops spend twenty times their own work waiting for other threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def examples(rows):
    """Each ignores another number of labels, so that a mean of the micro-batches' means would be wrong."""
    positions = torch.arange(rows.shape[1])
    return [{"input_ids": ids, "labels": ids.masked_fill(positions < i, -100)} for i, ids in enumerate(rows)]


def run_trainer(model, folder, data=None, **options):
    """The losses, the gradient norms and the trainer. With SGD and no clipping, a gradient's size matters."""
    data = data or examples(torch.randint(3, 50, (6, 11), generator=torch.Generator().manual_seed(2)))
    steps = {"max_steps": 5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    optimizer = {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_grad_norm": 1e9}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True}
    arguments = transformers.TrainingArguments(str(folder), **steps | optimizer | quiet | options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([[entry[key] for entry in logs] for key in ("loss", "grad_norm")]), trainer


def assert_trains_alike(stock, patched, folder, fused_calls, rtol=1e-4, **options):
    expected, _ = run_trainer(stock, folder, **options)
    with opdock.record() as calls:
        found, trainer = run_trainer(patched, folder, **options)
    print(f"stock   {expected[0].tolist()}\npatched {found[0].tolist()}")
    torch.testing.assert_close(found, expected, rtol=rtol, atol=0)
    assert found[0, -1] < 0.95 * found[0, 0]
    assert sum(call.op == FUSED for call in calls) == fused_calls
    return trainer


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Llama4", "Qwen2VL"])
def test_trainer_with_gradient_accumulation(family, tmp_path):
    assert_trains_alike(*stock_and_patched(family), tmp_path, 15)


@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_with_checkpointing(reentrant, tmp_path):
    models = stock_and_patched()
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(*models, tmp_path, 15)


def test_trainers_own_label_smoothing_gets_its_logits(tmp_path):
    assert_trains_alike(*stock_and_patched(), tmp_path, 0, label_smoothing_factor=0.1)


def test_after_trainer_in_bfloat16_a_model_predicts_and_can_be_unpatched(tmp_path):
    stock, patched = stock_and_patched()
    options = {"bf16": True, "learning_rate": STABLE_RATE}
    trainer = assert_trains_alike(stock, patched, tmp_path, 15, rtol=2 * torch.finfo(torch.bfloat16).eps, **options)
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (6, 11, 50)
    trainer.accelerator.unwrap_model(patched, keep_fp32_wrapper=False)
    ids = some_ids()
    assert patched.train()(ids, labels=ids).logits.is_unread
    unpatch(patched)
    with opdock.record() as calls:
        assert patched(ids, labels=ids).logits.shape == (2, 11, 50)
    assert not calls


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("options", "fused_calls"),
    [
        ({"target_modules": "all-linear"}, 15),
        ({"target_modules": ["q_proj", "up_proj", "embed_tokens", "lm_head"]}, 0),
        ({"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, 0),
    ],
    ids=["body", "head", "whole head"],
)
def test_lora(options, fused_calls, when, tmp_path):
    stock, patched = stock_and_patched(num_hidden_layers=1)
    if when == "after":
        unpatch(patched)
    adapted = []
    for model in (stock, patched):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, **options)
        adapted.append(peft.get_peft_model(model, config))
    if when == "after":
        patch(adapted[1], strict=True)
    assert_trains_alike(*adapted, tmp_path, fused_calls)
    torch.testing.assert_close(adapted[1].state_dict(), adapted[0].state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_over_fp32_weights_with_a_grad_scaler(dtype):
    ids, curves, scales = some_ids(), [], []
    with opdock.record() as calls:
        for model in stock_and_patched():
            optimizer, losses = torch.optim.SGD(model.parameters(), lr=STABLE_RATE), []
            scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20, enabled=dtype == torch.float16)
            for _ in range(6):
                with torch.autocast("cpu", dtype):
                    loss = model(ids, labels=ids).loss
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                losses.append(loss.detach())
            curves.append(torch.stack(losses))
            scales.append(scaler.get_scale())
    torch.testing.assert_close(curves[1], curves[0], rtol=torch.finfo(dtype).eps, atol=0)
    assert curves[1][-1] < 0.8 * curves[1][0]
    assert scales == [2.0**10 if dtype == torch.float16 else 1.0] * 2  # fp16's first step overflows, and is skipped
    assert sum(call.op == FUSED for call in calls) == 6


@pytest.mark.network
@pytest.mark.skipif("SMOLLM2_TRAINING" not in os.environ, reason="slow on a CPU; set SMOLLM2_TRAINING=1 to run it")
@pytest.mark.parametrize("lora", [False, True])
def test_smollm2_is_fine_tuned_as_stock_is(lora, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if lora:
        stock = peft.get_peft_model(stock, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    report = patch(patched := copy.deepcopy(stock), strict=True)
    assert sum(entry.kind == "LoRA" for entry in report.replaced) == 210 * lora
    text = " ".join(f"Crate {i} holds {i * 7 % 23} lamps and leaves from pier {i % 5} at dawn." for i in range(20))
    data = examples(tokenizer(text, return_tensors="pt").input_ids[0, : 12 * 24].view(12, 24))
    options = {"max_steps": 6, "gradient_accumulation_steps": 2, "optim": "adamw_torch", "learning_rate": 5e-5}
    options["learning_rate"] *= 40 if lora else 1
    assert_trains_alike(stock, patched, tmp_path, 12, rtol=1e-3, data=data, **options)
