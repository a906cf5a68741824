"""The transformer ops on a CPU beside aten and torch.compile, and a patched model's step beside stock's."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import opdock
from benchmarks import harness, jobs, timing
from benchmarks import llm as plain
from benchmarks.harness import Workload
from benchmarks.results import BEST, OURS, Comparison
from opdock.ops import llm

_SMOLLM2 = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def workloads(dtype: torch.dtype, rows: int = 4096, width: int = 4096, classes: int = 32000) -> Iterator[Workload]:
    def leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]

    def workload(
        name: str,
        size: str,
        inputs: Callable[[], Sequence[Tensor]],
        exact: Callable[..., Any],
        elements: int,
        aten: Callable[..., Any] | None = None,
    ) -> Workload:
        peers = {"aten": aten or exact, "compile": torch.compile(exact, dynamic=False, fullgraph=True)}
        label = f"{name} {size} {str(dtype).removeprefix('torch.')}"
        return Workload(label, inputs, getattr(llm, name), exact, peers, elements * dtype.itemsize, 1)

    def rope_inputs() -> list[Tensor]:
        q, k = (x.detach().transpose(1, 2).requires_grad_() for x in leaves((1, rows, 32, 128), (1, rows, 8, 128)))
        angles = 3 * torch.randn(1, rows, 64, dtype=dtype).repeat(1, 1, 2)
        return [q, k, angles.cos(), angles.sin()]

    def loss_inputs() -> list[Tensor]:
        return [*leaves((rows, classes)), torch.randint(classes, (rows,))]

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(plain.widened(logits), target)

    x, size, count = (rows, width), f"{rows}x{width}", rows * width
    yield workload("rms_norm", size, partial(leaves, x, (width,)), plain.plain_rms_norm, 5 * count, plain.aten_rms_norm)
    fused, aten = map(plain.after_add, (plain.plain_rms_norm, plain.aten_rms_norm))
    yield workload("fused_add_rms_norm", size, partial(leaves, x, x, (width,)), fused, 8 * count, aten)
    yield workload("gated_rms_norm", size, partial(leaves, x, x, (width,)), plain.plain_gated_rms_norm, 8 * count)
    yield workload("swiglu", size, partial(leaves, x, x), plain.plain_swiglu, 8 * count)
    yield workload("geglu", size, partial(leaves, x, x), plain.plain_geglu, 8 * count)
    yield workload("rope", f"{rows}, 32+8 heads of 128", rope_inputs, plain.plain_rope, 4 * rows * 40 * 128)
    yield workload("cross_entropy", f"{rows}x{classes}", loss_inputs, loss, 3 * rows * classes, F.cross_entropy)


def smollm2(batch: int = 4, tokens: int = 256, lora_rank: int = 0, **sizes: int) -> Iterator[Comparison]:
    """Forward and backward in fp32, with random weights."""
    import transformers  # slow to import, and no other row here needs it

    torch.manual_seed(0)
    config: dict[str, Any] = _SMOLLM2 | sizes
    stock: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    stock = jobs.with_lora(stock, lora_rank) if lora_rank else stock
    models, ids = {OURS: copy.deepcopy(stock), "stock": stock}, torch.randint(config["vocab_size"], (batch, tokens))
    opdock.integrations.transformers.patch(models[OURS], strict=True)

    def step(model: Any) -> tuple[Tensor, ...]:
        loss = model(ids, labels=ids, use_cache=False).loss
        return loss.detach(), *torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    steps = {name: partial(step, model) for name, model in models.items()}
    if not (error := harness.relative_error(steps[OURS](), steps["stock"]())) < 1e-4:
        raise AssertionError(f"the patched SmolLM2 differs from stock, with a relative error of {error:.3g}")
    peaks = {name: timing.host_peak_bytes(step) for name, step in steps.items()}
    name = f"SmolLM2-135M step{' with LoRA' * bool(lora_rank)}, {batch}x{tokens} tokens"
    yield Comparison(name, timing.host_ms(steps), peaks, targets={} if lora_rank else {BEST: 1.1})


def rows() -> dict[str, Callable[[], Iterator[Comparison]]]:
    models: dict[str, Any] = {"SmolLM2 step": smollm2, "SmolLM2 with LoRA": partial(smollm2, lora_rank=16)}
    return {**harness.by_name(*workloads(torch.float32), *workloads(torch.bfloat16)), **models}
