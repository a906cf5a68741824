"""Whole jobs on transformers' models in bf16: patched, stock, under Liger, and compiled layer by layer.

Traced whole, a model spends over twice as long in attention, so `torch.compile` is at its best on each decoder layer,
with the head and its loss as one more function.
"""

import contextlib
import copy
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import opdock
from benchmarks import peers, timing
from benchmarks.graph_data import time_ms
from benchmarks.harness import relative_error, why_unable
from benchmarks.head import plain_head
from benchmarks.results import BEST, OURS, Comparison

BY_LAYER, PATCHED_BY_LAYER = "compile by layer", "patched and compiled"
_LOSS_ERROR = 2e-3
_GRADIENT_ERROR = 0.2  # in the 2-norm. Every layer rounds to bf16, and a rounding can change a token's experts.
_LOGITS_ERROR = 0.05

Step = Callable[[], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Job:
    name: str
    family: str
    config: Mapping[str, Any]
    batch: tuple[int, int]
    targets: Mapping[str, float] = field(default_factory=dict)
    lora_rank: int = 0  # on all linear layers, with peft's fp32 adapters, under autocast
    also_compiled: bool = False  # a second row, for the patched model compiled by layer
    against_compile: bool = True


def _sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}


_QWEN = _sizes(28, 1024, 3072, 16, 8, 151936) | {"tie_word_embeddings": True}
_LLAMA = _sizes(4, 4096, 14336, 32, 8, 128256)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_MOE = _sizes(4, 2048, 6144, 32, 4, 151936) | _EXPERTS
TRAINING = (
    Job("Qwen3-0.6B, 8x2048", "Qwen3", _QWEN, (8, 2048), {BEST: 1.08}, also_compiled=True),
    Job("Qwen3-0.6B with LoRA, 8x2048", "Qwen3", _QWEN, (8, 2048), {BEST: 1.1}, lora_rank=16),
    Job("Qwen3-0.6B, 1x512", "Qwen3", _QWEN, (1, 512), {"stock": 2.3}),
    Job("4 layers of Llama 3 8B, 2x4096", "Llama", _LLAMA, (2, 4096), {BEST: 1.03}),
    Job("4 layers of Qwen3-30B-A3B, 4x4096", "Qwen3Moe", _MOE, (4, 4096), {BEST: 1.22}),
)
_GEMMA = _sizes(6, 2560, 10240, 8, 4, 262208) | {"head_dim": 256, "sliding_window": 1024}
# These two configs' defaults are the real widths. All of DeepSeek's 256 experts would take 23 GB a layer.
_DEEPSEEK = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 64}
FAMILIES = tuple(
    Job(name, family, config, batch, {"stock": 1, "liger": 1}, against_compile=False)
    for name, family, config, batch in (
        ("4 layers of Qwen3.5-35B-A3B, 4x2048", "Qwen3_5MoeText", {"num_hidden_layers": 4}, (4, 2048)),
        ("6 layers of Gemma 3 4B, 2x4096", "Gemma3Text", _GEMMA, (2, 4096)),
        ("3 layers of DeepSeek V3 with 64 experts, 4x2048", "DeepseekV3", _DEEPSEEK, (4, 2048)),
    )
)
GENERATION = Job(
    "generate 128 tokens, 8 layers of Qwen3-0.6B", "Qwen3", _QWEN | {"num_hidden_layers": 8}, (1, 32), {BEST: 1}
)


def with_lora(model: Any, rank: int) -> Any:
    import peft

    adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(model, adapters).get_base_model()
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # at zero, the other halves would have no gradients to compare
            torch.nn.init.normal_(weight, std=0.01)
    return model


def _stock(job: Job, device: str) -> tuple[Any, Tensor]:
    import transformers  # slow to import

    torch.manual_seed(0)
    torch.compiler.reset()
    config = getattr(transformers, f"{job.family}Config")(**job.config)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, job.batch)
    return with_lora(model, job.lora_rank) if job.lora_rank else model, tokens


def _patched(stock: Any) -> Any:
    model = copy.deepcopy(stock)
    opdock.integrations.transformers.patch(model, strict=True)
    return model


def _compiled_by_layer(model: Any, backend: str) -> Any:
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False, backend=backend)
    return model


def _own_loss(model: Any, tokens: Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _loss_through(head: Callable[..., Tensor], model: Any, tokens: Tensor) -> Tensor:
    hidden = model.model(input_ids=tokens, use_cache=False).last_hidden_state
    return head(hidden.flatten(0, 1), model.lm_head.weight, F.pad(tokens[:, 1:], (0, 1), value=-100).flatten())


def _under_liger(model: Any) -> Callable[[Any, Tensor], Tensor]:
    """Patches the model. Liger also replaces globals of its module, which the other contenders must not see."""
    module = sys.modules[type(model).__module__]
    before = dict(vars(module))
    peers.load("liger_kernel.transformers.monkey_patch:MODEL_TYPE_TO_APPLY_LIGER_FN")[model.config.model_type](
        model=model
    )
    replaced = {name: value for name, value in vars(module).items() if value is not before.get(name)}
    vars(module).update(before)

    def loss(model: Any, tokens: Tensor) -> Any:
        with mock.patch.multiple(module, **replaced):
            return _own_loss(model, tokens)

    return loss


def _training_steps(job: Job, device: str, backend: str) -> dict[str, Step]:
    stock, tokens = _stock(job, device)
    head = torch.compile(plain_head, dynamic=False, fullgraph=True, backend=backend)
    autocast: Any = partial(torch.autocast, device, torch.bfloat16) if job.lora_rank else contextlib.nullcontext

    def step_of(model: Any, loss_of: Callable[[Any, Tensor], Tensor] = _own_loss) -> Step:
        parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]

        def step() -> tuple[Tensor, ...]:
            with autocast():
                loss = loss_of(model, tokens)
            return loss.detach(), *torch.autograd.grad(loss, parameters)

        return step

    steps = {OURS: step_of(_patched(stock)), "stock": step_of(stock)}
    if job.against_compile:
        steps[BY_LAYER] = step_of(_compiled_by_layer(copy.deepcopy(stock), backend), partial(_loss_through, head))
    if job.also_compiled:
        steps[PATCHED_BY_LAYER] = step_of(_compiled_by_layer(_patched(stock), backend))
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        steps["liger"] = step_of(model := copy.deepcopy(stock), _under_liger(model))
    return steps


def require_same_step(who: str, found: tuple[Tensor, ...], ours: tuple[Tensor, ...]) -> None:
    def norm(tensors: Iterator[Tensor]) -> Tensor:
        return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum().sqrt()

    loss = relative_error(found[:1], ours[:1])
    gradient = (norm(a - b for a, b in zip(found[1:], ours[1:], strict=True)) / norm(iter(ours[1:]))).item()
    if not (loss < _LOSS_ERROR and gradient < _GRADIENT_ERROR):
        raise AssertionError(f"{who} differs from opdock, by {loss:.2g} in the loss and {gradient:.2g} in the gradient")


def _measured(steps: Mapping[str, Step], device: str) -> tuple[dict[str, float], dict[str, int]]:
    peak = timing.host_peak_bytes if device == "cpu" else timing.peak_bytes
    return time_ms(steps, device, repeats=4), {name: peak(step) for name, step in steps.items()}


def training(job: Job, device: str = "cuda", backend: str = "inductor") -> Iterator[Comparison]:
    steps, unable = _training_steps(job, device, backend), {}
    ours = steps[OURS]()
    for name in list(steps)[1:]:
        try:
            found = steps[name]()
        except Exception as error:
            unable[name] = why_unable(name, error)
            del steps[name]
        else:
            require_same_step(f"{job.name}: {name}", found, ours)
            del found
    del ours
    times, peaks = _measured(steps, device)

    def row(name: str, contenders: Mapping[str, str], targets: Mapping[str, float]) -> Comparison:
        ms = {label: times[key] for label, key in contenders.items() if key in steps}
        return Comparison(name, ms, {label: peaks[contenders[label]] for label in ms}, targets=targets, unable=unable)

    yield row(job.name, {name: name for name in steps if name != PATCHED_BY_LAYER}, job.targets)
    if PATCHED_BY_LAYER in steps:
        contenders = {OURS: PATCHED_BY_LAYER, "patched and eager": OURS, BY_LAYER: BY_LAYER}
        yield row(f"{job.name}, {PATCHED_BY_LAYER} by layer", contenders, {"patched and eager": 1})


def generation(job: Job = GENERATION, device: str = "cuda", new_tokens: int = 128) -> Iterator[Comparison]:
    """With a static cache, for which transformers compiles the decoding step into a CUDA graph."""
    stock, prompt = _stock(job, device)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    options = {
        "attention_mask": torch.ones_like(prompt),
        "do_sample": False,
        "cache_implementation": "static",
        **lengths,
    }
    models = {OURS: _patched(stock).eval(), "stock": stock.eval()}
    steps: dict[str, Any] = {name: partial(model.generate, prompt, **options) for name, model in models.items()}
    for name, step in steps.items():  # a rounding can change a token, so each is held to stock's logits for its own
        result = step(output_logits=True, return_dict_in_generate=True)
        with torch.no_grad():
            expected = stock(result.sequences[:, :-1], use_cache=False).logits[:, -new_tokens:]
        if not (error := relative_error([torch.stack(result.logits, 1)], [expected])) < _LOGITS_ERROR:
            raise AssertionError(f"{job.name}: the logits of {name} have a relative error of {error:.2g}")
    yield Comparison(job.name, *_measured(steps, device), targets=job.targets)


ROWS: dict[str, Callable[[], Iterator[Comparison]]] = {job.name: partial(training, job) for job in TRAINING}
ROWS[GENERATION.name] = generation
FAMILY_ROWS = {job.name: partial(training, job) for job in FAMILIES}
