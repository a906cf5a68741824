"""The log, and the OPDOCK_* variables, read once at import. A bad value is reported, and never stops the import."""

import logging
import os
from collections.abc import Hashable

from opdock.runtime.base.errors import unknown_name

log = logging.getLogger("opdock")

_warned: set[Hashable] = set()
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_LEVELS = {name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error")}


def warn_once(key: Hashable, message: str) -> None:
    if key not in _warned:
        _warned.add(key)
        log.warning("%s", message)


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def _items(variable: str) -> tuple[str, ...]:
    return tuple(item for part in _text(variable).split(",") if (item := part.strip()))


def _flag(variable: str) -> bool:
    value = _text(variable)
    if value and value not in _FLAGS:
        log.warning("%s is ignored: %s", variable, unknown_name("value", value, _FLAGS))
    return _FLAGS.get(value, False)


def _start_logging() -> None:
    levels = _LEVELS | {word: logging.INFO if on else logging.WARNING for word, on in _FLAGS.items()}
    value = _text("OPDOCK_LOG")
    if value in levels:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("opdock: %(message)s"))
        log.addHandler(handler)
        log.setLevel(levels[value])
        log.propagate = False  # a handler on the root logger would print each line again
    elif value:
        log.warning("OPDOCK_LOG is ignored: %s", unknown_name("level", value, _LEVELS))


_start_logging()
USE = _items("OPDOCK_USE")
DISABLE = _items("OPDOCK_DISABLE")
STRICT = _flag("OPDOCK_STRICT")
DEBUG = _flag("OPDOCK_DEBUG")
