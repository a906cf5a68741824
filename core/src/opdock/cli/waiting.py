"""Loads plugins for the command, naming one that is slow and going on without one that hangs."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import typer

from opdock.runtime.plugins import registry
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.schema import libraries

SLOW, HUNG = 5.0, 120.0  # seconds. A vendor's runtime can take a minute to start
_CAN_FORK = sys.platform == "linux"  # elsewhere each process must import torch again


@contextlib.contextmanager
def watch(what: str, advice: str = "") -> Iterator[None]:
    """Name `what` if the block is slow, and raise TimeoutError in it if it hangs.

    It stays on the main thread, which vendors' runtimes expect. So only a wait that a signal can end is ended.
    """

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError(f"it had not finished after {HUNG:g} s")

    notice = threading.Timer(SLOW, _say, [f"{what} is still loading after {SLOW:g} s{advice}"])
    with contextlib.ExitStack() as stack:
        notice.start()
        stack.callback(notice.cancel)
        if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, give_up))
            stack.callback(signal.setitimer, signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, HUNG))
        yield


def load(name: str) -> None:
    """Import and probe the plugin of this name. One that hangs is then broken."""
    for plugin in registry.installed:
        if plugin.name == name:
            with watch(f"the plugin {plugin.name}", _advice(plugin)):
                _ = plugin.status


def load_ops(pattern: str) -> list[str]:
    """Import the packages that may define ops which match, and say what went wrong with any of them."""
    problems = []
    for library in libraries.matching(pattern):
        with watch(f"the package {library.distribution}"), contextlib.redirect_stdout(sys.stderr):
            problems += libraries.load(library.name)
    return problems


def plugins_with_commands(wanted: str | None) -> list[Plugin]:
    """The plugin that has the `wanted` command, or else all that have any.

    Each is first imported in a process of its own, which can be ended whatever it waits for.
    """
    context: Any = multiprocessing.get_context("fork" if _CAN_FORK else "spawn")
    waiting: dict[Any, Plugin] = {}
    found: list[Plugin] = []
    with contextlib.ExitStack() as stack:
        for plugin in (plugin for plugin in registry.installed if plugin.is_installed and not plugin.is_ruled_out):
            receiver, sender = context.Pipe(duplex=False)
            scout = context.Process(target=_send_commands, args=(plugin.name, sender))
            scout.start()
            stack.callback(scout.join)
            stack.callback(scout.kill)
            sender.close()
            waiting[stack.enter_context(receiver)] = plugin
        start = time.monotonic()
        first = SLOW if _CAN_FORK else 6 * SLOW
        for limit in (first, HUNG) if wanted else (first,):
            while waiting and (ready := multiprocessing.connection.wait(waiting, start + limit - time.monotonic())):
                for receiver in ready:
                    plugin = waiting.pop(receiver)
                    commands = _receive(receiver, plugin)
                    if wanted in commands:
                        return [plugin]
                    found += [plugin] * bool(commands)
            outcome = "" if wanted and limit == first else ", so its commands are left out"
            for plugin in waiting.values():
                _say(f"the plugin {plugin.name} is still loading after {limit:g} s{outcome}{_advice(plugin)}")
    return sorted(found, key=registry.installed.index)


def _send_commands(name: str, sender: Connection) -> None:
    with open(os.devnull, "w") as nowhere:  # it prints the same when the command imports it
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    sender.send(list(next(plugin for plugin in registry.installed if plugin.name == name).commands()))


def _receive(receiver: Any, plugin: Plugin) -> list[str]:
    try:
        return list(receiver.recv())
    except EOFError:
        _say(f"the plugin {plugin.name} crashes when it is imported{_advice(plugin)}")
        return []


def _advice(plugin: Plugin) -> str:
    return f"; OPDOCK_DISABLE={plugin.name} turns it off"


def _say(message: str) -> None:
    typer.echo(f"opdock: {message}", err=True)
