"""The caches of Routes, which must all be emptied when the set of usable kernels changes."""

from collections.abc import Hashable
from typing import Any

from opdock.runtime.base import forks

SIZE = 1024  # per op and lane; an entry holds a plan and no tensor

generation = 0
_caches: list[dict[Hashable, Any]] = []
_lock = forks.brief_lock()


def new_cache() -> dict[Hashable, Any]:
    """A plain dict, for the speed of reading it. Write to it with `remember`."""
    cache: dict[Hashable, Any] = {}
    _caches.append(cache)
    return cache


def remember(cache: dict[Hashable, Any], key: Hashable, value: Any, as_of: int) -> None:
    """Store what was worked out in generation `as_of`, unless that has passed."""
    with _lock:
        if as_of == generation:
            if len(cache) >= SIZE:
                del cache[next(iter(cache))]
            cache[key] = value


def invalidate() -> None:
    global generation
    with _lock:
        generation += 1
        for cache in _caches:
            cache.clear()
