"""A patched transformers model's layers against stock's, forward and backward in bf16."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opdock
from benchmarks import timing
from benchmarks.results import OURS, Comparison

# The layers' sizes, then the batch and the tokens.
_SHAPES = {
    "4 layers of Llama 3 8B": ((4, 4096, 14336, 32, 8), (2, 4096)),
    "SmolLM2-135M": ((30, 576, 1536, 9, 3), (16, 2048)),
}
_FIELDS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


def _step(model: Any, embeddings: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    hidden = model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
    return torch.autograd.grad(hidden, [embeddings, *model.layers.parameters()], grad)


def patched_llama() -> Iterator[Comparison]:
    import transformers  # slow to import, and no other row needs it

    for name, (sizes, batch) in _SHAPES.items():
        fields: dict[str, Any] = dict(zip(_FIELDS, sizes, strict=True))
        with torch.device("cuda"):
            stock: Any = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **fields)).bfloat16()
            embeddings, grad = torch.randn(2, *batch, sizes[1], dtype=torch.bfloat16)
        models = {"stock": stock, OURS: copy.deepcopy(stock)}
        opdock.integrations.transformers.patch(models[OURS], strict=True)
        steps = {key: partial(_step, model, embeddings.requires_grad_(), grad) for key, model in models.items()}
        theirs, ours = (step()[0].double() for step in steps.values())
        if not (ours - theirs).norm() < 0.1 * theirs.norm():  # both round to bf16 in every layer
            raise AssertionError(f"{name}: the patched model's gradient differs from stock's")
        times = timing.device_ms({key: partial(partial, step) for key, step in steps.items()}, rounds=2, repeats=4)
        peaks = {key: timing.peak_bytes(step) for key, step in steps.items()}
        yield Comparison(f"{name}, {batch[0]}x{batch[1]} tokens", times, peaks)


ROWS = {"patched llama": patched_llama}
