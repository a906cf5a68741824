"""Lists a source tree without leaving it."""

import os
import re
import secrets
import stat
from dataclasses import dataclass, field
from pathlib import Path

from opdock_musa.port.options import PortWarning

_SOURCES = re.compile(r"(?i)\.(?:cuh?|cc?|hh?|[ch](?:pp|xx|\+\+)|in[cl]|[it]pp|tcc)")
_TEMPLATES = frozenset({".in", ".j2", ".jinja", ".template"})
_HISTORIES = frozenset({".git", ".hg", ".svn"})
_TEMPORARY = re.compile(r"\.opdock-[0-9a-f]{16}")
NATIVE = (".mu", ".muh")  # written for MUSA already


@dataclass(frozen=True)
class Listing:
    """Every name is relative to `root`, with `/`."""

    root: Path
    folders: list[str] = field(default_factory=list)
    files: dict[str, os.stat_result] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # to the name that each leads to in the end
    strays: list[str] = field(default_factory=list)  # the temporary files of a port that was killed
    warnings: list[PortWarning] = field(default_factory=list)

    def sources(self) -> list[str]:
        linked = {target for name, target in self.links.items() if _is_source(name)}
        return [name for name in self.files if _is_source(name) or (name in linked and not name.endswith(NATIVE))]


def temporary_name() -> str:
    return f".opdock-{secrets.token_hex(8)}"


def strays_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob(".opdock-*") if _is_stray(path)]


def list_file(path: Path) -> Listing:
    return Listing(path.parent, files={path.name: path.stat()}, strays=strays_in(path.parent))


def list_tree(root: Path) -> Listing:
    listing, pending = Listing(root), [""]
    while pending:
        prefix = pending.pop()
        for entry in sorted(os.listdir(root / prefix)):
            if entry not in _HISTORIES and _add(listing, prefix + entry):
                pending.append(f"{prefix}{entry}/")
    return listing


def _add(listing: Listing, name: str) -> bool:
    """Returns whether it is a folder."""
    path = listing.root / name
    status, problem = path.lstat(), ""
    if _is_stray(path):
        listing.strays.append(name)
    elif stat.S_ISDIR(status.st_mode):
        listing.folders.append(name)
    elif stat.S_ISREG(status.st_mode):
        listing.files[name] = status
        if path.suffix in _TEMPLATES and _is_source(path.stem):
            problem = "this template was not ported; port what it generates"
    elif not stat.S_ISLNK(status.st_mode):
        problem = "this is no regular file, and was left out"
    elif (target := Path(os.path.realpath(path))).is_relative_to(listing.root) and os.path.exists(path):
        listing.links[name] = target.relative_to(listing.root).as_posix()
    else:
        problem = f"this link to {os.readlink(path)} leads to nothing inside the tree, and was left out"
    if problem:
        listing.warnings.append(PortWarning(name, 1, problem))
    return stat.S_ISDIR(status.st_mode)


def _is_stray(path: Path) -> bool:
    return _TEMPORARY.fullmatch(path.name) is not None and not stat.S_ISDIR(path.lstat().st_mode)


def _is_source(name: str) -> bool:
    return _SOURCES.fullmatch(os.path.splitext(name)[1]) is not None
