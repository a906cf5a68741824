"""opdock.toml: a plugin's kernels, read without importing it. docs/plugins/manifest.md describes each key."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from opdock.runtime.base.errors import PluginError, unknown_name
from opdock.runtime.base.resources import parse_toml
from opdock.runtime.plugins.kernel import Chip
from opdock.runtime.plugins.simt_ops import FLOATS, INTEGERS, SIMT, simt_ops
from opdock.runtime.schema.spec import CATALOGUE

if TYPE_CHECKING:
    from importlib.abc import Traversable

API_VERSION = 1
EVIDENCE = ("hardware", "compiled", "simulated")
UNTRIED = "untried"  # what `hardware` becomes on a chip outside `ran_on`
NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*")
DROPPED = "the kernel is skipped"  # in each note that costs a kernel
_MISSING: Any = object()


@dataclass(frozen=True)
class ManifestEntry:
    """One kernel for one op, as a manifest declares it."""

    op: str
    name: str
    device_type: str
    listed_dtypes: tuple[torch.dtype, ...]
    evidence: str
    priority: int = 0
    deterministic: bool = True
    capturable: bool = True
    requires: Mapping[str, Any] = field(default_factory=dict)
    limits: Mapping[str, int] = field(default_factory=dict)
    ran_on: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # device property -> what `hardware` covers
    first_use_sample: str = "first"
    why_skipped: str = ""
    argument_dtypes: Mapping[str, tuple[torch.dtype, ...]] = field(default_factory=dict)
    follows_spec: bool = False  # it takes only those of `listed_dtypes` that its op does

    @cached_property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Found at first use, because a manifest may be read before its ops are defined."""
        spec = CATALOGUE.get(self.op) if self.follows_spec else None
        return tuple(dtype for dtype in self.listed_dtypes if spec is None or dtype in spec.dtypes)

    def evidence_on(self, chip: Chip) -> str:
        return UNTRIED if self.why_untried(chip) else self.evidence

    def why_untried(self, chip: Chip) -> str:
        """How `chip` differs from those that the kernel has run on, or an empty string."""
        return _differences(chip, self.ran_on) if self.evidence == "hardware" else ""

    def why_misnamed(self, arguments: Sequence[str]) -> str:
        """What `argument_dtypes` names beyond these arguments of its op, or an empty string."""
        unknown = [name for name in self.argument_dtypes if name not in arguments]
        return "; ".join(f"`argument_dtypes` has an {unknown_name('argument', name, arguments)}" for name in unknown)

    def why_unfit(self, chip: Chip) -> str:
        """How `chip` differs from those that the kernel is written for, or an empty string."""
        return _differences(chip, self.requires.get("chip", {}))


def _differences(chip: Chip, allowed: Mapping[str, Sequence[Any]]) -> str:
    return "; ".join(
        f"{fact} is {chip.get(fact, 'unknown')}, not {' or '.join(map(str, values))}"
        for fact, values in allowed.items()
        if chip.get(fact) not in values
    )


@dataclass(frozen=True)
class Manifest:
    device_type: str = ""
    chips: Mapping[str, Chip] = field(default_factory=dict)
    entries: tuple[ManifestEntry, ...] = ()
    notes: tuple[str, ...] = ()  # what was skipped, and why
    skipped: tuple[ManifestEntry, ...] = ()  # these never run; they are kept to tell a call why

    @cached_property
    def by_op(self) -> Mapping[str, Sequence[ManifestEntry]]:
        found: dict[str, list[ManifestEntry]] = {}
        for entry in self.entries:
            found.setdefault(entry.op, []).append(entry)
        return found

    @cached_property
    def kernels_by_evidence(self) -> tuple[int, ...]:
        """How many entries have each kind of evidence, the best first."""
        return tuple(sum(entry.evidence == evidence for entry in self.entries) for evidence in EVIDENCE)

    def on(self, device_type: str) -> Manifest:
        """The same kernels, for another type of device."""
        entries, skipped = (
            tuple(replace(c, device_type=device_type) for c in of) for of in (self.entries, self.skipped)
        )
        return replace(self, device_type=device_type, entries=entries, skipped=skipped)


@dataclass(frozen=True)
class _Rule:
    expected: str
    accepts: Callable[[Any], object]
    default: Any = _MISSING


def _is_name(value: Any) -> object:
    return isinstance(value, str) and NAME.fullmatch(value)


def _is_list_of(accepts: Callable[[Any], object]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(accepts, value))


def _is_table(value: Any) -> bool:
    return isinstance(value, dict)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str) and isinstance(vars(torch).get(value), torch.dtype)


def _flag(default: bool | None) -> _Rule:
    return _Rule("true or false", lambda value: isinstance(value, bool), default)


_POSITIVE = _Rule("a positive integer", lambda value: type(value) is int and value > 0, None)
_FACTS = _Rule(
    "a table of chip facts and lists of their values, such as { cores = [20, 24] }",
    lambda value: _is_table(value) and all(isinstance(values, list) and values for values in value.values()),
    {},
)
_DEVICE_TYPE = _Rule("a torch device type in lower case, such as 'cpu'", lambda v: _is_name(v) and v.isidentifier())
_PLUGIN_KEYS = {
    "api_version": _Rule(
        f"{API_VERSION}, the version that this opdock speaks", lambda v: type(v) is int and v == API_VERSION
    ),
    "device_type": _DEVICE_TYPE,
    "chips": _Rule("one [chips.NAME] table per chip", lambda v: _is_table(v) and all(map(_is_table, v.values())), {}),
    "kernels": _Rule("[[kernels]] tables", _is_list_of(_is_table), []),
}
_KERNEL_KEYS = {
    "op": _Rule(
        f"an op's name such as 'llm.rms_norm', a list of them, or {SIMT!r}",
        lambda value: _is_name(value) or (value and _is_list_of(_is_name)(value)),
    ),
    "name": _Rule("a name in lower-case letters, digits, '_', '.' and '-'", _is_name),
    "dtypes": _Rule("a list of dtypes such as ['float32', 'bfloat16']", lambda v: v and _is_list_of(_is_dtype)(v)),
    "argument_dtypes": _Rule(
        "a table of arguments and lists of their dtypes, such as { indices = ['int32'] }",
        lambda v: _is_table(v) and all(names and _is_list_of(_is_dtype)(names) for names in v.values()),
        {},
    ),
    "evidence": _Rule("one of " + ", ".join(map(repr, EVIDENCE)), lambda value: value in EVIDENCE),
    "priority": _Rule("an integer", lambda value: type(value) is int, 0),
    "deterministic": _flag(True),
    "capturable": _flag(True),
    "requires": _Rule("a table", _is_table, {}),
    "limits": _Rule("a table", _is_table, {}),
    "ran_on": _FACTS,
    "first_use_sample": _Rule("'first' or 'largest'", lambda value: value in ("first", "largest"), "first"),
}
_SIMT_KEYS = {
    "evidence": _Rule(
        "'simulated', as a later opdock adds kernels to simt. Name the ops that have more in another [[kernels]] table",
        lambda value: value == "simulated",
    ),
    "dtypes": _Rule(
        f"a list of some of {', '.join(FLOATS)}", lambda v: v and _is_list_of(FLOATS.__contains__)(v), FLOATS
    ),
}
_CONDITION_KEYS = {
    "requires": {"contiguous": _flag(None), "non_empty": _flag(None), "alignment": _POSITIVE, "chip": _FACTS},
    "limits": {"max_width": _POSITIVE, "max_elements": _POSITIVE},
}


def read_manifest(path: Traversable) -> Manifest:
    try:
        table = parse_toml(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PluginError(f"cannot read the manifest {path}: {error.strerror or 'no such file'}") from error
    except UnicodeDecodeError as error:
        raise PluginError(f"{path} is in another encoding than UTF-8; save it as UTF-8 ({error})") from error
    except ValueError as error:
        raise PluginError(f"{path} is not valid TOML in UTF-8: {error}") from error
    values = _read_table(table, _PLUGIN_KEYS, str(path))
    unknown = [key for key in table if key not in _PLUGIN_KEYS]
    remarks = [key for key in unknown if _is_remark(key, table[key])]
    notes = [f"{path}: skipped an {unknown_name('key', key, _PLUGIN_KEYS)}" for key in remarks]
    strays = [_stray(key) for key in unknown if key not in remarks]
    entries = _read_kernels(values["kernels"], values["device_type"], str(path), strays)
    skipped = tuple(entry for entry in entries.values() if entry.why_skipped)
    notes += dict.fromkeys(entry.why_skipped for entry in skipped)
    if not entries:
        notes += [f"{path}: {DROPPED} for an {stray}" for stray in strays]
    usable = tuple(entry for entry in entries.values() if not entry.why_skipped)
    return Manifest(values["device_type"], values["chips"], usable, tuple(notes), skipped)


def _read_kernels(
    tables: Sequence[Mapping[str, Any]], device_type: str, path: str, strays: Sequence[str]
) -> dict[tuple[str, str], ManifestEntry]:
    """A table that follows a `simt` one of the same name replaces its entries, and inherits the keys that it lacks."""
    entries: dict[tuple[str, str], ManifestEntry] = {}
    simt_tables: dict[str, Mapping[str, Any]] = {}
    replaceable: set[tuple[str, str]] = set()
    for number, table in enumerate(tables, start=1):
        where, is_simt = f"{path}, kernel {number}", table.get("op") == SIMT
        name = _read_table(table, {key: _KERNEL_KEYS[key] for key in ("op", "name")}, where)["name"]
        follows_spec = is_simt or (name in simt_tables and "dtypes" not in table)
        if is_simt:
            floats = _read_table(table, _SIMT_KEYS, where)["dtypes"]
            table = simt_tables[name] = {**table, "op": list(simt_ops()), "dtypes": [*floats, *INTEGERS]}
        elif base := simt_tables.get(name):
            conditions = {key: base.get(key, {}) | table[key] for key in _CONDITION_KEYS if _is_table(table.get(key))}
            table = {**base, **table, **conditions}
        for entry in read_entries(table, device_type, where, strays, follows_spec=follows_spec):
            key = entry.op, entry.name
            if key in entries and (is_simt or key not in replaceable):
                raise PluginError(f"{where}: {entry.op} already has a kernel named {entry.name!r}")
            entries[key] = entry
            (replaceable.add if is_simt else replaceable.discard)(key)
    return entries


def read_entries(
    table: Mapping[str, Any], device_type: str, where: str, strays: Sequence[str] = (), *, follows_spec: bool = False
) -> list[ManifestEntry]:
    """The entries of one [[kernels]] table. `strays` describes the manifest's unknown keys outside any such table.

    An unknown key may be a condition, misspelt or from a later release, without which the kernel gives wrong values.
    So each entry then has a `why_skipped`.
    """
    _read_table({"device_type": device_type}, {"device_type": _DEVICE_TYPE}, where)
    values = _read_table(table, _KERNEL_KEYS, where)
    unknown = [*strays, *(_stray(key, in_kernel=True) for key in table if key not in _KERNEL_KEYS)]
    for section, rules in _CONDITION_KEYS.items():
        unknown += [unknown_name(f"key in `{section}`", key, rules) for key in values[section] if key not in rules]
        _read_table(values[section], rules, f"{where}, `{section}`")
    op = values.pop("op")
    values["listed_dtypes"] = tuple(vars(torch)[name] for name in values.pop("dtypes"))
    values["follows_spec"] = follows_spec
    values["argument_dtypes"] = {
        argument: tuple(vars(torch)[name] for name in names) for argument, names in values["argument_dtypes"].items()
    }
    values["why_skipped"] = f"{where}: {DROPPED} for an {'; and an '.join(unknown)}" if unknown else ""
    return [ManifestEntry(name, device_type=device_type, **values) for name in ([op] if isinstance(op, str) else op)]


def _is_remark(key: str, value: Any) -> bool:
    """Whether an unknown top-level key is text about the plugin, such as its vendor, and so no kernel's condition."""
    optional = [name for name, rule in _KERNEL_KEYS.items() if rule.default is not _MISSING]
    conditions = [*optional, *_CONDITION_KEYS["requires"], *_CONDITION_KEYS["limits"]]
    return isinstance(value, str) and not difflib.get_close_matches(key.lower(), conditions, cutoff=0.75)


def _stray(key: str, *, in_kernel: bool = False) -> str:
    kind, known = ("key", _KERNEL_KEYS) if in_kernel else ("top-level key", _PLUGIN_KEYS)
    homes = {"a [[kernels]] table": _KERNEL_KEYS} | {f"a kernel's `{s}`": keys for s, keys in _CONDITION_KEYS.items()}
    home = next((home for home, keys in homes.items() if key in keys), None)
    return f"unknown {kind} {key!r}, which belongs in {home}" if home else unknown_name(kind, key, known)


def _read_table(table: Mapping[str, Any], rules: Mapping[str, _Rule], where: str) -> dict[str, Any]:
    for key, rule in rules.items():
        if key in table and not rule.accepts(table[key]):
            raise PluginError(f"{where}: `{key}` is {table[key]!r}; expected {rule.expected}")
        if key not in table and rule.default is _MISSING:
            unknown = [key for key in table if key not in rules]
            strays = f" (unknown keys here: {', '.join(unknown)})" if unknown else ""
            raise PluginError(f"{where}: `{key}` is missing{strays}; expected {rule.expected}")
    return {key: table.get(key, rule.default) for key, rule in rules.items()}
