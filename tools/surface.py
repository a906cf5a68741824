"""python -m tools.surface: adds what is newly public to tests/surface.json. It refuses to record a break.

A Python name is public once a page of the manual shows it. Commands, hooks and stored formats always are.

The record maps a name to its parameters, or to its fixed parts. An entry may only gain parameters that have defaults,
and positional ones only at the end.
"""

import dataclasses
import importlib
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer

from opdock import cli
from opdock.runtime.plugins import hookspecs, manifest
from opdock.runtime.plugins.simt_ops import SIMT
from opdock.runtime.schema.spec import CATALOGUE
from opdock.runtime.selection.decision import Calls

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests/surface.json"
MANUAL = ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/**/*.md")) if page.name != "architecture.md")
FAMILIES = "llm", "moe", "graph"
MODULES = (
    "opdock",
    *(f"opdock.ops.{family}" for family in FAMILIES),
    *(f"opdock.integrations.{name}" for name in ("dgl", "dgl.ops", "megablocks", "pyg", "transformers", "trl")),
    "opdock.integrations.dgl.function",
    *(f"opdock.{name}" for name in ("parallel", "plugin", "simt", "streams", "testing")),
    "opdock_musa.extension",
    "opdock_musa.port",
)

Surface = Mapping[str, list[str]]
_Entries = Iterator[tuple[str, list[str]]]


def parameters(function: Callable[..., Any]) -> list[str]:
    """As Python writes them, without annotations. A default that has no literal is an ellipsis.

    A positional-only one starts with a slash.
    """
    found: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in found):
            found.append("*")
        bare, default = parameter.replace(annotation=parameter.empty), parameter.default
        is_literal = default is parameter.empty or isinstance(default, str | int | float | tuple | None)
        text = str(bare) if is_literal else f"{parameter.name}=..."
        found.append(f"/{text}" if parameter.kind is parameter.POSITIONAL_ONLY else text)
    return found


def _class(name: str, kind: type) -> _Entries:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("opdock")]
    has_constructor = any("__init__" in vars(base) or "__new__" in vars(base) for base in ours)
    if has_constructor and not any(word.startswith("_") for word in parameters(kind)):
        yield f"{name}()", parameters(kind)
    if issubclass(kind, Exception):
        yield from ((f"{name} extends {base.__name__}", []) for base in kind.__bases__)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in sorted({*fields, *(member for base in ours for member in vars(base))}):
        if not member.startswith("_"):
            value = inspect.getattr_static(kind, member, None)
            is_method = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
            yield f"{name}.{member}", parameters(getattr(kind, member)) if is_method else []


def _python() -> _Entries:
    for module in map(importlib.import_module, MODULES):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            yield name, parameters(value) if inspect.isfunction(value) or isinstance(value, partial) else []
            if isinstance(value, type) and not typing.get_origin(value):
                yield from _class(name, value)
    yield from _class("opdock.record's calls", Calls)


def _code_in(text: str) -> str:
    return " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def shown(names: Iterable[str], pages: Sequence[str]) -> set[str]:
    """The names that a page has as code. A member counts only on a page that also speaks of its class."""
    code = [_code_in(page) for page in pages]
    words = [set(re.findall(r"\w+", text)) for text in code]

    def is_shown(name: str) -> bool:
        *_, owner, last = name.partition(" extends ")[0].replace("record's ", "").split(".")
        if last.endswith("()"):
            return any(re.search(rf"\b{last[:-2]}\(", text) for text in code)
        if not owner[0].isupper():
            return any(last in found for found in words)
        about = re.compile(rf"\b{owner}\b", re.IGNORECASE)
        return any(last in found and about.search(page) for found, page in zip(words, pages, strict=True))

    return set(filter(is_shown, names))


def _hooks() -> _Entries:
    yield from ((f"hook {name}", parameters(hook)) for name, hook in vars(hookspecs).items() if name[:7] == "opdock_")


def _commands() -> _Entries:
    group: Any = typer.main.get_command(cli.build_app())
    for name, command in group.commands.items():
        arguments, options = (
            [
                word + f"={given.default!r}" * (not given.required)
                for given in command.params
                if given.param_type_name == kind
                for word in given.opts
            ]
            for kind in ("argument", "option")
        )
        yield f"command {name}", [*arguments, "*", *options]


def _manifest() -> _Entries:
    tables = {"": manifest._PLUGIN_KEYS, " kernels": manifest._KERNEL_KEYS}
    tables |= {f" kernels.{name}": rules for name, rules in manifest._CONDITION_KEYS.items()}
    for table, rules in tables.items():
        keys = [key + f"={rule.default!r}" * (rule.default is not manifest._MISSING) for key, rule in rules.items()]
        yield f"manifest{table}", ["*", *keys]
    yield from ((f"manifest evidence {word}", []) for word in manifest.EVIDENCE)
    yield f"manifest op {SIMT}", []
    yield f"manifest api_version {manifest.API_VERSION}", []


def _ops() -> _Entries:
    for name, spec in sorted(CATALOGUE.items()):
        if spec.reference.__module__.startswith("opdock."):
            for registered in (name.replace(".", "__"), f"{name.replace('.', '__')}__forward"):  # exports hold these
                schema = getattr(torch.ops.opdock, registered).default._schema
                arguments, _, results = str(schema).partition("(")[2].rpartition(") -> ")
                yield f"schema {registered} -> {results}", arguments.split(", ")
            yield f"kernel {name} returns", [*spec.output_names, *spec.residuals]
            yield f"kernel {name} saves", list(spec.saves)
            yield f"kernel {name} differentiates", list(spec.gradient_names)
            yield from ((f"choice {name} {each.name}={word}", []) for each in spec.parameters for word in each.choices)


def current() -> Surface:
    """A recorded name stays public, even if the manual drops it."""
    python = dict(_python())
    public = shown(python, [page.read_text(encoding="utf-8") for page in MANUAL]) | recorded().keys()
    names = {name: entry for name, entry in python.items() if name in public}
    return names | dict([*_hooks(), *_commands(), *_manifest(), *_ops()])


def recorded() -> Surface:
    return dict(json.loads(RECORD.read_text(encoding="utf-8")))


def _extends(old: list[str], new: list[str]) -> bool:
    star = next((place for place, word in enumerate(old) if word.startswith("*")), len(old))
    positional = old[: star + any(re.match(r"\*\w", word) for word in old)]  # nothing may come before *args
    are_optional = all("=" in word or word.startswith("*") for word in set(new) - set(old))
    return new[: len(positional)] == positional and set(old) - {"*"} <= set(new) and are_optional


def breaks(old: Surface, new: Surface) -> list[str]:
    return [
        f"{name} was ({', '.join(was)}), and is " + (f"({', '.join(new[name])})" if name in new else "gone")
        for name, was in old.items()
        if name not in new or not _extends(was, new[name])
    ]


if __name__ == "__main__":
    surface = current()
    if found := breaks(recorded(), surface):
        sys.exit("\n".join(["These would break what users have written:", *found]))
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in surface.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
