"""Puts attention's norms of q and k into the rotation that follows them."""

import ast
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from opdock.integrations import patching
from opdock.integrations.transformers import fusion, norms
from opdock.integrations.transformers.guards import are_plain
from opdock.integrations.transformers.source import Source, mentions, only_assign, overwrite
from opdock.ops import llm

IsPlain = Callable[[Any, Any, Any, Any], bool]  # see `rope.Rotation`


class _Unnormed(NamedTuple):
    norm: Any
    form: norms.PlainNorm
    x: Tensor
    is_transposed: bool  # after the norm

    def heads_first(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.is_transposed else x


def _put_off(owner: Any, norm: Any, x: Any, is_transposed: bool) -> Any:
    form: Any = are_plain(x) and x.ndim == 4 and fusion.form_of(norm, norms.PlainNorm)
    if fusion.runs(fusion.NORM_ROPE, norm, x, form and fusion.NORM_ROPE not in getattr(owner, patching.UNFUSED)):
        return _Unnormed(norm, form, x, is_transposed)
    return norm(x).transpose(1, 2) if is_transposed else norm(x)


def _normed(heads: Any) -> Any:
    return heads.heads_first(heads.norm(heads.x)) if type(heads) is _Unnormed else heads


def _norm_rope(rotate: Any, is_plain: IsPlain, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    if type(q) is _Unnormed and type(k) is _Unnormed and q.form is k.form and are_plain(cos, sin):
        form, heads = q.form, (q.heads_first(q.x), k.heads_first(k.x))
        of_q, of_k = form.arguments(q.norm, q.x), form.arguments(k.norm, k.x)
        if of_q and of_k and of_q[1] == of_k[1] and is_plain(*heads, cos, sin):
            return llm.qk_norm_rope(
                *heads, of_q[0], of_k[0], cos, sin, of_q[1], offset=form.offset, casting=form.casting,
                rotary_dim=cos.shape[-1],
            )  # fmt: skip
    return rotate(_normed(q), _normed(k), cos, sin)


def _last_norm(source: Source, name: str, stop: int) -> tuple[Any, Any] | None:
    """For `name = self.norm(...)`, with or without `.transpose(1, 2)`: that value, and the norm's call in it."""
    body: list[Any] = source.body
    start = next((i for i in reversed(range(stop)) if mentions(body[i], name)), None)
    if start is None or source.assigned(body[start]) != name or not only_assign(body[start:stop]):
        return None
    value = call = body[start].value
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        call = value.func.value if ast.unparse(value).endswith(").transpose(1, 2)") else value
    return (value, call) if source.child_called(call) else None


def fuse_in(source: Source, rotations: Mapping[str, IsPlain]) -> None:
    """Edit `q, k = rotate(q, k, cos, sin)`, if the last that happened to q and to k was a norm."""
    for position, statement in enumerate(source.body):
        call: Any = statement.value if isinstance(statement, ast.Assign) else None
        if not isinstance(call, ast.Call) or (rotate := ast.unparse(call.func)) not in rotations or call.keywords:
            continue
        names = [source.local(argument) for argument in call.args]
        if len(set(names) - {""}) != 4 or len(names) != 4:
            continue
        if [source.local(part) for part in getattr(statement.targets[0], "elts", ())] != names[:2]:  # type: ignore[attr-defined]
            continue
        found = [pair for name in names[:2] if (pair := _last_norm(source, name, position))]
        if len(found) == 2:
            put_off, self = source.name_for(_put_off), source.parameters[0]
            for value, norm in found:
                arguments = self, ast.unparse(norm.func), ast.unparse(norm.args[0]), str(value is not norm)
                overwrite(value, f"{put_off}({', '.join(arguments)})")
            helpers = source.name_for(_norm_rope), source.name_for(rotations[rotate])
            overwrite(call, f"{helpers[0]}({rotate}, {helpers[1]}, {', '.join(names)})")
            return
