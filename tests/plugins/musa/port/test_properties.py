"""Seeded properties of the lexer and the porter, and a bounded fuzz. benchmarks/port.py shows that time is linear."""

import random
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock_musa.port import port_source
from opdock_musa.port.lexer import join, lex

PIECES = [
    *"\"'\\/*#<>(){}[],;:.=&R% \t\n\r\0é\ufeff\udcff",
    *[
        "\\\n",
        "\\\r\n",
        "\r\n",
        "//",
        "/*",
        "*/",
        'R"(',
        ')"',
        'R"x(',
        ')x"',
        "::",
        "##",
        "->",
        ">=",
        "%:",
        "1'0",
        "u8",
    ],
    *[
        "\n#define ",
        "\n#include ",
        "\n#if ",
        "\n#else",
        "\n#endif",
        "\n#error ",
        "__has_include",
        "defined",
        "<cuda.h>",
    ],
    *["cudaFree", "musaFree", "cudaNew", "cuda", "CUDA", "at", "kCUDA", "CUDAStream", "DeviceType", "is_cuda", "x"],
    *[" namespace ", " using ", " enum ", " class ", " int ", "TORCH_LIBRARY_IMPL(", "STD_TORCH_CHECK", ".is_cuda()"],
    *["__CUDA_ARCH__", "800", "32", "threadIdx", "asm", "CUDA_VERSION", "at::cuda", '"cuda.h"', " ", " ", " "],
    *[
        " typedef ",
        "std",
        "is_musa",
        ".device()",
        "autocast",
        "cached_cast(",
        "Autocast",
        '"cudaFree"',
        "dlsym(",
        "major",
    ],
]
CODE = {
    "cudaFree(p);": "musaFree(p);",
    "at::cuda::CUDAGuard g;": "at::musa::MUSAGuard g;",
    "TORCH_LIBRARY_IMPL(a, CUDA, m)": "TORCH_LIBRARY_IMPL(a, PrivateUse1, m)",
    "\n#include <cuda.h>\n": "\n#include <musa.h>\n",
    "n = 1'000 / my_cudaFree;": "n = 1'000 / my_cudaFree;",
}
soups = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


def escaped(text):
    return re.sub(r"""[\\"']""", r"\\\g<0>", text).replace("\n", "\\n").replace("\r", "\\r")


comments_and_literals = st.one_of(
    soups.map(lambda text: "/* " + text.replace("*", "* ") + "*/"),
    soups.map(lambda text: "// " + re.sub("[\r\n]", "\\\\\n", text) + ".\n"),
    soups.map(lambda text: f'"{escaped(text)}"'),
    soups.map(lambda text: f"L'{escaped(text)}'"),
    soups.map(lambda text: f'R"end({text})end"'),
)


def check_invariants(text):
    assert join(lex(text), {}) == text
    ported = port_source(text)
    ends = re.findall("\r\n|\r|\n", text)
    assert re.findall("\r\n|\r|\n", ported.text) == ends
    assert all(1 <= warning.line <= len(ends) + 1 for warning in ported.warnings)
    assert port_source(ported.text).text == ported.text


@settings(max_examples=200)
@given(st.one_of(soups, st.text()))
def test_tokens_rejoin_lines_stay_and_a_second_port_changes_nothing(text):
    check_invariants(text)


@settings(max_examples=200)
@given(st.lists(st.one_of(st.sampled_from(list(CODE)), comments_and_literals), max_size=8))
def test_code_is_ported_and_comments_and_literals_never_are(parts):
    assert port_source(" ".join(parts)).text == " ".join(CODE.get(part, part) for part in parts)


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*CODE, "/* cudaFree */", "// cudaFree\n", '"\\"cudaFree"']), max_size=5), st.randoms())
def test_a_splice_anywhere_changes_no_outcome(parts, chance):
    text = "".join(letter + "\\\n" * (chance.random() < 0.2) for letter in " ".join(parts))
    assert port_source(text).text.replace("\\\n", "") == " ".join(CODE.get(part, part) for part in parts)


@given(st.binary(max_size=200), st.sampled_from([b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff", b"\xff\xfe\0\0"]))
def test_bytes_with_nothing_to_port_come_back_as_they_were(data, mark):
    assert port_source(mark + data).text == mark + data


@pytest.mark.parametrize("rounds", [4_000, pytest.param(60_000, marks=pytest.mark.thorough)])
def test_fuzz(rounds):
    chance = random.Random(rounds)
    for _ in range(rounds):
        few = chance.sample(PIECES, chance.choice([4, 12, len(PIECES)]))
        check_invariants("".join(chance.choices(few, k=chance.randrange(40))))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_names_ported_are_those_that_the_preprocessor_would_replace():
    pieces = ["cudaFree", "cudaFree", " ", " ", "\n", "\\\n", "\\", '"', "'", "//", "/*", "*/", "/", "*", "1", "x", "."]
    pieces += [' R"k(', ')k" ', ")", "e+"]
    chance = random.Random(0)
    # Each sample ends by closing whatever it may have left open. The spaces keep a name from being a literal's suffix.
    samples = ("".join(chance.choices(pieces, k=12)) + ' .\n*/ )k" .\n*/ .\n' for _ in range(3000))
    text = "".join(sample for sample in samples if not re.search(r"""["'](\\\n)*[cxe]""", sample))

    def preprocess(source, *flags):
        command = ["g++", "-std=c++17", "-E", "-P", "-w", "-xc++", *flags, "-"]
        return "".join(subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout.split())

    expected = preprocess(text, "-DcudaFree=musaFree")
    assert min(expected.count("cudaFree"), expected.count("musaFree")) > 300
    assert preprocess(port_source(text).text).split("Free") == expected.split("Free")
