"""The caches of bound kernels, which must all be emptied when the set of usable kernels changes."""

from collections.abc import Hashable
from typing import Any

_caches: list[dict[Hashable, Any]] = []


def new_cache() -> dict[Hashable, Any]:
    """A plain dict, for the speed of reading it."""
    cache: dict[Hashable, Any] = {}
    _caches.append(cache)
    return cache


def invalidate() -> None:
    for cache in _caches:
        cache.clear()
