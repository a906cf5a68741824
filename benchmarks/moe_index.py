"""The MoE index ops against plain PyTorch, and route against Liger too. Their times are mostly the host's."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opdock
from benchmarks import timing
from benchmarks.moe import choices
from benchmarks.results import BEST, OURS, Comparison
from opdock.ops import moe
from opdock.runtime.schema.results import as_tuple

_Steps = Mapping[str, timing.Step]
_ASSIGNMENTS, _EXPERTS = 16384 * 8, 128


def _compare(
    name: str, ours: timing.Step, peers: _Steps, eager_only: _Steps | None = None, target: float = 0
) -> Comparison:
    """`eager_only` holds peers that read to the host, so that no graph can capture them. The caller checks those."""
    for peer in peers.values():
        torch.testing.assert_close(as_tuple(ours()), as_tuple(peer()), check_dtype=False)

    def given(step: timing.Step) -> Callable[[], timing.Step]:
        return lambda: step

    steps = {OURS: ours, **peers}
    everyone = {**steps, **(eager_only or {})}
    eager = timing.device_ms({who: given(step) for who, step in everyone.items()})
    replayed = timing.device_ms({who: partial(timing.as_graph, given(step)) for who, step in steps.items()}, rounds=2)
    peaks = {who: timing.peak_bytes(step) for who, step in everyone.items()}
    return Comparison(name, eager, peaks, replayed, targets={BEST: target} if target else {})


def _torch_route(ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    flat = ids.view(-1)
    bin_ids, indices = flat.sort(stable=True)
    counts = torch.histc(flat, experts, 0, experts)
    return indices, bin_ids, counts, counts.cumsum(0)


def _liger_route(ids: Tensor, experts: int) -> _Steps:
    if not importlib.util.find_spec("liger_kernel"):
        return {}
    step = partial(importlib.import_module("liger_kernel.ops.fused_moe").compute_routing_metadata, ids.int(), experts)
    counts, _, _, order, *_ = step()
    routing = moe.route(ids, experts)
    torch.testing.assert_close((counts, ids.view(-1)[order].int()), (routing.counts, routing.bin_ids))
    return {"liger": step}


def route() -> Iterator[Comparison]:
    cases = {
        "fine": (choices(16384, 8, 128), 128),
        "fine, skewed": (choices(16384, 8, 128, skewed=True), 128),
        "16 tokens": (choices(16, 8, 128), 128),
        "coarse": (choices(8192, 2, 8), 8),
    }
    for label, (ids, experts) in cases.items():
        peers = {
            "torch": partial(_torch_route, ids, experts),
            "torch int32": partial(_torch_route, ids.int(), experts),
        }
        ours, target = partial(moe.route, ids, experts), 1.5 if label == "fine" else 0
        yield _compare(f"route, {label}", ours, peers, _liger_route(ids, experts), target)


def _on_the_reference(op: Callable[..., Any], *args: Any) -> timing.Step:
    def step() -> object:
        with opdock.use("reference"):
            return op(*args)

    return step


def sort() -> Iterator[Comparison]:
    for bits in (7, 16, 31):
        x = torch.randint(2**bits, (_ASSIGNMENTS,), dtype=torch.int32, device="cuda")
        peers: _Steps = {"torch": partial(x.sort, stable=True), "reference": _on_the_reference(moe.sort, x, bits)}
        yield _compare(f"sort, {bits} bits", partial(moe.sort, x, bits), peers)


def counting() -> Iterator[Comparison]:
    ids = choices(16384, 8, _EXPERTS).view(-1).int()
    histc = partial(torch.histc, ids, _EXPERTS, 0, _EXPERTS)
    yield _compare("histogram", partial(moe.histogram, ids, _EXPERTS), {"torch": histc})
    counts = histc()
    cumsum = partial(counts.cumsum, 0, dtype=torch.int32)
    yield _compare("inclusive_cumsum", partial(moe.inclusive_cumsum, counts, 0), {"torch": cumsum})
    yield _compare("exclusive_cumsum", partial(moe.exclusive_cumsum, counts, 0), {"torch": lambda: cumsum() - counts})


def spreading() -> Iterator[Comparison]:
    """PyTorch is handed each bin's size, which spares it a subtraction."""
    _, _, counts, bins = moe.route(choices(16384, 8, _EXPERTS), _EXPERTS)
    x = torch.randn(1, _EXPERTS, device="cuda")
    ours = partial(moe.replicate, bins=bins, num_outputs=_ASSIGNMENTS)
    plain = partial(torch.repeat_interleave, repeats=counts, dim=1, output_size=_ASSIGNMENTS)
    yield _compare("replicate", partial(ours, x), {"torch": partial(plain, x)})

    grad = torch.randint(-9, 10, (1, _ASSIGNMENTS), device="cuda").float()  # its sums are exact in any order

    def train(function: Callable[[Tensor], Tensor]) -> object:
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(function(leaf), leaf, grad)

    yield _compare("replicate, forward and backward", partial(train, ours), {"torch": partial(train, plain)})

    blocks = (counts + 127) // 128
    padded_bins, rows = blocks.cumsum(0, dtype=torch.int32) * 128, int(blocks.sum())

    def topology() -> Tensor:
        columns = torch.arange(_EXPERTS * 6, dtype=torch.int16, device="cuda").view(_EXPERTS, 6)
        return columns.repeat_interleave(blocks, 0, output_size=rows).view(-1)

    yield _compare("topology", partial(moe.topology, padded_bins, 128, rows, 6), {"torch": topology})


ROWS = {"route": route, "sort": sort, "counting": counting, "spreading": spreading}
