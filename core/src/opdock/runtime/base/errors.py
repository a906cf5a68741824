"""The errors that opdock defines. A bad argument raises a plain ValueError or TypeError."""

import difflib
from collections.abc import Iterable


class FallbackError(RuntimeError):
    """Under `strict=True`, no plugin's kernel could run a call."""


class CompileError(RuntimeError):
    """Raised by a kernel that cannot be built on this machine. Core disables it and runs the next one."""


class PluginError(Exception):
    """A manifest, hook or kernel breaks the plugin contract."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`."""
    names = sorted(set(known))
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {kind} {name!r}{hint}; known: {', '.join(names) or 'none'}"
