"""A device's facts: its family's table in the manifest, with the cores that the device reports."""

import sys
from importlib.resources import files
from typing import Any

from opdock.plugin import Chip

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# How the names begin. Plain "Ascend910B" is the first 910, which has no separate vector cores.
_FAMILIES = {
    "910b": ("Ascend910B1", "Ascend910B2", "Ascend910B3", "Ascend910B4"),
    "a3": ("Ascend910_93",),
    "950": ("Ascend910_95", "Ascend950"),
}


def family(name: str) -> str | None:
    return next((table for table, prefixes in _FAMILIES.items() if name.startswith(prefixes)), None)


def facts(properties: Any) -> Chip:
    """From torch_npu's device properties, whose core counts may be missing or 0."""
    tables = tomllib.loads((files("opdock_ascend") / "opdock.toml").read_text("utf-8"))["chips"]
    cores = {f"{kind}_cores": getattr(properties, f"{kind}_core_num", 0) for kind in ("vector", "cube")}
    return {"name": properties.name, **tables[family(properties.name)], **{k: n for k, n in cores.items() if n > 0}}
