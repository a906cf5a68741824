"""The checks that make new inputs from an op's samples: other layouts and sizes, frozen inputs, NaN, and long sums."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

from opdock.runtime.plugins.loading import ABSENT
from opdock.runtime.schema import nested
from opdock.runtime.schema.call import TensorMeta, dtype_name
from opdock.runtime.schema.samples import Arguments, maker, retyped
from opdock.runtime.verify.kernel_checker import KernelChecker
from opdock.testing.conformance.sampled import require_own_backward
from opdock.testing.conformance.target import Target, Variants, fail, require_close

_Layout = Callable[[Tensor], Tensor]
_WIDTHS = (5, 1000, 8192, 16400, 32768)  # about where kernels change their strategy
_MANY_ROWS = 65537  # more than most grids' axes hold
_MOST_ELEMENTS = 2**22
_CANCELLED = 1e-12  # of an ordinary result: only fp64's rounding is left


def _stepped(tensor: Tensor) -> Tensor:
    """Every other element of a tensor twice the size in each dimension."""
    wide = tensor.new_full([2 * size for size in tensor.shape], torch.nan if tensor.is_floating_point() else 1)
    return wide[(slice(None, None, 2),) * tensor.ndim].copy_(tensor)


def _transposed(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def _broadcast(tensor: Tensor) -> Tensor:
    return tensor[:1].clone().expand(tensor.shape) if tensor.ndim > 1 and tensor.is_floating_point() else tensor


def _stride_0(tensor: Tensor) -> Tensor:
    return tensor.new_full((), 0.5).expand(tensor.shape)


def _misaligned(tensor: Tensor) -> Tensor:
    """The same strides, one element further on."""
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return torch.cat([memory[:1], memory]).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + 1)


def _each(layout: _Layout, values: Arguments) -> Arguments:
    return nested.mapped(Tensor, layout, values)


def _require_right(checker: KernelChecker, sample: Arguments | None = None, grads: Any = None, **options: Any) -> None:
    require_close(checker, checker.run(sample, grads, **options).results, checker.exact(sample, grads))


def _require_right_if_uniform(target: Target, checker: KernelChecker, grads: Any = None) -> None:
    """Equal rows can cancel a result, such as a softmax's gradient. That noise is judged on top of an ordinary one."""
    found, exact = dict(checker.run(None, grads).results), dict(checker.exact(None, grads))
    ordinary = target.checker(target.ordinary()).exact()
    for name in found.keys() & ordinary.keys():
        if exact[name].is_floating_point() and exact[name].norm() < _CANCELLED * ordinary[name].norm():
            found[name], exact[name] = found[name].cpu() + ordinary[name], exact[name] + ordinary[name]
    require_close(checker, found, exact)


def strides(target: Target) -> Variants:
    def of_inputs(layout: _Layout) -> None:
        _require_right_if_uniform(target, target.checker(_each(layout, target.ordinary())))

    def used_plan() -> KernelChecker:
        """One plan serves every address, and every layout of what backward gets."""
        checker = target.checker(target.ordinary())
        checker.run()
        return checker

    def of_addresses() -> None:
        checker = used_plan()
        _require_right(checker, _each(_misaligned, target.ordinary(seed=2)), _each(_misaligned, checker.grads))

    def of_gradients(layout: _Layout) -> None:
        require_own_backward(checker := used_plan())
        _require_right_if_uniform(target, checker, _each(layout, checker.grads))

    def of_saved() -> None:
        require_own_backward(checker := used_plan())
        _require_right(checker, before_backward=lambda name, saved: _transposed(saved))

    for label, layout in (("stepped", _stepped), ("transposed", _transposed), ("broadcast", _broadcast)):
        yield f"{label}-inputs", partial(of_inputs, layout)
    yield "misaligned", of_addresses
    if target.spec.differentiable:
        for label, layout in (("stepped", _stepped), ("transposed", _transposed), ("stride-0", _stride_0)):
            yield f"{label}-gradients", partial(of_gradients, layout)
        yield "transposed-saved-tensors", of_saved


def sizes(target: Target) -> Variants:
    def of(rows: int, width: int) -> None:
        _require_right(target.checker(target.workload(rows, width=width)))

    def at_most(count: int) -> None:
        width = min(_WIDTHS[1], limits.get("max_width", count))
        call = target.checker(target.workload(1, width=width)).call
        metas = nested.only(TensorMeta, (*call.args.values(), *call.outputs))
        of(max(1, count // max(meta.numel for meta in metas)), width)

    def too_large() -> None:
        raise SkipTest(f"a limit above {_MOST_ELEMENTS} elements is too large to reach")

    limits = target.entry.limits
    if target.spec.workload is None and not limits:
        return
    for width in _WIDTHS:
        if width < limits.get("max_width", math.inf):
            yield f"width-{width}", partial(of, 3, width)
    if target.dtype == target.entry.dtypes[0]:  # slow in an interpreter, and a grid is the same for the others
        yield f"{_MANY_ROWS}-rows", partial(of, _MANY_ROWS, 8)
    for name, reach in (("max_width", partial(of, 2)), ("max_elements", at_most)):
        if name in limits:
            yield f"at-{name}", partial(reach, limits[name]) if limits[name] <= _MOST_ELEMENTS else too_large


def dtypes(target: Target) -> Variants:
    def of(name: str, dtype: torch.dtype) -> None:
        spec, samples = target.spec, [target.sample(label) for label in target.served]
        sample = next((sample for sample in samples if sample[spec.names.index(name)] is not None), None)
        if sample is None:
            raise SkipTest(f"the kernel takes no sample that has `{name}`")
        sample = retyped(spec, sample, {name: (dtype,)})
        try:
            spec.call(sample, frozenset())
        except (TypeError, ValueError) as error:
            raise SkipTest(f"the op does not take it beside the sample's other dtypes: {error}") from None
        _require_right(target.checker(sample))

    for name, allowed in target.entry.argument_dtypes.items():
        for dtype in allowed:
            yield f"{name}-{dtype_name(dtype)}", partial(of, name, dtype)


def state(target: Target) -> Variants:
    def call_in_between() -> None:
        """As with two layers: another call runs between a forward and its backward, and before its results are read."""
        checker, other = target.checker(target.ordinary()), target.ordinary(seed=2)

        def after_another(name: str, saved: Tensor) -> Tensor:
            checker.run(other)
            return saved

        run = checker.run(before_backward=after_another)
        checker.run(other)
        require_close(checker, run.results, checker.exact(), "with another call in between")

    yield "call-in-between", call_in_between


def frozen(target: Target) -> Variants:
    def only(name: str, size: Callable[[torch.Size], float]) -> None:
        require_own_backward(checker := target.checker(target.sample(target.pick(size)), trainable=[name]))
        _require_right(checker)

    for name in target.spec.gradient_of if len(target.spec.gradient_of) > 1 else ():
        yield f"all-but-{name}", partial(only, name, lambda shape: 0)
        yield f"all-but-{name}-widest", partial(only, name, _width)


def nonfinite(target: Target) -> Variants:
    def planted(position: int, value: float) -> None:
        sample = target.ordinary()
        tensor = next((t for t in reversed(nested.only(Tensor, [sample[position]])) if t.numel()), None)
        if tensor is None or not tensor.is_floating_point():
            raise SkipTest("the sample has no floating-point tensor there")
        tensor[(0,) * tensor.ndim] = torch.tensor(value).to(tensor.dtype)  # some fp8 types have no inf
        # Whether a gradient at infinity is 0, inf or NaN depends on how its formula is arranged.
        _require_right(target.checker(sample, trainable=() if value == torch.inf else None))

    for position, parameter in enumerate(target.spec.parameters):
        if parameter.is_tensor and parameter.name != target.spec.seed and target.dtype.is_floating_point:
            yield f"nan-in-{parameter.name}", partial(planted, position, torch.nan)
            yield f"inf-in-{parameter.name}", partial(planted, position, torch.inf)


def accumulation(target: Target) -> Variants:
    def of_one_sign(size: Callable[[torch.Size], float]) -> None:
        """Such a sum soon outgrows its terms, and stalls if it is kept in half precision."""
        checker = target.checker(target.sample(target.pick(size), positive=True))
        _require_right(checker, grads=checker.make_grads(maker(target.dtype, seed=1, positive=True)))

    if target.dtype in (torch.float16, torch.bfloat16):
        yield "widest", partial(of_one_sign, _width)
        yield "most-rows", partial(of_one_sign, lambda shape: shape.numel() / _width(shape))


def entry(target: Target) -> Variants:
    def serves_a_sample() -> None:
        if not target.labels:
            fail(f"{target.spec.name} has no `samples`, so nothing can be checked")
        if not target.served:
            try:
                target.checker(target.sample(target.labels[0]))
            except SkipTest as reason:
                if ABSENT in str(reason):
                    raise
                fail(f"it takes none of the op's samples; the first was {reason}")
            fail("it takes none of the op's samples but empty ones")
        target.checker(target.ordinary())

    yield "serves-a-sample", serves_a_sample


def _width(shape: torch.Size) -> int:
    return shape[-1] if shape else 1
