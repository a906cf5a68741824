"""Reads installed packages' entry points, importing none of them."""

import importlib.metadata
import re
from collections.abc import Iterator
from typing import NamedTuple

from opdock.runtime.base.environment import log


class EntryPoint(NamedTuple):
    name: str
    value: str
    distribution: str
    version: str


def entry_points(group: str) -> Iterator[EntryPoint]:
    """In the order of sys.path."""
    # `entry_points()` parses every distribution's file and raises if any is damaged, so each is read on its own.
    seen = set()
    for distribution in importlib.metadata.distributions():
        try:
            if group not in (distribution.read_text("entry_points.txt") or ""):
                continue
            metadata = distribution.metadata
            name, version = re.sub(r"[-_.]+", "-", metadata["Name"]).lower(), metadata["Version"]
            points = distribution.entry_points.select(group=group)
        except Exception as error:
            log.warning("skipped damaged package metadata in %s: %r", distribution.locate_file(""), error)
            continue
        if name not in seen:  # the same distribution further down sys.path is shadowed, as its package is
            seen.add(name)
            yield from (EntryPoint(point.name.lower(), point.value, name, version) for point in points)
