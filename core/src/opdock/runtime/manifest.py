"""opdock.toml: what a plugin claims, read without importing it. docs/plugins.md describes each key."""

import codecs
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from opdock.runtime.errors import PluginError, unknown_name
from opdock.runtime.kernel import Chip

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

API_VERSION = 1
EVIDENCE = ("hardware", "compiled", "simulated")
UNTRIED = "untried"  # what `hardware` becomes on a chip outside `ran_on`
NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*")
DROPPED = "the kernel is skipped"  # in each note that costs a kernel
_MISSING: Any = object()


@dataclass(frozen=True)
class Claim:
    """One kernel for one op, as a manifest declares it."""

    op: str
    name: str
    device_type: str
    dtypes: tuple[torch.dtype, ...]
    evidence: str
    priority: int = 0
    deterministic: bool = True
    capturable: bool = True
    requires: Mapping[str, Any] = field(default_factory=dict)
    limits: Mapping[str, int] = field(default_factory=dict)
    ran_on: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # chip fact -> the values that `hardware` covers
    first_use_sample: str = "first"

    def evidence_on(self, chip: Chip) -> str:
        return UNTRIED if self.why_untried(chip) else self.evidence

    def why_untried(self, chip: Chip) -> str:
        """How `chip` differs from those that the kernel has run on, or an empty string."""
        return _differences(chip, self.ran_on) if self.evidence == "hardware" else ""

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
    claims: tuple[Claim, ...] = ()
    notes: tuple[str, ...] = ()  # what was skipped, and why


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
        "an op's name such as 'llm.rms_norm', or a list of them",
        lambda value: _is_name(value) or (value and _is_list_of(_is_name)(value)),
    ),
    "name": _Rule("a name in lower-case letters, digits, '_', '.' and '-'", _is_name),
    "dtypes": _Rule("a list of dtypes such as ['float32', 'bfloat16']", lambda v: v and _is_list_of(_is_dtype)(v)),
    "evidence": _Rule("one of " + ", ".join(map(repr, EVIDENCE)), lambda value: value in EVIDENCE),
    "priority": _Rule("an integer", lambda value: type(value) is int, 0),
    "deterministic": _flag(True),
    "capturable": _flag(True),
    "requires": _Rule("a table", _is_table, {}),
    "limits": _Rule("a table", _is_table, {}),
    "ran_on": _FACTS,
    "first_use_sample": _Rule("'first' or 'largest'", lambda value: value in ("first", "largest"), "first"),
}
_CONDITION_KEYS = {
    "requires": {"contiguous": _flag(None), "non_empty": _flag(None), "alignment": _POSITIVE, "chip": _FACTS},
    "limits": {"max_width": _POSITIVE, "max_elements": _POSITIVE},
}


def read_manifest(path: Path) -> Manifest:
    try:
        data = path.read_bytes()
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        table = tomllib.loads(data.decode(encoding))
    except OSError as error:
        raise PluginError(f"cannot read the manifest {path}: {error.strerror}") from error
    except ValueError as error:
        raise PluginError(f"{path} is not valid TOML: {error}") from error
    notes: list[str] = []
    values = _read_table(table, _PLUGIN_KEYS, str(path), notes)
    claims: dict[tuple[str, str], Claim] = {}
    for number, entry in enumerate(values["kernels"], start=1):
        for claim in read_claims(entry, values["device_type"], f"{path}, kernel {number}", notes):
            if claims.setdefault((claim.op, claim.name), claim) is not claim:
                raise PluginError(f"{path}, kernel {number}: {claim.op} already has a kernel named {claim.name!r}")
    return Manifest(values["device_type"], values["chips"], tuple(claims.values()), tuple(notes))


def read_claims(entry: Mapping[str, Any], device_type: str, where: str, notes: list[str]) -> list[Claim]:
    """The claims of one [[kernels]] table. What is skipped is added to `notes`."""
    _read_table({"device_type": device_type}, {"device_type": _DEVICE_TYPE}, where, notes)
    values = _read_table(entry, _KERNEL_KEYS, where, notes)
    for section, rules in _CONDITION_KEYS.items():
        for key in values[section].keys() - rules.keys():
            # Running a kernel without a condition that it relies on could give wrong values.
            notes.append(f"{where}: {DROPPED} for an {unknown_name(f'key in `{section}`', key, rules)}")
            return []
        _read_table(values[section], rules, f"{where}, `{section}`", notes)
    op = values.pop("op")
    values["dtypes"] = tuple(vars(torch)[name] for name in values["dtypes"])
    return [Claim(name, device_type=device_type, **values) for name in ([op] if isinstance(op, str) else op)]


def _read_table(table: Mapping[str, Any], rules: Mapping[str, _Rule], where: str, notes: list[str]) -> dict[str, Any]:
    unknown = [key for key in table if key not in rules]
    for key, rule in rules.items():
        if key in table and not rule.accepts(table[key]):
            raise PluginError(f"{where}: `{key}` is {table[key]!r}; expected {rule.expected}")
        if key not in table and rule.default is _MISSING:
            strays = f" (unknown keys here: {', '.join(unknown)})" if unknown else ""
            raise PluginError(f"{where}: `{key}` is missing{strays}; expected {rule.expected}")
    notes.extend(f"{where}: skipped an {unknown_name('key', key, rules)}" for key in unknown)
    return {key: table.get(key, rule.default) for key, rule in rules.items()}
