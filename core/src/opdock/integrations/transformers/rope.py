"""Rotary functions.

A trace shows that a function only rearranges, multiplies and adds, with small constants. Such a function is a
polynomial in its inputs, so runs on random numbers tell which rotation it is.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.integrations.transformers import numerics, tracing
from opdock.integrations.transformers.guards import keeps_dtype, why_op_declines
from opdock.integrations.transformers.replacement import OTHER_ARGUMENTS, FallBack
from opdock.integrations.transformers.stock_code import Assumptions, Name, NoMatch, layers
from opdock.ops import llm
from opdock.runtime.schema.spec import find_spec

_MOVES = "getitem shape size cat concat stack chunk split unbind flatten unflatten reshape view transpose unsqueeze"
_OTHERS = "repeat_interleave view_as_complex view_as_real device add sub mul neg floordiv"
_OPS = tracing.CASTS | {*_MOVES.split(), *_OTHERS.split()}
_CONSTANTS = frozenset({*range(-3, 4), torch.float32})
# Batch, heads of q and of k, tokens, head_dim, and the tables' batch. Each is beyond the constants at least once.
_SHAPES = (4, 6, 5, 7, 16, 4), (2, 3, 1, 13, 12, 1)


class _Form(NamedTuple):
    layout: str  # of q and k, in batch, heads, tokens and features
    has_batch: bool  # whether the tables have a batch dimension
    # A pair is a feature of each half, or two neighbours; or two neighbours that go to the halves, as in DeepSeek.
    pairs: str
    # A table has a column for each feature or each pair, or uses its first half for the pairs, or it is complex.
    columns: str
    is_reversed: bool = False
    part: str = ""  # narrower tables rotate the "leading" or the "trailing" features, or are an error
    promotes: bool = False  # wider tables widen the result


def _op(form: _Form) -> Any:
    return llm.llama4_rope if form.columns == "complex" else llm.rope


_LAYOUTS = ("bhtd", True), ("bthd", True), ("thd", False), ("bthd", False), ("bhtd", False)  # several may fit
_PAIRS, _COLUMNS = ("halves", "neighbours", "neighbours to halves"), ("features", "first half", "pairs")


def _as_bhtd(x: Tensor, layout: str) -> Tensor:
    return x if layout == "bhtd" else (x if layout == "bthd" else x.unsqueeze(0)).transpose(1, 2)


def _as_given(x: Tensor, layout: str) -> Tensor:
    return x if layout == "bhtd" else x.transpose(1, 2) if layout == "bthd" else x.transpose(1, 2).squeeze(0)


def _rotated_features(form: _Form, table: Tensor) -> int:
    width = int(table.shape[-1]) if isinstance(table.shape[-1], Tensor) else table.shape[-1]  # under jit.trace
    return width * (2 if form.columns in ("pairs", "complex") else 1)


def _rotate(op: Any, form: _Form, rotated: Sequence[Tensor], tables: Sequence[Tensor]) -> Any:
    kept = rotated[0].shape[-1] - _rotated_features(form, tables[0]) if form.part == "trailing" else 0
    if kept:
        fronts, backs = zip(*[x.split([kept, x.shape[-1] - kept], -1) for x in rotated], strict=True)
        turned = _rotate(op, form, backs, tables)
        whole = [torch.cat(parts, -1) for parts in zip(fronts, [turned] if len(backs) == 1 else turned, strict=True)]
        return whole[0] if len(whole) == 1 else tuple(whole)
    layout, heads = form.layout, [_as_bhtd(x, form.layout) for x in rotated]
    if form.pairs == "neighbours to halves":
        heads = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in heads]
    q, k = heads[0], heads[1] if len(heads) == 2 else heads[0].detach()[:, :1]  # no kernel runs without a key head
    if form.columns == "complex":
        results = [x.transpose(1, 2) for x in op(q.transpose(1, 2), k.transpose(1, 2), tables[0])]
    else:
        (cos, sin), width, interleaved = tables, _rotated_features(form, tables[0]), form.pairs == "neighbours"
        if form.columns == "first half":
            cos, sin = cos[..., : width // 2], sin[..., : width // 2]
        per_feature = interleaved and form.columns == "features"
        sin = -sin if form.is_reversed else sin
        results = op(q, k, cos, sin, rotary_dim=width, interleaved=interleaved, per_feature=per_feature)
    q = _as_given(results[0], layout)
    return q if len(heads) == 1 else (q, _as_given(results[1], layout))


def _sample(form: _Form, count: int, shape: Sequence[int], rotated: int) -> tuple[list[Tensor], list[Tensor]]:
    batch, q_heads, k_heads, tokens, width, table_batch = shape
    batch, leading = 1 if form.layout == "thd" else batch, (table_batch,) * form.has_batch
    table = *leading, tokens, rotated // 2 if form.columns in ("pairs", "complex") else rotated
    q, k, cos, sin = numerics.numbers((batch, q_heads, tokens, width), (batch, k_heads, tokens, width), table, table)
    tables = [torch.complex(cos, sin)] if form.columns == "complex" else [cos, sin]
    return [_as_given(x, form.layout).contiguous() for x in (q, k)][: count - len(tables)], tables


def _holds(trace: tracing.Trace, form: _Form, unrotated: int, runs: dict[Any, Any]) -> bool:
    """`runs` keeps the samples and the function's results, which the forms of one layout share."""
    for shape in _SHAPES:
        if (key := (form.columns, shape, unrotated)) not in runs:
            rotated, tables = _sample(form, len(trace.inputs), shape, shape[4] - unrotated)
            runs[key] = rotated, tables, trace.run([*rotated, *tables])
        rotated, tables, found = runs[key]
        if found is None or not numerics.agrees(found, _rotate(find_spec(_op(form)).reference, form, rotated, tables)):
            return False
    return True


def _identify(trace: tracing.Trace, layout: str, has_batch: bool) -> _Form | None:
    forms = [_Form(layout, has_batch, *fields) for fields in itertools.product(_PAIRS, _COLUMNS)]
    forms += [form._replace(is_reversed=True) for form in forms if form.pairs == "halves"]
    if has_batch and len(trace.inputs) == 3:
        forms.append(_Form(layout, has_batch, "neighbours", "complex"))
    runs: dict[Any, Any] = {}
    if (form := next((form for form in forms if _holds(trace, form, 0, runs)), None)) is None:
        return None
    rotated, tables = _sample(form, len(trace.inputs), _SHAPES[1], _SHAPES[1][4])
    dtypes = []
    for table_dtype in (torch.bfloat16, torch.float32):
        found = trace.run(
            [x.bfloat16() for x in rotated] + [t if t.is_complex() else t.to(table_dtype) for t in tables]
        )
        dtypes.append({getattr(x, "dtype", None) for x in (found if isinstance(found, tuple) else [found])})
    if dtypes[0] != {torch.bfloat16} or len(dtypes[1]) != 1:
        raise NoMatch("it returns another dtype than it is given")
    form = form._replace(promotes=dtypes[1] != {torch.bfloat16})
    parts = ("leading", "trailing") if form.pairs != "neighbours to halves" and form.columns != "complex" else ()
    return next((partial for part in parts if _holds(trace, partial := form._replace(part=part), 4, runs)), form)


def _why_unsupported(form: _Form, rotated: Sequence[Tensor], tables: Sequence[Tensor]) -> str:
    q, k, cos, sin, layout = rotated[0], rotated[-1], tables[0], tables[-1], form.layout
    if cos.requires_grad or sin.requires_grad:
        return "its rotary tables need a gradient"
    if q.dtype != k.dtype or cos.dtype != sin.dtype or cos.is_complex() != (form.columns == "complex"):
        return "its heads or its rotary tables differ in dtype"
    if not q.device == cos.device == sin.device:
        return "its rotary tables are on another device"
    if form.promotes and q.dtype != cos.dtype and not keeps_dtype(q, cos, autocast_follows=True):
        return "its rotary tables are of a wider dtype than its heads"
    heads, keys, table = q.shape, k.shape, cos.shape  # stock broadcasts other shapes, or raises
    if len(heads) == len(keys) == len(layout) and len(table) == 2 + form.has_batch and table == sin.shape:
        tokens, width = layout.index("t"), _rotated_features(form, cos)
        has_batch = heads[0] == keys[0] and (not form.has_batch or table[0] in (1, heads[0]))
        has_width = heads[-1] == keys[-1] and (0 < width <= heads[-1] if form.part else width == heads[-1])
        if has_batch and has_width and table[-2] == heads[tokens] == keys[tokens] and width % 2 == 0:
            return why_op_declines(_op(form), q, k, *([] if form.columns == "complex" else tables))
    return "its rotary tables do not have one row for each token and the usual width"


class Rotation(NamedTuple):
    op: str
    build: Callable[[FallBack], Callable[..., Any]]  # makes the function's replacement
    # Of q, k, cos and sin: whether that is `rope` with its defaults, on the features that the tables cover.
    is_plain: Callable[[Tensor, Tensor, Tensor, Tensor], bool]


def match(name: Name, assumptions: Assumptions) -> Rotation:
    """For the function of this name."""
    stock, variants = name.value, []
    function = layers(stock)[-1]
    parameters = list(inspect.signature(function).parameters.values()) if inspect.isfunction(function) else []
    # Such as `unsqueeze_dim=2`, for heads that come after the tokens.
    axes: list[Any] = [{}] + [
        {p.name: axis} for p in parameters if type(p.default) is int for axis in (1, 2, 0) if axis != p.default
    ]
    without_keys: list[Any] = [{}] + [{p.name: None} for p in parameters[1:2] if p.default is None]
    for constants in [{**a, **b} for a, b in itertools.product(axes, without_keys)]:
        try:
            trace = tracing.trace(name, None, assumptions, ndim=4, **constants)
            trace.require_ops(_OPS)
            if len(trace.inputs) not in (3, 4) or trace.odd_constants(_CONSTANTS):
                raise NoMatch("it has other inputs or constants than a rotation")
            if not (forms := [form for layout in _LAYOUTS if (form := _identify(trace, *layout))]):
                raise NoMatch("its values differ from each rotation that opdock has")
            variants += [(trace.binder(), form) for form in forms]
        except NoMatch:
            if not constants:
                raise

    def build(fall_back: FallBack) -> Callable[..., Any]:
        def rotate(*args: Any, **kwargs: Any) -> Any:
            reason = OTHER_ARGUMENTS
            for bind, form in variants:
                if (inputs := bind(args, kwargs)) is not None:
                    split = -1 if form.columns == "complex" else -2
                    if not (reason := _why_unsupported(form, inputs[:split], inputs[split:])):
                        return _rotate(_op(form), form, inputs[:split], inputs[split:])
            fall_back(reason)
            return stock(*args, **kwargs)

        return rotate

    bind, first = variants[0]
    is_usual = first[:5] == ("bhtd", True, "halves", "features", False) and first.part != "trailing"

    def is_plain(*tensors: Tensor) -> bool:
        if not is_usual or (inputs := bind(tensors, {})) is None:
            return False
        return len(inputs) == 4 and not _why_unsupported(first, inputs[:2], inputs[2:])

    return Rotation(_op(first).opdock_name, build, is_plain)
