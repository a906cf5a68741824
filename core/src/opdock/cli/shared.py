"""The options and the tables that the commands share."""

import fnmatch
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, NoReturn

import typer

from opdock.runtime.base.errors import unknown_name
from opdock.runtime.base.tables import render_table
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
OpPattern = Annotated[str, typer.Option("--op", help="An op's name, or a pattern such as 'llm.*'.")]


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return render_table(headers, rows, shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000)


def stop(message: str) -> NoReturn:
    typer.echo(f"opdock: {message}", err=True)
    raise typer.Exit(1)


def plugin_names(plugin: str | None, op: str) -> list[str]:
    """The plugins that `--plugin` chooses: by default all but the reference. Stops if it or `--op` names nothing."""
    installed = list(dict.fromkeys(installed.name for installed in registry.installed))
    if plugin not in (None, registry.REFERENCE, *installed):
        stop(unknown_name("plugin", plugin, [*installed, registry.REFERENCE]))
    ops = {*CATALOGUE, *(entry.op for installed in registry.installed for entry in installed.manifest.entries)}
    if not fnmatch.filter(ops, op):
        stop(unknown_name("op", op, ops))
    return installed if plugin is None else [plugin]
