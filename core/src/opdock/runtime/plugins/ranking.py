"""The order of kernels and of plugins. It follows from what manifests declare, so renaming a plugin changes nothing."""

from collections.abc import Iterable

from opdock.runtime.plugins.loading import Plugin
from opdock.runtime.plugins.manifest import EVIDENCE, ManifestEntry

Rank = tuple[int, ...]  # the least comes first


def of_plugin(plugin: Plugin) -> Rank:
    """Among those of one device type: the more kernels with the best evidence, and then the more chips, the earlier.

    One that only stands in on a simulated device comes after that device's own.
    """
    manifest = plugin.manifest
    return plugin.stands_in, *(-count for count in manifest.kernels_by_evidence), -len(manifest.chips)


def of_kernel(plugin: Plugin, entry: ManifestEntry) -> Rank:
    """Equal for one plugin's kernels of one priority, which thus keep their manifest's order."""
    if not plugin.is_installed:  # the program itself asked for it
        return -entry.priority, -1
    peers = [other for other in plugin.manifest.by_op[entry.op] if other.priority == entry.priority]
    return -entry.priority, plugin.stands_in, min(EVIDENCE.index(peer.evidence) for peer in peers), *of_plugin(plugin)


def kernels(op: str, plugins: Iterable[Plugin]) -> list[tuple[Plugin, ManifestEntry]]:
    found = [(plugin, entry) for plugin in plugins for entry in plugin.manifest.by_op.get(op, ())]
    return sorted(found, key=lambda pair: of_kernel(*pair))
