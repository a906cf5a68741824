"""Ports the headers that a file includes, and leaves the project's own."""

import re

from opdock_musa.port import names
from opdock_musa.port.job import Job
from opdock_musa.port.lexer import INCLUDES
from opdock_musa.port.source import is_name

_LOOKS_FOREIGN = re.compile(r"cu(?:da|blas|sparse|solver|rand|fft)")  # in quotes, such a header is often the project's


def port_includes(job: Job) -> None:
    words = job.source.words
    for at in job.source.headers:
        path, quoted = names.plain_path(words[at][1:-1]), words[at][0] == '"'
        new = job.options.headers.get(path) or _port(job, at, path, quoted)
        if new and new != path:
            job.edits[at] = words[at][0] + new + words[at][-1]
        elif "\\" in words[at] and not new:
            job.warn(at, f"{words[at]} was left, and a compiler on Linux will not find it; write / for each backslash")
    headers = set(job.source.headers)
    for directive in job.source.tokens.directives:
        if directive.name in INCLUDES and directive.start + 2 not in headers:
            word = words[directive.start + 2]
            which = f"the header that {word} names" if is_name(word) else "this header could not be read, and"
            job.warn(directive.start, f"{which} was not looked at; check that it is ported")


def _port(job: Job, at: int, path: str, quoted: bool) -> str | None:
    whose, new = job.locate(path, quoted), names.header(path)
    if whose == "outside":
        job.warn(at, f"{path} is outside the ported tree, and is neither ported nor copied")
    elif whose == "perhaps own" and new:
        taken = "the project's" if quoted else "CUDA's"
        job.warn(at, f"{path} is CUDA's header, and a file of the project too; it was taken for {taken}")
        return None if quoted else new
    elif whose is None and new:
        if job.locate(new, quoted):
            job.warn(at, f"{path} became {new}, and the project has a file of that name, which may hide MUSA's")
        return new
    elif whose is None and (names.FOREIGN_HEADER.match(path) or (not quoted and _LOOKS_FOREIGN.match(path))):
        job.warn(at, f"no MUSA header is known for {path}; it was left")
    elif whose is None and names.resembles_header(path):
        job.warn(at, f"{path} was left; if it is CUDA's or torch's header, spell it as they do, with no folder before")
    return None
