"""What selection decided for a call, and the recording of those decisions."""

import contextlib
import contextvars
import enum
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opdock.runtime.base.tables import render_table


class Cause(enum.Enum):
    """Why a kernel does not run a call, for code to go by. The `reason` beside it is for people."""

    NOT_ASKED = enum.auto()  # `use` names another, or it is opt-in
    OTHER_DEVICE = enum.auto()
    UNSUPPORTED = enum.auto()  # by its manifest, its plan or this machine
    EMPTY = enum.auto()  # core runs calls with an empty tensor
    OUTRANKED = enum.auto()
    NOT_READY = enum.auto()  # its plugin is unavailable, broken or turned off
    FAULT = enum.auto()  # it failed to compile, to plan or its self-test, or its manifest has a mistake
    WAITING = enum.auto()  # its self-test cannot run now
    TRACING = enum.auto()  # its self-test runs when the traced graph does


@dataclass(frozen=True)
class Rejection:
    plugin: str
    kernel: str
    reason: str
    cause: Cause

    def __str__(self) -> str:
        return f"{self.plugin}{'/' * bool(self.kernel)}{self.kernel}: {self.reason}"


@dataclass(frozen=True)
class Decision:
    """The kernel that runs a call, its plan, and why each other candidate does not."""

    op: str
    plugin: str
    kernel: str
    plan: Any
    rejected: tuple[Rejection, ...]
    evidence: str | None = None  # on the call's device; None for the reference
    notes: tuple[str, ...] = ()  # from `explain`: why the kernel is untried, and what its plugin has turned off

    def __str__(self) -> str:
        lines = [
            f"{self.op} -> {self.plugin}" + (f"/{self.kernel} (evidence: {self.evidence})" if self.evidence else "")
        ]
        if self.plan is not None:
            lines.append(f"  plan: {self.plan}")
        lines += [f"  rejected {rejection}" for rejection in self.rejected]
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])


class Calls(list[Decision]):
    """The decisions that `record` collected, in order."""

    def summary(self) -> str:
        """A table of how often each kernel ran."""
        counts = Counter((call.op, call.plugin, call.kernel, call.evidence or "-") for call in self)
        rows = [(*key, str(count)) for key, count in sorted(counts.items())]
        return render_table(("op", "plugin", "kernel", "evidence", "calls"), rows)


recordings: dict[int, Calls] = {}  # all that are open, in any thread
_own: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("opdock_recordings", default=())


@contextlib.contextmanager
def record() -> Iterator[Calls]:
    """Collect the Decision of every op whose forward runs during the block.

    It also sees other threads, such as autograd's when a checkpoint is recomputed, unless they record for themselves.
    """
    calls = Calls()
    recordings[id(calls)] = calls
    token = _own.set((*_own.get(), id(calls)))
    try:
        yield calls
    finally:
        del recordings[id(calls)]
        _own.reset(token)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the ops that core runs for its own checks out of the user's recordings."""
    token = _own.set(())
    try:
        with record():
            yield
    finally:
        _own.reset(token)


def note(decision: Decision) -> None:
    open_now = recordings.copy()
    for calls in [open_now[key] for key in _own.get() if key in open_now] or open_now.values():
        calls.append(decision)
