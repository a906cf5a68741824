"""The options and the tables that the commands share."""

import fnmatch
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, NoReturn

import typer

from opdock.cli import waiting
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.base.tables import render_table
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE, why_unknown

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
OpPattern = Annotated[str, typer.Option("--op", help="An op's name, or a pattern such as 'llm.*'.")]


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return render_table(headers, rows, shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000)


def stop(message: str) -> NoReturn:
    typer.echo(f"opdock: {message}", err=True)
    raise typer.Exit(1)


def plugin_names(plugin: str | None, op: str) -> list[str]:
    """The plugins that `--plugin` chooses: by default all but the reference. Stops if it or `--op` names nothing."""
    if plugin not in _installed() or not fnmatch.filter(_ops(), op):  # a package's ops may come with its own kernels
        waiting.load_ops(op)
    if plugin not in (None, registry.REFERENCE, *_installed()):
        stop(unknown_name("plugin", plugin, [*_installed(), registry.REFERENCE]))
    if not fnmatch.filter(_ops(), op):
        stop(why_unknown(op))
    return _installed() if plugin is None else [plugin]


def _installed() -> list[str]:
    return list(dict.fromkeys(plugin.name for plugin in registry.installed))


def _ops() -> set[str]:
    return {*CATALOGUE, *(op for plugin in registry.installed for op in plugin.manifest.by_op)}
