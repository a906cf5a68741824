"""What a `patch` did, and what is said when a replaced module runs its own code after all."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from opdock.runtime.base.environment import warn_once
from opdock.runtime.base.errors import FallbackError
from opdock.runtime.base.tables import render_table
from opdock.runtime.selection import policy


@dataclass(frozen=True)
class Entry:
    """One module. `reason` says why it was left alone, and is empty if it was replaced."""

    path: str
    class_name: str
    op: str  # empty if no op fits
    reason: str = ""
    kind: str = ""  # such as "norm"


@dataclass(frozen=True, repr=False)
class Report:
    replaced: tuple[Entry, ...]
    skipped: tuple[Entry, ...]
    note: str = ""  # if little was replaced

    def __repr__(self) -> str:
        done, total = (Counter(e.kind or e.class_name for e in entries) for entries in (self.replaced, self._all))
        rows = [(kind, f"{done[kind]} of {count}", self._ops(kind)) for kind, count in total.items()]
        kept = Counter((entry.class_name, entry.reason) for entry in self.skipped)
        lines = [f"kept {count} {name}: {reason}" for (name, reason), count in kept.items()]
        note = self.note if self.replaced else "Nothing was replaced, so the model runs as before."
        return "\n".join(filter(None, [render_table(("kind", "replaced", "op"), rows), *lines, note]))

    @property
    def _all(self) -> tuple[Entry, ...]:
        return *self.replaced, *self.skipped

    def _ops(self, kind: str) -> str:
        return ", ".join(sorted({entry.op for entry in self.replaced if (entry.kind or entry.class_name) == kind}))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _announce(message: str, strict: bool, policy_text: Any) -> bool:
    """Whether to raise, or else log. Dynamo runs this as it traces, and could trace neither the log nor the policy."""
    if strict or (policy_text is not None and policy.Policy.decode(policy_text).strict):
        return True
    warn_once(message, message)
    return False


def fall_back(class_name: str, reason: str, *, strict: bool, is_optional: bool) -> None:
    """Before a replaced module runs its own code. `opdock.use(strict=True)` forbids that too, unless it is optional."""
    message = f"{class_name} was patched, but runs its own code: {reason}"
    if _announce(message, strict, None if is_optional else policy.ambient.policy):
        raise FallbackError(f"{class_name} would run its own code, and strict is set: {reason}")
