"""TOML, whose parser is imported at its first use so that `import opdock` does not pay for it."""

import pkgutil
import sys
from typing import Any


def parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def read_toml(path: str) -> dict[str, Any]:
    """One of core's own files, which may be in a zip."""
    return parse_toml((pkgutil.get_data("opdock", path) or b"").decode())
