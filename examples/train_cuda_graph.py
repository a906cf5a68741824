"""Trains a small Qwen3 on short sequences, with each whole step replayed as one CUDA graph. It needs an NVIDIA GPU.

On few tokens the CPU cannot launch kernels as fast as the GPU runs them. A replay launches them all at once.
"""

import argparse
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

import opdock

Step = Callable[[Tensor], Tensor]


def training_step(layers: int) -> Step:
    """From token ids to the loss, with the optimizer's step."""
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    opdock.integrations.transformers.patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True, capturable=True)

    def step(tokens: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def captured(step: Step, example: Tensor) -> Step:
    """For batches of that shape. The step must have run before, as its first call compiles and checks kernels."""
    tokens, graph = example.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(tokens)

    def replay(batch: Tensor) -> Tensor:
        tokens.copy_(batch)
        graph.replay()
        return loss.clone()

    replay.step = step  # type: ignore[attr-defined]  # the graph needs the model's memory, but holds no reference to it
    return replay


def train(step: Step, batches: Tensor) -> tuple[list[float], float]:
    """The losses, and the milliseconds for each step."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    losses = torch.stack([step(batch) for batch in batches]).tolist()
    return losses, (time.perf_counter() - start) / len(batches) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    torch.manual_seed(1)
    batches = (torch.randint(100, (22, 1, 1), device="cuda") + torch.arange(512, device="cuda")) % 100  # counting
    for name in ("eager", "replayed"):
        step = training_step(options.layers)
        train(step, batches[:2])
        losses, ms = train(captured(step, batches[0]) if name == "replayed" else step, batches[2:])
        print(f"{name}: {ms:.1f} ms a step, loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
