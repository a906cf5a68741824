"""What a benchmark yields, and the JSON file that holds a run."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

OURS, BEST = "opdock", "best"


@dataclass(frozen=True)
class Comparison:
    """One workload, by contender."""

    name: str
    ms: Mapping[str, float]  # eager
    peak_bytes: Mapping[str, int]
    replay_ms: Mapping[str, float] = field(default_factory=dict)  # as a CUDA graph
    floor_ms: float | None = None
    targets: Mapping[str, float] = field(default_factory=dict)  # the speed-up wanted over a peer, or over the BEST
    unable: Mapping[str, str] = field(default_factory=dict)  # peers that could not run, and why

    @property
    def speedups(self) -> dict[str, float]:
        return _speedups(self.ms)

    @property
    def replay_speedups(self) -> dict[str, float]:
        return _speedups(self.replay_ms)

    @property
    def over_floor(self) -> float | None:
        """Of the replay where there is one, as the floor leaves the host out."""
        return self.replay_ms.get(OURS, self.ms[OURS]) / self.floor_ms if self.floor_ms else None

    @property
    def missed(self) -> list[str]:
        found = self.speedups | {BEST: min(self.speedups.values(), default=0.0)}
        return [peer for peer, wanted in self.targets.items() if peer in found and round(found[peer], 2) < wanted]


def _speedups(times: Mapping[str, float]) -> dict[str, float]:
    return {peer: time / times[OURS] for peer, time in times.items() if peer != OURS}


@dataclass(frozen=True)
class Figure:
    """A single number, for what has no peer that does the same work."""

    name: str
    value: float
    unit: str
    beside: str
    target: str = ""


Result = Comparison | Figure


@dataclass
class Group:
    """Results that are measured and stored together, and their machine."""

    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)


Run = dict[str, Group]


def save(run: Run, path: Path) -> None:
    """One line for each result, so that a new run's diff can be read."""
    groups = [
        f'{json.dumps(name)}: {{"machine": {json.dumps(group.machine)}, "results": [\n'
        + ",\n".join(json.dumps(asdict(result), ensure_ascii=False) for result in group.results)
        + "\n]}"
        for name, group in run.items()
    ]
    path.write_text("{\n" + ",\n".join(groups) + "\n}\n", encoding="utf-8")


def load(path: Path) -> Run:
    return {
        name: Group(group["machine"], [Comparison(**row) if "ms" in row else Figure(**row) for row in group["results"]])
        for name, group in json.loads(path.read_text(encoding="utf-8")).items()
    }
