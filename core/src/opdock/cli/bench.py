"""`opdock bench`: each kernel on this machine, timed against the reference."""

import contextlib
import json
import sys
from typing import Annotated, Any

import typer

from opdock.cli.shared import AsJson, OpPattern, plugin_names, stop, table
from opdock.cli.waiting import load
from opdock.runtime.plugins.registry import REFERENCE


def bench(
    plugin: Annotated[str | None, typer.Option(help="One plugin. By default, all that are ready.")] = None,
    op: OpPattern = "*",
    rows: Annotated[int | None, typer.Option(min=1, help="The inputs' size: 8192, or 256 on the CPU.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time each kernel against the reference, once it is right on a sample. Exits with 1 if one is wrong."""
    from opdock.testing.conformance.cases import NothingToCheck, find_targets
    from opdock.testing.timing import compare

    targets, notes = [], []
    with contextlib.redirect_stdout(sys.stderr):  # vendor runtimes print banners when they load
        for name in plugin_names(plugin, op):
            load(name)
            try:
                targets += find_targets(name, op)
            except NothingToCheck as reason:
                notes.append(f"not timed: {name}: {reason}")
        if not targets and plugin is None:
            notes.append("no plugin has a kernel that runs here, so the reference is timed alone")
            with contextlib.suppress(NothingToCheck):
                targets = find_targets(REFERENCE, op)
        if not targets:
            stop("\n".join(notes))
        timings = [compare(target, rows or (256 if target.device.type == "cpu" else 8192)) for target in targets]
    if as_json:
        typer.echo(json.dumps({"results": timings, "notes": notes}, indent=2))
    else:
        typer.echo("\n\n".join(filter(None, [_table(timings), "\n".join(notes)])))
    raise typer.Exit(int(any(timing["failed"] for timing in timings)))


def _table(timings: list[dict[str, Any]]) -> str:
    def cells(times: dict[str, float] | None) -> list[str]:
        return (
            [f"{times['ms']:.3f}", f"{times['reference_ms']:.3f}", f"{times['speedup']:.2f}x"] if times else ["-"] * 3
        )

    keys = "kernel", "op", "dtype", "device", "shape"
    headers = *keys, "forward ms", "reference", "speed-up", "with backward", "reference", "speed-up", "note"
    return table(
        headers,
        [[*(str(t[key]) for key in keys), *cells(t["forward"]), *cells(t["training"]), t["note"]] for t in timings],
    )
