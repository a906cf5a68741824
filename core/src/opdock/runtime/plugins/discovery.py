"""Finds installed plugins and reads their manifests, importing none of them."""

from __future__ import annotations

import importlib.util
import os
import pkgutil
from typing import TYPE_CHECKING, Any

from opdock.runtime.base import environment
from opdock.runtime.base.entry_points import entry_points
from opdock.runtime.base.errors import PluginError, unknown_name
from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import NAME, Manifest, read_manifest

if TYPE_CHECKING:
    from importlib.abc import Traversable

GROUP = "opdock.plugins"
RESERVED = ("auto", "reference")


def discover() -> list[Plugin]:
    plugins: list[Plugin] = []
    owners: dict[str, str] = {}
    # Of two distributions that want the name X, opdock-X keeps it; otherwise the first on sys.path.
    points = sorted(entry_points(GROUP), key=lambda point: (point.name, point.distribution != f"opdock-{point.name}"))
    for name, package, distribution, version in points:
        try:
            if name in owners:
                raise PluginError(f"duplicate name: {owners[name]} and {distribution} both register {name!r}")
            owners[name] = distribution
            check_plugin_name(name)
            plugin = Plugin(name, version, read_manifest(_manifest_path(package)), package)
        except Exception as error:
            plugin = Plugin(name, version, Manifest())
            plugin.retire("broken", str(error) if isinstance(error, PluginError) else repr(error))
        if name in environment.DISABLE:
            plugin.retire("disabled", "named in OPDOCK_DISABLE")
        plugins.append(plugin)
    for name in environment.DISABLE:
        if name not in owners:
            environment.log.warning("OPDOCK_DISABLE names an %s", unknown_name("plugin", name, owners))
    return plugins


def check_plugin_name(name: str) -> None:
    if name in RESERVED or not NAME.fullmatch(name):
        raise PluginError(
            f"the plugin name is {name!r}; expected lower-case letters, digits, '_', '.' and '-', "
            f"and none of {', '.join(RESERVED)}"
        )


def _manifest_path(package: str) -> Traversable:
    """In a folder or a zip. `importlib.resources.files` would import the package, so its loader is asked instead."""
    top, *inner = parts = package.split(".")
    if not all(part.isidentifier() for part in parts):
        raise PluginError(f"the entry point's value is {package!r}; expected the name of a package")
    spec = importlib.util.find_spec(top)  # with a dotted name it would import the parents
    if spec and inner:
        parents = (os.path.join(folder, *inner[:-1]) for folder in spec.submodule_search_locations or ())
        specs = (finder.find_spec(package) for finder in map(pkgutil.get_importer, parents) if finder)
        spec = next((found for found in specs if found and found.has_location), None)
    if spec is None or not (spec.has_location and spec.submodule_search_locations):
        raise PluginError(f"the entry point names {package!r}, which is not an installed package with an __init__.py")
    loader: Any = spec.loader
    folder: Traversable = loader.get_resource_reader(package).files()
    return folder / "opdock.toml"
