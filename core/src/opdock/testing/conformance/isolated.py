"""Runs a plugin's cases in a new process: a kernel may crash it, and a process can simulate only one device type."""

import contextlib
import dataclasses
import faulthandler
import multiprocessing
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from opdock.testing.conformance.cases import NothingToCheck, Result, find_cases


@dataclass(frozen=True)
class Request:
    plugin: str
    op: str
    case: str
    device: str | None
    simulate: bool


def run_isolated(request: Request) -> Iterator[tuple[Result, int]]:
    """Each result as it comes, with the number of cases. Raises NothingToCheck."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(request, sender))
    worker.start()
    sender.close()
    planned: list[Result] = []
    done = 0
    try:
        with contextlib.suppress(EOFError):
            planned = receiver.recv()
            if isinstance(planned, NothingToCheck):
                raise planned
            while done < len(planned):
                yield receiver.recv(), len(planned)
                done += 1
        worker.join()
    finally:
        worker.kill()
        worker.join()
    code = worker.exitcode or 0
    death = f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
    if not planned:
        raise NothingToCheck(f"while it was loading, {death}")
    for position, result in enumerate(planned[done:]):
        yield result if position else dataclasses.replace(result, outcome="failed", message=death), len(planned)


def _work(request: Request, sender: Connection) -> None:
    os.dup2(2, 1)  # kernels and vendors' runtimes print, and the parent's output may be JSON
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    faulthandler.enable()
    try:
        cases = find_cases(**dataclasses.asdict(request))
    except NothingToCheck as reason:
        sender.send(reason)
        return
    sender.send([case.as_result("skipped", "not run, as the process had died") for case in cases])
    for case in cases:
        sender.send(case.result())
