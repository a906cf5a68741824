"""`opdock check`: the conformance suite, with progress, a table or JSON, and a command that reruns each failure."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opdock.cli.shared import AsJson, OpPattern, plugin_names, table
from opdock.runtime.plugins import registry

if TYPE_CHECKING:
    from opdock.testing.conformance.cases import Result
    from opdock.testing.conformance.isolated import Request

_OUTCOMES = ("passed", "failed", "skipped")


def check(
    plugin: Annotated[str | None, typer.Option(help="One plugin, or 'reference'. By default, all others.")] = None,
    op: OpPattern = "*",
    case: Annotated[str, typer.Option(help="A case's id, or a pattern such as '*:float16:strides:*'.")] = "*",
    device: Annotated[str | None, typer.Option(help="Where to run, such as 'npu' or 'cuda:1'.")] = None,
    simulate: Annotated[bool, typer.Option("--simulate", help="Run on a simulated accelerator.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check each kernel that a manifest claims. Exits with 1 if a case fails, a plugin is broken or no case runs."""
    from opdock.testing.conformance.cases import NothingToCheck
    from opdock.testing.conformance.isolated import Request

    results: list[Result] = []
    unchecked: dict[str, NothingToCheck] = {}
    names = plugin_names(plugin, op)
    notes = [note for owner in registry.installed if owner.name in names for note in owner.manifest.notes]
    for name in names:
        try:
            results += _with_progress(Request(name, op, case, device, simulate))
        except NothingToCheck as reason:
            unchecked[name] = reason
    counts: Counter[str] = Counter(result.outcome for result in results)
    ok = counts["passed"] > 0 and not counts["failed"] and not any(reason.is_fault for reason in unchecked.values())
    options = ["--simulate"] * simulate + ["--device", device or ""] * bool(device)
    reruns = {
        result.id: shlex.join(["opdock", "check", *options, "--plugin", result.plugin, "--case", result.id])
        for result in results
        if result.outcome == "failed"
    }
    if as_json:
        report = {
            "ok": ok,
            "simulated": simulate,
            **{outcome: counts[outcome] for outcome in _OUTCOMES},
            "unchecked": [{"plugin": name, "reason": str(reason)} for name, reason in unchecked.items()],
            "notes": notes,
            "cases": [dataclasses.asdict(result) | {"rerun": reruns.get(result.id)} for result in results],
        }
        typer.echo(json.dumps(report, indent=2))
    else:
        notes += [f"not checked: {name}: {reason}" for name, reason in unchecked.items()]
        total = ", ".join(f"{counts[outcome]} {outcome}" for outcome in _OUTCOMES) + ", with --simulate" * simulate
        if not counts["passed"] + counts["failed"]:
            total = "no case ran" + "; without a device, try --simulate or --plugin reference" * (not simulate)
        sections = _table(results), _skips(results), *_failures(results, reruns), "\n".join(notes), total
        typer.echo("\n\n".join(filter(None, sections)))
    raise typer.Exit(0 if ok else 1)


def _with_progress(request: Request) -> Iterator[Result]:
    """A bar on a terminal, and otherwise a line for each op and dtype. Both count the failures so far."""
    from rich import progress as bars
    from rich.console import Console

    from opdock.testing.conformance.isolated import run_isolated

    console, last, failures = Console(stderr=True), "", 0
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()
    options: dict[str, Any] = {"transient": True, "disable": not console.is_terminal, "redirect_stdout": False}
    with bars.Progress(*columns, bars.TimeElapsedColumn(), console=console, **options) as progress:
        task = progress.add_task(f"loading {request.plugin}", total=None)
        if not console.is_terminal:
            typer.echo(f"loading {request.plugin}", err=True)
        for done, (result, total) in enumerate(run_isolated(request), start=1):
            group = f"{result.plugin} {result.op} {result.dtype}"
            failures += result.outcome == "failed"
            state = group + f", {failures} failed so far" * bool(failures)
            progress.update(task, description=state, completed=done, total=total)
            if group != last and not console.is_terminal:
                typer.echo(f"[{done}/{total}] {state}", err=True)
            last = group
            yield result


def _table(results: list[Result]) -> str:
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        kernel = "/".join(dict.fromkeys([result.plugin, result.kernel]))
        groups.setdefault((kernel, result.op, result.dtype, result.device), []).append(result)
    rows = [
        (
            *key,
            *(str(sum(result.outcome == outcome for result in group)) for outcome in _OUTCOMES),
            " ".join(dict.fromkeys(result.check for result in group if result.outcome == "failed")),
        )
        for key, group in groups.items()
    ]
    headers = ["kernel", "op", "dtype", "device", *_OUTCOMES] + ["failing checks"] * any(row[-1] for row in rows)
    return table(headers, [row[: len(headers)] for row in rows]) if rows else ""


def _skips(results: list[Result]) -> str:
    reasons = Counter(result.message for result in results if result.outcome == "skipped")
    return "\n".join(f"skipped {count}: {reason}" for reason, count in reasons.items())


def _failures(results: list[Result], reruns: dict[str, str]) -> Iterator[str]:
    """The first failure of each kernel and check."""
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        if result.outcome == "failed":
            groups.setdefault((result.plugin, result.kernel, result.op, result.check), []).append(result)
    for first, *others in groups.values():
        more = f" (and {len(others)} more of this check)" * bool(others)
        yield f"FAILED {first.id}{more}\n  {first.message}\n  {reruns[first.id]}"
