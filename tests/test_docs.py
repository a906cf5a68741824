"""The manual's Python examples run, its generated tables are current, and links and paths to it lead somewhere."""

import re

import pytest

from benchmarks import report
from opdock.runtime.plugins import discovery, registry
from support import dgl
from support.megablocks import own_imports
from support.pages import ROOT, blocks
from tools import reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_SUFFIXES = {".cpp", ".in", ".py", ".toml"}


def name(path):
    return path.relative_to(ROOT).as_posix()


EXAMPLES = [
    pytest.param(code, id=f"{name(page)}-{number}")
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(scratch_registry, code):
    if "torch_geometric" in code:
        pytest.importorskip("torch_geometric")
    if "dgl.install()" in code:
        dgl.load()
    registry.installed.extend(discovery.discover())
    with own_imports():
        exec(code, {"__name__": "example"})


@pytest.mark.parametrize("generator", [reference, report], ids=lambda module: module.PAGE.name)
def test_generated_sections_are_current(generator):
    assert generator.PAGE.read_text("utf-8") == generator.page(), "run `make docs`"


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_pages_that_sources_name_exist():
    folders = ["benchmarks", "core/src", "examples", "tests", "tools", *ROOT.glob("plugins/*/src")]
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    missing = [
        f"{name(source)}: {path}"
        for source in [*sources, *PAGES, ROOT / "Makefile", *ROOT.glob("*.toml")]
        for path in re.findall(r"(?<![\w/])docs/[\w/-]*(?:\.\w+)?", source.read_text("utf-8"))
        if not (ROOT / path).exists()
    ]
    assert missing == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [name(page) for page in ROOT.glob("docs/**/*.md") if f"]({name(page)})" not in readme] == []
