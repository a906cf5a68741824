"""python -m benchmarks.report [--chart]: rewrites docs/performance.md from the runs in docs/performance/."""

import argparse
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

from benchmarks.results import OURS, Comparison, Figure, Group, Run, load
from tools.pages import DOCS, table, with_sections

PAGE, RUNS = DOCS / "performance.md", DOCS / "performance"
_HEADER = "workload", "ms", "speed-up over each peer", "replayed", "over floor", "MB, ours / peer's", "target"


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 999.5 else f"{value:.0f}"


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 9.995 else f"{ratio:.0f}×"  # noqa: RUF001


def _over_peers(speedups: Mapping[str, float]) -> list[str]:
    ranked = sorted(speedups.items(), key=lambda pair: pair[1])
    return [f"**{peer} {_times(ratio)}**" if ratio < 0.995 else f"{peer} {_times(ratio)}" for peer, ratio in ranked]


def _cells(row: Comparison) -> list[str]:
    best = min(row.speedups, key=row.speedups.__getitem__, default="")
    megabytes = [row.peak_bytes[who] / 1e6 for who in (OURS, best) if who in row.peak_bytes]
    targets = [f"{peer} {wanted:g}" + ": **missed**" * (peer in row.missed) for peer, wanted in row.targets.items()]
    return [
        row.name,
        _figure(row.ms[OURS]),
        ", ".join([*_over_peers(row.speedups), *(f"{peer} cannot" for peer in row.unable)]),
        "".join(_over_peers(row.replay_speedups)[:1]),
        _times(row.over_floor) if row.over_floor else "",
        " / ".join(f"{size:.0f}" if size >= 10 else f"{size:.1f}" for size in megabytes),
        ", ".join(targets),
    ]


def _figures(rows: Sequence[Figure]) -> str:
    cells = [(row.name, f"{_figure(row.value)} {row.unit}", row.beside, row.target) for row in rows]
    return table(("what", OURS, "beside it", "target"), cells)


def _group(name: str, group: Group) -> str:
    device, *rest = (f"{key} {value}" if key != "device" else value for key, value in group.machine.items())
    parts = [f"### {name}", f"On {device}: {', '.join(rest)}."]
    if compared := [_cells(result) for result in group.results if isinstance(result, Comparison)]:
        used = [any(column) for column in zip(*compared, strict=True)]
        parts.append(table(list(compress(_HEADER, used)), [list(compress(row, used)) for row in compared]))
    if figures := [result for result in group.results if isinstance(result, Figure)]:
        parts.append(_figures(figures))
    return "\n\n".join(parts)


def markdown(run: Run) -> str:
    return "\n\n".join(_group(name, group) for name, group in run.items())


def page() -> str:
    """The page, with each run's tables in the section that has its file's name."""
    return with_sections(PAGE, {path.stem: markdown(load(path)) for path in sorted(RUNS.glob("*.json"))})


def draw(run: Run, path: Path) -> None:
    """A bar for each row that has a target, to its speed-up over the fastest peer."""
    import matplotlib.pyplot as plt

    rows = [row for group in run.values() for row in group.results if isinstance(row, Comparison) and row.targets]
    ratios, places = [min(row.speedups.values()) for row in rows], range(len(rows))
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9}):
        figure, axes = plt.subplots(figsize=(9, 0.22 * len(rows) + 0.9), layout="constrained")
        colours = ["#d9822b" if row.missed else "#2b6cb0" for row in rows]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
        axes.bar_label(bars, list(map(_times, ratios)), padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.set(xlim=(min(*ratios, 1) / 1.7, max(ratios) * 1.6), ylim=(len(rows) - 0.3, -0.7))
        axes.set_yticks(places, [row.name for row in rows])
        axes.set_xlabel("speed-up over the fastest peer\norange: a missed target")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--chart", action="store_true", help="draw the chart too, which needs matplotlib")
    options = parser.parse_args()
    PAGE.write_text(page(), encoding="utf-8")
    if options.chart:
        draw(load(RUNS / "gpu.json"), RUNS / "gpu.svg")
