"""The `opdock` command."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import typer

from opdock.cli.bench import bench
from opdock.cli.check import check
from opdock.cli.info import info
from opdock.cli.new_plugin import new_plugin
from opdock.cli.waiting import plugins_with_commands
from opdock.runtime.base.environment import log
from opdock.runtime.plugins import registry
from opdock.runtime.plugins.loading import Plugin

_BUILT_IN: dict[str, Callable[..., Any]] = {"info": info, "check": check, "bench": bench, "new-plugin": new_plugin}


def build_app(plugins: Iterable[Plugin] | None = None) -> typer.Typer:
    """With the commands of these plugins, which it imports. By default, of all."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Inspect, check, time and create opdock's plugins.")(lambda: None)
    commands = dict(_BUILT_IN)
    for plugin in registry.installed if plugins is None else plugins:
        for name, command in plugin.commands().items():
            try:
                if name in commands:
                    raise ValueError("that name is taken")
                # Typer reads every command's signature at start, so one that it cannot read would stop them all.
                checker = typer.Typer()
                checker.command(name)(command)
                typer.main.get_command(checker)
                commands[name] = command
            except Exception as error:
                log.warning("skipped the command %r of plugin %s: %s", name, plugin.name, error)
    for name, command in commands.items():
        app.command(name)(command)
    return app


def main() -> None:
    command = next((word for word in sys.argv[1:2] if not word.startswith("-")), None)
    with contextlib.redirect_stdout(sys.stderr):  # a plugin may print when it is imported
        app = build_app([] if command in _BUILT_IN else plugins_with_commands(command))
    app(prog_name="opdock")
