"""Which plugin the user asked for: `use`, `set_default` and OPDOCK_USE.

A policy travels as JSON text. That is a cheap cache key, and a constant that compiled and exported graphs can hold.
"""

import contextlib
import contextvars
import fnmatch
import functools
import json
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opdock.runtime.base import environment
from opdock.runtime.base.errors import unknown_name
from opdock.runtime.plugins import registry
from opdock.runtime.schema.spec import CATALOGUE, Op, find_spec, why_unknown

AUTO = "auto"


@dataclass(frozen=True)
class Policy:
    backend: str = AUTO
    ops: tuple[tuple[str, str], ...] = ()  # (pattern, backend); the first match wins
    strict: bool = False

    @staticmethod
    @functools.lru_cache(64)
    def decode(text: str) -> "Policy":
        fields = json.loads(text)
        rules = tuple(map(tuple, fields.get("ops", ())))
        return Policy(fields.get("backend", AUTO), rules, fields.get("strict", False))

    def encode(self) -> str:
        fields = {"backend": self.backend != AUTO and self.backend, "ops": self.ops, "strict": self.strict}
        return json.dumps({key: value for key, value in fields.items() if value})

    def backend_for(self, op: str) -> str:
        return next((backend for pattern, backend in self.ops if fnmatch.fnmatchcase(op, pattern)), self.backend)

    def refined(self, backend: str | None, ops: Mapping[str, str], strict: bool | None) -> "Policy":
        """This policy under an inner one. Naming a backend drops the outer rules; an exact op name beats a pattern."""
        rules = sorted(ops.items(), key=lambda rule: any(wildcard in rule[0] for wildcard in "*?["))
        outer = () if backend else tuple(rule for rule in self.ops if rule[0] not in ops)
        return Policy(backend or self.backend, (*rules, *outer), self.strict if strict is None else strict)


def _normal(name: str) -> str:
    return "/".join(part.strip() for part in name.lower().split("/"))


def _from_environment() -> Policy:
    rules = [tuple(map(_normal, item.rpartition("=")[::2])) for item in environment.USE]
    backend = next((backend for pattern, backend in rules if not pattern), None)
    return Policy().refined(backend, {pattern: backend for pattern, backend in rules if pattern}, environment.STRICT)


_ENVIRONMENT = _from_environment()
_default = _ENVIRONMENT.encode()
_scoped: contextvars.ContextVar[str | None] = contextvars.ContextVar("opdock_policy", default=None)


def current() -> str:
    return _scoped.get() or _default


class _Ambient(types.ModuleType):
    # Dynamo cannot trace ContextVar.get, but it guards a module's attributes with a real getattr.
    # So a compiled function reads this property on every call, and keeps one graph per policy.
    @property
    def policy(self) -> str:
        return current()


ambient = _Ambient("opdock_ambient")


def check_environment(policy: Policy) -> None:
    """Raise if `policy` rests on a name in OPDOCK_USE that nothing has. It waits for a call, so that imports go on."""
    if policy.backend == _ENVIRONMENT.backend != AUTO:
        _check_backend("OPDOCK_USE", policy.backend)
    for pattern, backend in set(policy.ops) & set(_ENVIRONMENT.ops):
        _check_pattern("OPDOCK_USE", pattern)
        _check_backend("OPDOCK_USE", backend)


def _check_backend(where: str, backend: Any) -> str:
    if not isinstance(backend, str):
        raise TypeError(f"{where}: the backend is {backend!r}; expected a name such as 'reference' or 'plugin/kernel'")
    known = {AUTO, registry.REFERENCE, *(plugin.name for plugin in registry.installed)}
    for plugin in registry.installed:
        known |= {f"{plugin.name}/{entry.name}" for entry in (*plugin.manifest.entries, *plugin.manifest.skipped)}
    if _normal(backend) not in known:
        raise ValueError(f"{where}: {unknown_name('plugin or kernel', backend, known)}")
    return _normal(backend)


def _check_pattern(where: str, op: Op) -> str:
    pattern = _normal(op) if isinstance(op, str) else find_spec(op).name
    if not fnmatch.filter(CATALOGUE, pattern):
        why = why_unknown(pattern)  # it imports the packages that may have a match
        if not fnmatch.filter(CATALOGUE, pattern):
            raise ValueError(f"{where}: {why}")
    return pattern


def _checked(
    where: str, backend: str | None, ops: Mapping[Any, str] | None, strict: bool | None
) -> tuple[str | None, dict[str, str], bool | None]:
    if not isinstance(ops, Mapping | None):
        raise TypeError(f"{where}: `ops` is {ops!r}; expected a mapping such as {{'llm.*': 'reference'}}")
    if not isinstance(strict, bool | None):
        raise TypeError(f"{where}: `strict` is {strict!r}; expected True or False")
    rules = {_check_pattern(where, op): _check_backend(where, name) for op, name in (ops or {}).items()}
    return None if backend is None else _check_backend(where, backend), rules, strict


def use(
    backend: str | None = None, *, ops: Mapping[Any, str] | None = None, strict: bool | None = None
) -> contextlib.AbstractContextManager[None]:
    """Choose the kernels of the ops called inside the block, in this thread or asyncio task.

    `backend` is "auto", "reference", a plugin or "plugin/kernel", and `ops` maps ops or name patterns to the same.
    With `strict=True` a call raises FallbackError rather than fall back to the reference. Nested blocks inherit what
    they leave out.
    """
    return _using(*_checked("opdock.use", backend, ops, strict))


@contextlib.contextmanager
def _using(backend: str | None, ops: Mapping[str, str], strict: bool | None) -> Iterator[None]:
    token = _scoped.set(Policy.decode(current()).refined(backend, ops, strict).encode())
    try:
        yield
    finally:
        _scoped.reset(token)


def set_default(
    backend: str | None = None, *, ops: Mapping[Any, str] | None = None, strict: bool | None = None
) -> None:
    """Like `use`, for the whole process. Each call replaces the last; with no arguments, the environment rules."""
    global _default
    _default = _ENVIRONMENT.refined(*_checked("opdock.set_default", backend, ops, strict)).encode()
