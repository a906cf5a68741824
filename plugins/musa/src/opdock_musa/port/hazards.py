"""Code that keeps its text and may lose its meaning. These rules only warn."""

import re

from opdock_musa.port import names
from opdock_musa.port.job import Job
from opdock_musa.port.lexer import END, REACH, ends_in_comment

_ASM_QUALIFIERS = frozenset({"volatile", "__volatile__", "__volatile", "inline", "goto"})
_PTX = re.compile(r"[;{}]|\w\.\w|\b(?:trap|exit)\b")  # which a barrier, `pause` and `rdtsc` lack
_CUDA_STRING = re.compile(
    r'(?:\w*R"\w*\(|")(?:cuda(?::(?:\d*|%d|\{\}))?|(?:\S*/)?lib(?:cu(?:da|blas|sparse|solver|rand|fft|dnn)|nccl|nvrtc)'
    r'\w*\.so[\d.]*)(?:\)\w*)?"'
)
_CUDA_SOURCE = re.compile(r'(?s)\w*".*?__global__\s+void')
_LOOKS_UP = re.compile(r"(?i)sym|proc_?addr|entry_?point|^(?:push|pop)_macro$")
_NAMES_AS_STRINGS = frozenset(f'"{name}"' for name in names.GLOBALS)
_UNCLOSED = re.compile(r'(?:u8|[uUL])?R"([^\s()\\]{0,16})\(')

_WARP = "a warp has 128 threads before architecture 30, and 32 from then on"
_WARP_SIZE = re.compile(
    r"(?i)(?:warp|wave(?:front)?)_?(?:size|sz|threads|width|lanes)|(?:threads?|lanes?)_?per_?warp|^k?_?warp$"
)
_THREAD = re.compile(r"threadIdx|blockDim|(?i:lane|warp|^t(?:hread)?_?idx?$|^tx$)")
_WARP_NUMBER = r"(?:32|31|5|0[xX](?:20|1[fF]))[uUlL]{0,3}$"
_OPERATORS = {"32": "% / * < == >=", "31": "& + ==", "5": ">> <<"}
_WARP_MASK = re.compile(
    r"__(?:shfl(?:_up|_down|_xor)?|ballot|any|all)(?:_sync)?$|__(?:match_a(?:ny|ll)|reduce_\w+)_sync$"
    r"|(?:__activemask|__syncwarp|C10_WARP_SIZE)$"
)
_SUSPECT = re.compile(f"{_CUDA_STRING.pattern}|{_WARP_MASK.pattern}|{_WARP_NUMBER}")


def find_hazards(job: Job) -> None:
    source, words = job.source, job.source.words
    for at in source.find("asm", "__asm", "__asm__"):
        if _is_ptx(words, at):
            job.warn(at, "inline PTX was left: MUSA's compiler cannot assemble it, so write this in C++")
    for at in source.find(*filter(_SUSPECT.match, source.vocabulary)):
        if _CUDA_STRING.match(words[at]):
            job.warn(at, f"the string {words[at]} was left; if it names a device or a library, it still names CUDA's")
        elif _WARP_MASK.match(words[at]):
            job.warn(at, f"{words[at]} assumes a warp size of 32, but {_WARP}")
        elif _is_warp_size(words, at):
            job.warn(at, f"this looks like a hard-coded warp size, but {_WARP}")
    for at in source.find(*(word for word in source.vocabulary if word[-1:] == '"' and _CUDA_SOURCE.match(word))):
        job.warn(at, "this string holds CUDA source, and was left; port it by hand")
    for at in source.find(*source.vocabulary & _NAMES_AS_STRINGS):
        if (call := source.argument_of(at)) and _LOOKS_UP.search(words[call[0]]):
            job.warn(at, f"the string {words[at]} was left, so {words[call[0]]} still gets CUDA's name")
    _find_unclosed(job)


def _is_ptx(words: list[str], at: int) -> bool:
    start = at + 1
    while words[start] in _ASM_QUALIFIERS and start < at + 4:
        start += 1
    if words[start] != "(":
        return False
    for word in words[start + 1 : start + REACH]:
        if word in (":", "::", ")"):
            return False
        if not word.endswith('"') or _PTX.search(word):  # a macro may hide anything
            break
    return True


def _is_warp_size(words: list[str], at: int) -> bool:
    number = str(int(words[at].lower().rstrip("ul"), 0))
    if number == "32":
        name = at - 1 - (words[at - 1] in ("(", "{"))
        if _WARP_SIZE.search(words[name - (words[name] in ("=", "=="))]):
            return True
        if words[at - 1 : at + 4] == ["(", words[at], "-", "1", ")"]:
            number, at = "31", at - 1
    if words[at - 1 - (words[at - 1] == "=")] not in _OPERATORS[number].split():
        return False
    for back in range(at - 2, max(at - 14, -1), -1):
        if words[back] in (";", "{", "}", END):
            break
        if _THREAD.search(words[back]):
            return True
    return False


def _find_unclosed(job: Job) -> None:
    """Whatever follows an unclosed comment or raw string was not ported."""
    tokens = job.source.tokens
    last = len(tokens.words) - 1
    while last > 0 and not (tokens.gaps[last] or tokens.spellings[last]):
        last -= 1
    raw = _UNCLOSED.match(tokens.spellings[last])
    if raw and not tokens.spellings[last].endswith(f'){raw[1]}"'):
        job.warn(last, "this raw string is never closed, so nothing after it was ported")
    elif not tokens.spellings[last] and ends_in_comment(tokens.gaps[last]):
        job.warn(max(last - 1, 0), "a comment after this line is never closed, so nothing after it was ported")
