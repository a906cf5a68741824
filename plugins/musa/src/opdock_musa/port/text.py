"""Ports the bytes of one file, and gives them back in the same encoding."""

import codecs
import re
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import AnyStr, Generic

from opdock_musa.port.job import Job, Locate
from opdock_musa.port.options import Options, PortError, PortWarning, options
from opdock_musa.port.rewrite import rewrite
from opdock_musa.port.source import Source
from opdock_musa.port.survey import Survey

MAX_SOURCE_BYTES = 8 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_WIDE = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# In GBK, Big5 and Shift JIS a character's second byte may be a backslash's, which would escape a quote or a line end.
# Some of such a file's bytes pass for UTF-8, so any character outside ASCII may be the first byte.
_ENDS_IN_BACKSLASH = re.compile(r"[^\x00-\x7f]\\+(?:[\"']|[ \t]*(?=[\r\n]))")
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_SHIFTS = re.compile(r"\x1b\$")  # in ISO 2022, the characters after this are spelt with ASCII's bytes
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Ported(Generic[AnyStr]):
    text: AnyStr
    warnings: tuple[PortWarning, ...]


def port_source(
    text: AnyStr, *, filename: str = "<source>", mappings: Mapping[str, str] | None = None, map_version: bool = False
) -> Ported[AnyStr]:
    """Port one file's text or bytes. `filename` is only for the warnings."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"text is a {type(text).__name__}; expected str or bytes. port_tree takes a path")
    check_size(filename, len(text))
    chosen, survey = options(mappings, map_version), Survey()
    if isinstance(text, str):
        survey.add(source := Source(text))
        return _port(filename, Job(source, survey, chosen, _nowhere))
    if (parsed := parse(text)) is not None:
        survey.add(parsed)
    return port_bytes(filename, text, parsed, survey, chosen, _nowhere)


def check_size(name: str, size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        limit = f"{MAX_SOURCE_BYTES >> 20} MiB"
        raise PortError(f"{name!r} has {size:,} bytes; the limit for a source file is {limit}. Split it or move it")


def parse(data: bytes) -> Source | None:
    """None if the bytes are not text."""
    try:
        text = data.decode(*_codec(data))
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else Source(text)


def port_bytes(
    name: str, data: bytes, source: Source | None, survey: Survey, chosen: Options, locate: Locate
) -> Ported[bytes]:
    if source is None:
        message = "this file was not ported: it is binary, or UTF-16 that is damaged or has no byte order mark"
        return Ported(data, (PortWarning(name, 1, message),))
    ported = _port(name, Job(source, survey, chosen, locate))
    return Ported(ported.text.encode(*_codec(data)), ported.warnings)


def _port(name: str, job: Job) -> Ported[str]:
    text, notes = rewrite(job)
    notes += _encoding_notes(text)
    return Ported(text, tuple(PortWarning(name, line, message) for line, message in notes))


def _encoding_notes(text: str) -> list[tuple[int, str]]:
    """The lines on which a character's bytes may have been read as C++'s own."""
    found = []
    if not text.isascii() and _NOT_UTF_8.search(text):
        found += [(match.start(), "may end in a backslash's byte") for match in _ENDS_IN_BACKSLASH.finditer(text)]
    if shift := _SHIFTS.search(text):
        found.append((shift.start(), "is in ISO 2022, whose bytes may pass for quotes"))
    ends = [match.start() for match in _LINE_END.finditer(text)] if found else []
    lines = dict.fromkeys((bisect(ends, at) + 1, fault) for at, fault in found)
    return [
        (line, f"a character here {fault}, and hide code; convert the file to UTF-8 first") for line, fault in lines
    ]


def _codec(data: bytes) -> tuple[str, str]:
    """Any other encoding agrees with ASCII on C++'s own characters, and its other bytes pass through."""
    wide = next((codec for mark, codec in _WIDE.items() if data.startswith(mark)), None)
    return (wide, "surrogatepass") if wide else ("utf-8", "surrogateescape")


def _nowhere(header: str, quoted: bool) -> None:
    return None
