"""Ports a folder, or one file. Everything is read and ported before anything is written."""

import functools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opdock_musa.port import diff, names, writing
from opdock_musa.port.job import Whose
from opdock_musa.port.listing import NATIVE, Listing, list_file, list_tree
from opdock_musa.port.options import Options, PortError, PortWarning, options
from opdock_musa.port.source import Source
from opdock_musa.port.survey import Survey
from opdock_musa.port.text import MAX_SOURCE_BYTES, check_size, parse, port_bytes

# Tokens take about twenty times a file's size. Past this much source, a file is lexed again rather than kept.
_KEPT_BYTES = 16 << 20
_COMPILED = (".cu", ".mu", ".c", ".cc", ".cpp", ".cxx")
_OTHER_CODE = re.compile(
    r"(?i)(?:^|/)(?:CMakeLists\.txt|(?:GNU)?Makefile|meson\.build|BUILD)$|\.(?:pyx?|cmake|mk|ba?ze?l|ptx)$"
)
_NAMES_CUDA = re.compile(rb"(?i)(?<![a-z])(?:cuda|nvcc|sm_\d\d)")


@dataclass(frozen=True)
class Report:
    """Files are named relative to the source folder."""

    changed: tuple[str, ...]
    unchanged: tuple[str, ...]
    warnings: tuple[PortWarning, ...]
    _changes: Mapping[str, tuple[bytes, bytes]] = field(repr=False)

    def diff(self) -> bytes:
        """The changes, as `patch -p1` takes them in the source folder."""
        return b"".join(diff.unified(name, *self._changes[name]) for name in self.changed)


def port_tree(
    src: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    in_place: bool = False,
    overwrite: bool = False,
    mappings: Mapping[str, str] | None = None,
    map_version: bool = False,
) -> Report:
    """Port a folder or a file into the folder `out`, or in place. With neither, only report."""
    chosen = options(mappings, map_version)
    if in_place and out is not None:
        raise PortError("both --out and --in-place were given; expected one")
    if "" in (src, out):
        raise PortError("a path is empty; write . for the current folder")
    try:
        source = Path(os.path.realpath(src))
        if not (source.is_dir() or source.is_file()):
            raise PortError(f"{os.fspath(src)!r} is no folder or regular file")
        target = None if out is None else _output(source, Path(os.path.realpath(out)))
        listing = list_tree(source) if source.is_dir() else list_file(source)
        tree = _Tree(listing)
        results, warnings = port_files(listing.sources(), tree.read, tree.included, tree.locate, chosen)
        warnings += tree.unported(results)
    except OSError as error:
        raise PortError(f"cannot read the source: {error}. Nothing was changed") from error
    if source.is_file() and not results and not warnings:
        warnings.append(PortWarning(source.name, 1, "this file was not ported, as its suffix is not that of CUDA C++"))
    changes = {name: pair for name, pair in sorted(results.items()) if pair[0] != pair[1]}
    if in_place:
        writing.write_in_place(listing, changes)
    else:
        message = "a port that was killed left this file; it was left out, and --in-place removes it"
        warnings += [PortWarning(name, 1, message) for name in listing.strays]
    if target is not None:
        writing.write_copy(listing, changes, target, overwrite)
    warnings = sorted(listing.warnings + warnings, key=lambda warning: (warning.file, warning.line))
    return Report(tuple(changes), tuple(sorted(listing.files.keys() - changes.keys())), tuple(warnings), changes)


def port_files(
    first: Iterable[str],
    read: Callable[[str], bytes],
    included: Callable[[str, str, bool], Iterable[str]],
    locate: Callable[[str, str, bool], Whose | None],
    chosen: Options,
) -> tuple[dict[str, tuple[bytes, bytes]], list[PortWarning]]:
    """Each file's bytes before and after, for these files and those that they include.

    `included` and `locate` take a file, a header in it, and whether that is in quotes.
    """
    survey, kept, size = Survey(), dict[str, Source | None](), 0
    originals = {name: read(name) for name in first}
    pending = list(originals)
    for name in pending:
        source = parse(originals[name])
        if (size := size + len(originals[name])) <= _KEPT_BYTES:
            kept[name] = source
        if source is not None:
            survey.add(source)
            if not name.endswith(_COMPILED):
                survey.add_header(source)
            for header in (source.words[at] for at in source.headers):
                for other in included(name, names.plain_path(header[1:-1]), header[0] == '"'):
                    if other not in originals:
                        originals[other] = read(other)
                        pending.append(other)
    results, warnings = {}, list[PortWarning]()
    for name, data in originals.items():
        if name.endswith(NATIVE):
            results[name] = data, data
            continue
        source = kept.pop(name) if name in kept else parse(data)
        ported = port_bytes(name, data, source, survey, chosen, functools.partial(locate, name))
        results[name] = data, ported.text
        warnings += ported.warnings
    return results, warnings


def _output(source: Path, out: Path) -> Path:
    if out.exists() and not out.is_dir():
        raise PortError(f"--out is {str(out)!r}, which is no folder")
    if source.is_file():
        overlaps = _is_inside(source.parent, out) and _is_inside(out, source.parent)
    else:
        overlaps = _is_inside(out, source) or _is_inside(source, out)
    if overlaps:
        raise PortError(f"--out is {str(out)!r}, which overlaps the source; choose a folder beside it, or --in-place")
    return out


def _is_inside(path: Path, folder: Path) -> bool:
    """By identity, as a mount or a file system that ignores case gives one folder two names."""
    return folder.exists() and any(outer.exists() and outer.samefile(folder) for outer in (path, *path.parents))


class _Tree:
    """Finds a tree's headers, without knowing the -I flags that it will be built with."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        for name in listing.sources():
            check_size(name, listing.files[name].st_size)
        self._by_ending = defaultdict(list)
        for name in [*listing.files, *listing.links]:
            parts = name.split("/")
            for start in range(len(parts)):
                self._by_ending["/".join(parts[start:])].append(listing.links.get(name, name))

    def read(self, name: str) -> bytes:
        check_size(name, self._listing.files[name].st_size)
        with (self._listing.root / name).open("rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_SOURCE_BYTES) + 1)
        check_size(name, len(data))
        return data

    def unported(self, ported: Container[str]) -> Iterator[PortWarning]:
        """The build files and other code that name CUDA, which the porter has no rules for."""
        for name, status in self._listing.files.items():
            if name not in ported and _OTHER_CODE.search(name) and status.st_size <= MAX_SOURCE_BYTES:
                data = self.read(name)
                if found := _NAMES_CUDA.search(data):
                    message = "this file names CUDA, and was not ported, as it is not C++; change it by hand"
                    yield PortWarning(name, len(data[: found.end()].splitlines()), message)

    def included(self, name: str, header: str, quoted: bool) -> list[str]:
        """A file with any suffix is source if a source includes it."""
        if not quoted and header.isidentifier():  # <version> is the standard library's, not a file of that name here
            return []
        beside = self._beside(name, header) if quoted else None
        found = self._by_ending.get(header, ()) if beside is None else [beside]
        return [other for other in found if other in self._listing.files]

    def locate(self, name: str, header: str, quoted: bool) -> Whose | None:
        if quoted and (beside := self._beside(name, header)) is not None:
            return "own" if beside in self._listing.files else "outside"
        return "perhaps own" if header in self._by_ending else None

    def _beside(self, name: str, header: str) -> str | None:
        near = posixpath.join(posixpath.dirname(name), header)
        if near in self._listing.files:
            return near
        path = os.path.join(self._listing.root, near)
        return os.path.relpath(os.path.realpath(path), self._listing.root) if os.path.isfile(path) else None
