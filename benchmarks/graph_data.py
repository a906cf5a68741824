"""The benchmarks' graphs, which have skewed degrees and no locality, and one comparison of steps on them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.results import OURS, Comparison

Step = Callable[[], Sequence[Tensor]]
_SAMPLED = 24  # nodes


class Size(NamedTuple):
    name: str
    nodes: int
    edges: int


SMALL, DENSE, LARGE = (
    Size("small", 169_343, 2_300_000),
    Size("dense", 232_965, 115_000_000),
    Size("large", 2_450_000, 124_000_000),
)


def random_edges(size: Size, device: str, *, shuffled: bool = False) -> Tensor:
    """[2, edges]. Each end is `order[floor(nodes * u^2)]` for a uniform u. Unless shuffled, sorted by destination."""
    generator = torch.Generator(device).manual_seed(0)
    order = torch.randperm(size.nodes, device=device, generator=generator)
    ranks = (
        torch.rand(2, size.edges, device=device, dtype=torch.float64, generator=generator).square_().mul_(size.nodes)
    )
    ends = order[ranks.long()]
    return ends if shuffled else ends[:, (ends[1] * size.nodes + ends[0]).argsort()]


def sample_of(edges: Tensor, nodes: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Some nodes that have edges, and a gradient for `like` that is 0 at the others, so that no other edge counts.

    They are the two with the most edges, and others spread evenly by degree. Each adds about as much to the gradients.
    """
    degrees = torch.bincount(edges[1], minlength=nodes)
    ranked = degrees.argsort(descending=True)[: int(degrees.count_nonzero())]
    sample = torch.cat([ranked[:2], ranked[-1:], ranked[:: max(len(ranked) // _SAMPLED, 1)]]).unique()
    scales = degrees[sample].sqrt().view(-1, *[1] * (like.ndim - 1))
    return sample, torch.zeros_like(like).index_copy_(0, sample, torch.randn_like(like[sample]) * scales)


def with_backward(function: Callable[..., Tensor], x: Tensor, grad: Tensor) -> Step:
    leaf = x.detach().requires_grad_()

    def step() -> tuple[Tensor, ...]:
        out = function(leaf)
        return out, *torch.autograd.grad(out, leaf, grad)

    return step


def time_ms(
    steps: Mapping[str, Step], device: str, repeats: int = 5, rounds: int = 3, cpu_rounds: int = 9
) -> dict[str, float]:
    if device == "cpu":
        return timing.host_ms(steps, cpu_rounds)
    return timing.device_ms({name: partial(partial, step) for name, step in steps.items()}, rounds, repeats)


def compare(
    name: str,
    steps: Mapping[str, Step],
    device: str,
    targets: Mapping[str, float] | None = None,
    *,
    least_bytes: int = 0,
    rounds: int = 3,
    cpu_rounds: int = 9,
) -> Comparison:
    """Checks each peer's results against ours, then gives times and peak memory. A peer that cannot run is named."""
    ours, unable, working = steps[OURS](), {}, {OURS: steps[OURS]}
    for peer in (peer for peer in steps if peer != OURS):
        try:
            require_same(f"{name}: {peer}", steps[peer](), ours)
            working[peer] = steps[peer]
        except (torch.OutOfMemoryError, NotImplementedError) as error:
            unable[peer] = type(error).__name__
    del ours
    times = time_ms(working, device, rounds=rounds, cpu_rounds=cpu_rounds)
    peak = timing.host_peak_bytes if device == "cpu" else timing.peak_bytes
    floor = None
    if least_bytes:
        floor = least_bytes / timing.host_copy_bytes_per_ms() if device == "cpu" else timing.floor_ms(least_bytes)
    return Comparison(name, times, {who: peak(step) for who, step in working.items()}, {}, floor, targets or {}, unable)


def require_same(who: str, found: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
    for theirs, own in zip(found, ours, strict=True):
        error = ((theirs.float() - own.float()).norm() / own.float().norm()).item()
        if not error < (1e-3 if own.dtype == torch.float32 else 5e-2):
            raise AssertionError(f"{who} differs from opdock, with a relative error of {error}")
