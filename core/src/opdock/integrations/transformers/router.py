"""A router's softmax in fp32, its top-k and the division by their sum."""

import ast
import inspect
from typing import Any

import torch
from torch import nn

from opdock.integrations.transformers import fusion
from opdock.integrations.transformers.guards import are_plain
from opdock.integrations.transformers.replacement import Kind, Replacement
from opdock.integrations.transformers.source import Source, mentions, redecorated, statements
from opdock.integrations.transformers.stock_code import Assumptions, NoMatch, named_by
from opdock.ops import moe

_LAST = {"dim": "-1"}
_TRUSTED = frozenset({"softmax", "topk", "sum", "float"})
_MOST_EXPERTS, _MOST_CHOICES = 4096, 64  # beyond these it is no router, and sorting is the better way


def _choose(owner: nn.Module, logits: Any, top_k: Any, normalize: Any) -> Any:
    """None if the router's own statements must run."""
    fits = are_plain(logits) and logits.dtype != torch.float64 and logits.ndim > 0 and type(normalize) is bool
    fits = fits and type(top_k) is int and 1 <= top_k <= _MOST_CHOICES and top_k <= logits.shape[-1] <= _MOST_EXPERTS
    if not fusion.runs(fusion.TOP_K, owner, logits, fits):
        return None
    return moe.topk_softmax(logits, top_k, normalize=normalize)[:2]


def _keywords(call: ast.Call) -> dict[Any, str]:
    return {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}


def _is_setting(source: Source, node: Any) -> bool:
    """Whether it is a constant or an attribute of the module, which may be read early."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Constant) or ast.unparse(node) == source.parameters[0]


def _logits_of(source: Source, call: Any) -> str:
    """The variable of which this is the softmax in fp32, or an empty string."""
    if not isinstance(call, ast.Call) or len(call.args) != 1:
        return ""
    given, options = call.args[0], _keywords(call)
    dtypes = [source.global_at(keyword.value) for keyword in call.keywords if keyword.arg == "dtype"]
    if not dtypes and ast.unparse(given).endswith(".float()") and isinstance(given, ast.Call):
        given, dtypes = given.func.value, [torch.float32]  # type: ignore[attr-defined]
    options.pop("dtype", None)
    is_softmax = source.global_at(call.func) in (torch.softmax, nn.functional.softmax)
    return source.local(given) if is_softmax and options == _LAST and dtypes == [torch.float32] else ""


def _fuse_at(source: Source, start: int) -> bool:
    body: list[Any] = source.body
    shares, choice = source.assigned(body[start]), body[start + 1]
    if not shares or not (logits := _logits_of(source, body[start].value)) or not isinstance(choice, ast.Assign):
        return False
    call, names = choice.value, [source.local(part) for part in getattr(choice.targets[0], "elts", ())]
    if not isinstance(call, ast.Call) or source.global_at(call.func) is not torch.topk or _keywords(call) != _LAST:
        return False
    if len(call.args) != 2 or source.local(call.args[0]) != shares or not _is_setting(source, call.args[1]):
        return False
    if len(choice.targets) != 1 or len(names) != 2 or not all(names) or sum(mentions(s, shares) for s in body) != 2:
        return False
    after, division = body[start + 2], f"{names[0]} /= {names[0]}.sum(dim=-1, keepdim=True)"
    is_optional = isinstance(after, ast.If) and _is_setting(source, after.test) and not after.orelse
    divides = [ast.unparse(statement) for statement in (after.body if is_optional else [after])] == [division]
    normalize, stop = ast.unparse(after.test) if is_optional and divides else divides, start + 2 + divides
    arguments = f"{source.parameters[0]}, {logits}, {ast.unparse(call.args[1])}, {normalize}"
    text = f"_opdock_chosen = {source.name_for(_choose)}({arguments})\n"
    new = statements(f"{text}if _opdock_chosen is not None: {', '.join(names)} = _opdock_chosen", body[start])
    new[1].orelse = body[start:stop]
    body[start:stop] = new
    return True


def _match(module: Any, stock: Any, assumptions: Assumptions) -> Replacement:
    inner = inspect.unwrap(stock.forward)
    if not inspect.isfunction(inner) or not {"softmax", "topk"} <= set(inner.__code__.co_names):
        raise NoMatch("it takes no top-k of a softmax")
    source = Source(inner)
    if not any(_fuse_at(source, start) for start in range(len(source.body) - 2)):
        raise NoMatch("it takes no top-k of a softmax")
    for name in named_by(inner):
        assumptions.watch(name, with_code=False)
        if name.name in _TRUSTED and callable(name.value):
            assumptions.trust(name)
    forward = redecorated(stock.forward, source.compiled())
    return Replacement(lambda fall_back: forward, lambda module: (fusion.TOP_K, ""))


KIND = Kind("router", (fusion.TOP_K,), _match, lambda module: False, is_optional=True)
