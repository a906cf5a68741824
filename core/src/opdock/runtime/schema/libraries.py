"""Other packages' ops. The entry point `FAMILY = "module"` names the module that defines the ops `FAMILY.*`."""

import fnmatch
import functools
import importlib
import re

from opdock.runtime.base.entry_points import EntryPoint, entry_points
from opdock.runtime.base.environment import log

GROUP = "opdock.ops"

failures: dict[EntryPoint, str] = {}  # a module that failed is not run again, as it may have defined some of its ops


@functools.cache
def installed() -> tuple[EntryPoint, ...]:
    return tuple(sorted(entry_points(GROUP)))


def matching(pattern: str) -> list[EntryPoint]:
    """The libraries that may define an op of this name, or one that matches this pattern."""
    family = re.sub(r"\*.*", "*", pattern.partition(".")[0])  # a star can stand for the dot too
    return [library for library in installed() if fnmatch.fnmatchcase(library.name, family)]


def load(pattern: str) -> list[str]:
    """Import the `matching` libraries, and say what went wrong with any of them."""
    return [problem for library in matching(pattern) if (problem := _import(library))]


def _import(library: EntryPoint) -> str | None:
    if library not in failures:
        try:
            importlib.import_module(library.value)
        except (Exception, SystemExit) as error:
            log.debug("the ops of %s cannot be imported", library.distribution, exc_info=True)
            failures[library] = (
                f"{library.distribution} defines the {library.name!r} ops in {library.value}, "
                f"and importing that raised {type(error).__name__}: {error}"
            )
    return failures.get(library)
