"""When simulated work runs: only once the host waits for it, and then in the worst order that its waits allow.

Each piece of work has a vector clock: for each stream, how much of it must have run first. Two pieces that touch the
same bytes with neither in the other's clock are a race. The one issued later runs first, and the pair is logged.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from opdock.testing.simulator.memory import POISON, Access, Block


@dataclass(eq=False)
class Queue:
    """A stream. Its counters are ticks: the first piece of work on it has tick 1."""

    device: int
    label: str
    placed: int = 0
    done: int = 0
    pending: deque[Work] = field(default_factory=deque)
    unseen: deque[Work] = field(default_factory=deque)  # placed, and not yet known by the host to have finished
    freed: list[Block] = field(default_factory=list)


@dataclass(eq=False)
class Work:
    name: str
    queue: Queue
    run: Callable[[], object] | None = None
    touches: list[tuple[Block, Access]] = field(default_factory=list)
    after: Work | None = None  # on another stream
    issued: int = 0  # `issued`, `placed` and `seen` are moments on the scheduler's one counter
    placed: int = 0
    seen: int | None = None
    tick: int = 0
    clock: dict[Queue, int] = field(default_factory=dict)
    rivals: list[Work] = field(default_factory=list)  # issued later, in a race with this
    polled: bool = False
    finished_ns: int = 0

    def follows(self, other: Work) -> bool:
        return other.tick <= self.clock.get(other.queue, 0) or (other.seen is not None and other.seen < self.placed)


class Scheduler:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # autograd issues work from threads of its own
        self.uses_host_queue = False
        self.races: dict[str, None] = {}
        self._host_queue: deque[Callable[[], None]] = deque()
        self._moments = itertools.count(1)
        self._blocked: list[Queue] = []

    def issue(self, work: Work, *, direct: bool = False) -> Work:
        """Queue work as the framework does, or with `direct` as a driver call does, past the host queue."""
        with self.lock:
            work.issued = next(self._moments)
            if direct:
                self._place(work)
            else:
                self._in_order(lambda: self._place(work))
        return work

    def drain_host_queue(self) -> None:
        with self.lock:
            while self._host_queue:
                self._host_queue.popleft()()

    def wait(self, works: Iterable[Work]) -> None:
        """Block the host until this work, which has been placed, has run."""
        with self.lock:
            errors: list[Exception] = []
            for work in sorted(works, key=lambda work: -work.issued):
                with _as_on_a_device():
                    self._advance(work.queue, work.tick, errors)
                moment = next(self._moments)
                for queue, tick in work.clock.items():
                    while queue.unseen and queue.unseen[0].tick <= tick:
                        queue.unseen.popleft().seen = moment
            if errors:
                raise errors[0]

    def poll(self, work: Work) -> bool:
        """Whether it has finished. It has not at the first asking and has at the second, so that polling loops end."""
        with self.lock:
            self.drain_host_queue()
            if work.polled or not any(w.run for queue, tick in work.clock.items() for w in _up_to(queue, tick)):
                self.wait([work])
            work.polled = True
            return work.seen is not None

    def reuse(self, queue: Queue) -> None:
        """Overwrite what was freed on this stream while another still needs it, as the memory's next user may."""

        def overwrite(block: Block, issued: int) -> None:
            known = queue.pending[-1].clock if queue.pending else {}
            others = [
                works for other, works in block.pending.items() if other is not queue and other not in block.recorded
            ]
            if any(work.tick > known.get(work.queue, 0) for works in others for work in works):
                whole = [(block, Access(0, block.size, True))]
                name = "the next user of freed memory (record_stream is missing)"
                self._place(Work(name, queue, lambda: block.bytes(0, block.size).fill_(POISON), whole, issued=issued))

        with self.lock:
            while queue.freed:
                self._in_order(partial(overwrite, queue.freed.pop(), next(self._moments)))

    def _in_order(self, step: Callable[[], None]) -> None:
        self._host_queue.append(step)
        if not self.uses_host_queue:
            self.drain_host_queue()

    def _place(self, work: Work) -> None:
        queue = work.queue
        queue.placed = work.tick = queue.placed + 1
        work.placed = next(self._moments)
        for earlier in (queue.unseen[-1] if queue.unseen else None, work.after):
            for other, tick in earlier.clock.items() if earlier else ():
                if other.unseen and other.unseen[0].tick <= tick and tick > work.clock.get(other, 0):
                    work.clock[other] = tick
        work.clock[queue], work.after = work.tick, None
        for block, access in work.touches:
            for rival in _racing(work, block, access):
                first, second = sorted((work, rival), key=lambda work: work.issued)
                first.rivals.append(second)
            block.pending.setdefault(queue, {}).setdefault(work, []).append(access)
        queue.pending.append(work)
        queue.unseen.append(work)

    def _advance(self, queue: Queue, tick: int, errors: list[Exception]) -> None:
        while queue.done < tick:
            work = queue.pending[0]
            self._blocked.append(queue)
            try:
                for rival in work.rivals:
                    if all(rival.clock.get(blocked, 0) <= blocked.done for blocked in self._blocked):
                        self._advance(rival.queue, rival.tick, errors)
                for other, other_tick in work.clock.items():
                    if other is not queue:
                        self._advance(other, other_tick, errors)
            finally:
                self._blocked.pop()
            queue.done = queue.pending.popleft().tick
            try:
                self._execute(work)
            except Exception as error:
                errors.append(RuntimeError(f"{work.name} failed on {queue.label}: {error}"))
                errors[-1].__cause__ = error

    def _execute(self, work: Work) -> None:
        run, touches = work.run, work.touches
        work.run, work.touches, work.rivals = None, [], []
        for block, _ in touches:
            block.pending[work.queue].pop(work, None)
        before = [block.bytes(a.start, a.end).clone() if a.writes is None else None for block, a in touches]
        if run:
            run()
        work.finished_ns = time.perf_counter_ns()
        for (block, access), old in zip(touches, before, strict=True):
            if old is not None:
                self._log(work, block, access._replace(writes=False))
                changed = (block.bytes(access.start, access.end) != old).nonzero()
                if not len(changed):
                    continue
                access = Access(access.start + int(changed[0]), access.start + int(changed[-1]) + 1, True)
            self._log(work, block, access)

    def _log(self, work: Work, block: Block, access: Access) -> None:
        for (_, earlier), other in block.history.items():
            if other is not work and access.conflicts_with(earlier):
                pair = sorted([(other, earlier), (work, access)], key=lambda side: side[0].issued)
                first, second = (f"{w.name} {'writes' if a.writes else 'reads'} on {w.queue.label}" for w, a in pair)
                if not work.follows(other):
                    self.races[f"{first}, and {second} with no wait between them"] = None
                elif other.issued > work.issued:
                    self.races[f"{first}, and {second} while that is still in the host queue"] = None
        block.history[work.queue, access] = work


def _racing(work: Work, block: Block, access: Access) -> Iterator[Work]:
    for queue, works in block.pending.items():
        for other, accesses in works.items() if queue is not work.queue else ():
            if not work.follows(other) and any(map(access.conflicts_with, accesses)):
                yield other


def _up_to(queue: Queue, tick: int) -> Iterator[Work]:
    return itertools.takewhile(lambda work: work.tick <= tick, queue.pending)


@contextmanager
def _as_on_a_device() -> Iterator[None]:
    """Work runs on whichever thread waits for it, and must not see that thread's modes."""
    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
    ):
        yield
