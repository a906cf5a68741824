"""grouped_mm: a row product forward, and a row product, an outer product and a sum backward."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from opdock.plugin import Call, Refusal, TensorMeta
from opdock.simt.common.launch import Launch, Profile
from opdock.simt.common.rows import packed
from opdock.simt.moe.groups import Tiler, plan_clearing, plan_sums, plan_tiler
from opdock.simt.moe.products import MOST_ROWS, OuterProduct, Products, RowProduct, transposed


@dataclass(frozen=True)
class _Product:
    """A row product whose every row is written."""

    multiply: Callable[..., None]
    tiler: Tiler = field(repr=False)
    clear: Launch = field(repr=False)
    width: int = field(repr=False)

    def __call__(self, x: Tensor, weight: Tensor, bins: Tensor, bias: Tensor | None) -> Tensor:
        table, out = self.tiler(bins), x.new_empty((x.shape[0], self.width))
        self.multiply(x, weight, table, None, bias, out, None, None, None, None)
        self.clear(table, out)
        return out


@dataclass(frozen=True)
class GroupedPlan:
    forward: _Product
    gradients: tuple[TensorMeta | None, ...] = field(repr=False)
    for_x: _Product | None = field(repr=False)
    for_weight: Callable[..., None] | None = field(repr=False)
    for_bias: Callable[..., None] | None = field(repr=False)


def plan(call: Call, profile: Profile, engine: type[Products]) -> GroupedPlan | Refusal:
    rows, weight, (for_x, for_weight, for_bias) = call["x"].shape[0], call["weight"], call.gradients
    if rows > MOST_ROWS:
        return Refusal(f"{rows} rows are more than {MOST_ROWS}")
    products = engine(profile, rows, weight.shape[0], call.dtype.itemsize)
    tiler = plan_tiler(rows, weight.shape[0], products.tile_rows, profile, checks=True)

    def product(matrix: TensorMeta) -> _Product:
        multiply, _ = products.row_product(RowProduct(rows, matrix))
        return _Product(multiply, tiler, plan_clearing(rows, matrix.shape[2], profile), matrix.shape[2])

    return GroupedPlan(
        product(weight),
        call.gradients,
        product(transposed(weight, call.backward_strides["weight"])) if for_x else None,
        products.outer_product(OuterProduct(rows, for_weight)) if for_weight else None,
        plan_sums(rows, 0, for_bias, profile) if for_bias else None,
    )


def grouped_mm(plan: GroupedPlan, x: Tensor, weight: Tensor, bins: Tensor, bias: Tensor | None) -> tuple[Tensor]:
    return (plan.forward(x.contiguous(), weight, *packed(bins, bias)),)


def grouped_mm_backward(
    plan: GroupedPlan, grad_out: Tensor, x: Tensor, weight: Tensor, bins: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    grad_out, bins, (_, for_weight, for_bias) = grad_out.contiguous(), bins.contiguous(), plan.gradients
    grad_x = grad_weight = grad_bias = None
    if plan.for_x:
        grad_x = plan.for_x(grad_out, weight, bins, None)
    if for_weight and plan.for_weight:
        plan.for_weight(x.contiguous(), grad_out, bins, None, grad_weight := for_weight.empty(x.device))
    if for_bias and plan.for_bias:
        plan.for_bias(grad_out, bins, None, None, grad_bias := for_bias.empty(x.device))
    return grad_x, grad_weight, grad_bias
