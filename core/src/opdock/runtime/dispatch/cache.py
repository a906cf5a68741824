"""Finds the bound kernel for a call, in one of three ways.

A call is a layout (the policy, dtypes, devices and options) and sizes (shapes, strides and ints). Known sizes are
looked up. New ones go to the layout's templates, which redo only the arithmetic. Where no template's guards hold, the
call is validated, selected and planned in full, and that gives another template.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opdock.runtime.base import caches, torch_private
from opdock.runtime.base.environment import log
from opdock.runtime.dispatch.bound_kernel import BoundKernel
from opdock.runtime.dispatch.template import NoTemplate, Sizes, Template, leaves, make_template
from opdock.runtime.dispatch.user_kernel import BoundUserKernel
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import Call, Strides, TensorMeta, metas_of
from opdock.runtime.schema.spec import OpSpec

_LAYOUTS = 256  # for each op
_SIZES, _SIZES_WITH_TEMPLATES = 1024, 128  # for each layout. An entry holds a plan and no tensor
_TEMPLATES = 64
_HITS_FOR_A_TRACE = 16  # past the first _TEMPLATES traces, which each cost about that many full plans

Describe = Callable[[Sizes], tuple[Call, Mapping[str, Strides | None]]]  # the call, and backward's unusual strides


class _BySize(dict[Sizes, BoundKernel]):
    def __init__(self) -> None:
        self._templates: list[Template] = []  # the last used first
        self._seen: dict[Hashable, tuple[list[Any], list[bool]]] = {}  # by ranks: the first sizes, and which changed
        self._credit = _TEMPLATES * _HITS_FOR_A_TRACE

    def __missing__(self, sizes: Sizes) -> BoundKernel | None:
        if torch_private.jit_tracing():  # its sizes are tensors, which no entry equals but a template would accept
            return None
        templates = self._templates
        for template in templates:
            bound: BoundKernel | None = template(sizes)
            if bound is not None:
                if template is not templates[0]:
                    self._templates = [template, *(other for other in templates if other is not template)]
                self._credit += 1
                self.keep(sizes, bound)
                return bound
        return None

    def keep(self, sizes: Sizes, bound: BoundKernel) -> None:
        if len(self) >= (_SIZES_WITH_TEMPLATES if self._templates else _SIZES):
            self.clear()
        self[sizes] = bound

    def learn(self, sizes: Sizes, bound: BoundKernel, bind: Callable[[Sizes], BoundKernel]) -> None:
        """As in torch.compile, a size is dynamic once it has changed, so fixed shapes never pay for a trace."""
        numbers = list(leaves(sizes))
        first, dynamic = self._seen.setdefault(_ranks(sizes), (numbers, [False] * len(numbers)))
        dynamic[:] = [flag or old != new for flag, old, new in zip(dynamic, first, numbers, strict=True)]
        if any(dynamic) and self._credit > 0:
            self._credit -= _HITS_FOR_A_TRACE
            try:
                self._templates = [make_template(bind, sizes, list(dynamic), bound), *self._templates[: _TEMPLATES - 1]]
            except NoTemplate as reason:
                log.debug("%s is planned again for each size: %s", bound.spec.name, reason)


def _ranks(sizes: Any) -> Hashable:
    return tuple(map(_ranks, sizes)) if isinstance(sizes, tuple) else None


class KernelCache:
    """One op's. `layouts[layout][sizes]` is the bound kernel, or else None or a KeyError."""

    def __init__(self, spec: OpSpec) -> None:
        self.spec, self.layouts = spec, caches.new_cache()
        self._kind = BoundKernel if spec.is_built_in else BoundUserKernel

    def known(self, layout: Hashable, sizes: Sizes) -> BoundKernel | None:
        by_size = self.layouts.get(layout)
        return None if by_size is None else by_size[sizes]

    def find(self, policy: str, layout: Hashable, sizes: Sizes, describe: Describe) -> BoundKernel:
        """`layout` and `sizes` must hold all that could change the call's validity, kernel or plan."""
        if (by_size := self.layouts.get(layout)) is None:
            if len(self.layouts) >= _LAYOUTS:
                self.layouts.clear()
            by_size = self.layouts[layout] = _BySize()  # before binding, so that a change of kernels meanwhile drops it
        bound: BoundKernel | None = by_size[sizes]
        if bound is None:
            if CACHES[self.spec.name] is not self:
                raise replaced_error(self.spec.name)
            bind = partial(self._bind, policy, describe, {})
            bound = bind(sizes)
            bound.announce()
            if bound.lasts:
                by_size.learn(sizes, bound, bind)
                by_size.keep(sizes, bound)
        return bound

    def find_for(
        self,
        policy: str,
        metas: Sequence[Any],
        device: torch.device,
        needs_grad: frozenset[str],
        backward_strides: Mapping[str, Strides | None] | None = None,
    ) -> BoundKernel:
        """The same, from cleaned arguments with a TensorMeta for each tensor."""
        strides = backward_strides or {}
        kinds = [meta.dtype if isinstance(meta, TensorMeta) else _kind_of(meta) for meta in metas]
        layout = (
            policy,
            device,
            needs_grad,
            torch_private.deterministic(),
            torch_private.any_autocast(),
            *kinds,
            *strides,
        )

        def describe(sizes: Sizes) -> tuple[Call, Mapping[str, Strides | None]]:
            call = self.spec.call_from_metas(resized(metas, sizes[0]), device, needs_grad)
            return call, dict(zip(strides, sizes[1], strict=True))

        return self.find(policy, layout, (sizes_of(metas), tuple(strides.values())), describe)

    def _bind(self, policy: str, describe: Describe, trusted: dict[str, bool], sizes: Sizes) -> BoundKernel:
        call, strides = describe(sizes)
        # Results that were right for one kind of layout say nothing of another.
        for meta in nested.only(TensorMeta, call.args.values()):
            if meta != meta.dense():
                _ = meta == meta.dense(keep_order=True)  # it leaves guards
        return self._kind(self.spec, call, policy, self.find_for, trusted, strides)


def replaced_error(op: str) -> RuntimeError:
    return RuntimeError(
        f"{op} has been defined again, and this function or graph is from before that; use the new function, and "
        "rebuild whatever holds the old one"
    )


def describe_call(
    spec: OpSpec, args: Sequence[Any], needs_grad: frozenset[str], sizes: Sizes
) -> tuple[Call, Mapping[str, Strides | None]]:
    """A `Describe` for cleaned arguments."""
    return spec.call_from_metas(resized(metas_of(args), sizes), spec.device_of(args), needs_grad), {}


def _is_list(meta: Any) -> bool:
    return type(meta) is tuple and bool(meta) and isinstance(meta[0], TensorMeta)


def _kind_of(value: Any) -> Hashable:
    if type(value) is int:
        return int
    return tuple(meta.dtype for meta in value) if _is_list(value) else repr(value)


def sizes_of(metas: Sequence[Any]) -> Sizes:
    """For each argument: a tensor's shape and strides, those of each in a list, an int itself, or else None."""
    return tuple(
        (m.shape, m.strides)
        if isinstance(m, TensorMeta)
        else m
        if type(m) is int
        else sizes_of(m)
        if _is_list(m)
        else None
        for m in metas
    )


def resized(metas: Sequence[Any], sizes: Sizes) -> list[Any]:
    return [
        TensorMeta(tuple(size[0]), meta.dtype, size[1])
        if isinstance(meta, TensorMeta)
        else size
        if isinstance(size, int)
        else tuple(resized(meta, size))
        if _is_list(meta)
        else meta
        for meta, size in zip(metas, sizes, strict=True)
    ]


CACHES: dict[str, KernelCache] = {}  # by op name
