"""Trains a small Llama on its own source code, on the best device present, and prints which kernel ran each op."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import opdock
from opdock.ops import llm

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 2, 64, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.Parameter(torch.ones(WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.Parameter(torch.ones(WIDTH))
        self.gate_up = nn.Linear(WIDTH, 6 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(llm.rms_norm(x, self.attention_norm))
        q, k, v = (
            qkv.unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, dim=1)
        )  # views: the ops read them in place
        q, k = llm.rope(q, k, cos, sin, rotary_dim=WIDTH // HEADS)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        normed, x = llm.fused_add_rms_norm(self.out(attended), x, self.mlp_norm)
        update: Tensor = self.down(llm.swiglu(*self.gate_up(normed).chunk(2, dim=-1)))
        return x + update


class TinyLlama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.Parameter(torch.ones(WIDTH))
        self.head = nn.Linear(WIDTH, 256, bias=False)
        head_dim = WIDTH // HEADS
        angles = torch.outer(torch.arange(CONTEXT), 10000 ** (-torch.arange(0, head_dim, 2) / head_dim))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits: Tensor = self.head(llm.rms_norm(x, self.norm))
        return logits


def best_device() -> str:
    ready = (plugin.device_type for plugin in opdock.plugins() if plugin.status == "ready")
    return next((kind for kind in ready if kind != "cpu" and opdock.supports(llm.rms_norm, kind)), "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", help="by default, the first that a plugin serves, or else the CPU")
    options = parser.parse_args()
    device = options.device or best_device()
    for plugin in opdock.plugins():
        print(f"plugin {plugin.name}: {plugin.status}" + (f" ({plugin.reason})" if plugin.reason else ""))
    print(f"\ntraining on {device}")

    torch.manual_seed(0)
    windows = torch.tensor(list(Path(__file__).read_bytes()), device=device).unfold(0, CONTEXT + 1, 1)
    model = TinyLlama().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with opdock.record() as calls:
        for step in range(1, options.steps + 1):
            batch = windows[torch.randint(len(windows), (BATCH,))]
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step in (1, options.steps) or step % 20 == 0:
                print(f"step {step:4}  loss {loss.item():.3f}")
    print(f"\n{calls.summary()}")


if __name__ == "__main__":
    main()
