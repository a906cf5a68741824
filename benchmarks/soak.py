"""python -m benchmarks.soak: trains patched models on a GPU, with new sequence lengths and a new graph in every step.

It exits with 1 if memory keeps growing, kernels keep compiling, or a loss differs from that of the stock model.
"""

import argparse
import copy
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
import transformers
import triton
from torch import Tensor

import opdock
from benchmarks.graph_data import Size, random_edges
from opdock.integrations import pyg as pyg_integration
from opdock.integrations import transformers as transformers_integration
from opdock.runtime.base.tables import render_table

_WORDS, _FEATURES, _CLASSES = 4001, 64, 10
_READINGS = 10
_LATE_GROWTH = 1.05  # of memory and of the compilations, over the run's second half


class Trainee(NamedTuple):
    model: Any
    stock: Any
    batch: Callable[[random.Random], tuple[Tensor, ...]]
    loss: Callable[..., Tensor]


class Reading(NamedTuple):
    step: int
    allocated_mb: float
    reserved_mb: float
    host_mb: float
    compilations: int


def _language_model(family: str, **fields: Any) -> Trainee:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=_WORDS, num_hidden_layers=2, **sizes, **fields)
    stock = transformers.AutoModelForCausalLM.from_config(config).to("cuda", torch.bfloat16).train()
    transformers_integration.patch(model := copy.deepcopy(stock), strict=True)

    def batch(dice: random.Random) -> tuple[Tensor, ...]:
        return (torch.randint(_WORDS, (dice.randint(1, 4), int(2 ** dice.uniform(1, 11))), device="cuda"),)

    return Trainee(model, stock, batch, lambda net, tokens: net(tokens, labels=tokens, use_cache=False).loss)


def _graph_model(kind: str, **options: Any) -> Trainee:
    stock = getattr(pyg, kind)(_FEATURES, 64, 2, _CLASSES, **options).cuda()
    pyg_integration.patch(model := copy.deepcopy(stock))

    def batch(dice: random.Random) -> tuple[Tensor, ...]:
        nodes = int(2 ** dice.uniform(4, 15))
        edges = random_edges(Size("", nodes, int(nodes * 2 ** dice.uniform(-1, 6))), "cuda", shuffled=True)
        return torch.randn(nodes, _FEATURES, device="cuda"), edges, torch.randint(_CLASSES, (nodes,), device="cuda")

    return Trainee(model, stock, batch, lambda net, x, edges, labels: F.cross_entropy(net(x, edges), labels))


def _train(trainee: Trainee, dice: random.Random, *, check: bool) -> None:
    batch = trainee.batch(dice)
    loss = trainee.loss(trainee.model, *batch)
    if check:
        trainee.stock.load_state_dict(trainee.model.state_dict())
        with torch.no_grad():
            torch.testing.assert_close(loss.detach(), trainee.loss(trainee.stock, *batch), rtol=1e-2, atol=0)
    loss.backward()


def soak(steps: int) -> list[Reading]:
    compiled: list[object] = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["key"])
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each length, and keeps it in the host's memory
    opdock.set_default(strict=True)
    trainees = [_language_model("qwen3", head_dim=64), _language_model("mixtral", num_local_experts=8)]
    trainees += [_graph_model("GCN"), _graph_model("GAT", heads=2), _graph_model("GraphSAGE", aggr="max")]
    optimizer = torch.optim.AdamW([p for trainee in trainees for p in trainee.model.parameters()], 1e-4, fused=True)
    dice, readings = random.Random(0), []
    for step in range(1, steps + 1):
        is_due = step % (steps // _READINGS) == 0
        for trainee in trainees:
            _train(trainee, dice, check=is_due)
        optimizer.step()
        optimizer.zero_grad()
        if is_due:
            sizes = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), psutil.Process().memory_info().rss
            readings.append(Reading(step, sizes[0] / 1e6, sizes[1] / 1e6, sizes[2] / 1e6, len(compiled)))
            print(readings[-1], file=sys.stderr, flush=True)
    return readings


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if options.steps < _READINGS or not torch.cuda.is_available():
        parser.error(f"this needs a GPU, and at least {_READINGS} steps")
    readings = soak(options.steps)
    print(render_table(Reading._fields, [[f"{value:.0f}" for value in reading] for reading in readings]))
    middle, last = readings[len(readings) // 2 - 1], readings[-1]
    judged = "allocated_mb", "host_mb", "compilations"  # torch reserves what the largest step so far has needed
    grown = [name for name in judged if getattr(last, name) > _LATE_GROWTH * getattr(middle, name)]
    print(f"still growing: {', '.join(grown)}" if grown else "memory is flat, and compilations have stopped")
    return int(bool(grown))


if __name__ == "__main__":
    sys.exit(main())
