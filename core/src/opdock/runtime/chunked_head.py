"""A language model's head, `x @ weight.T + bias`, with a loss on its logits that are never all held at once."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.runtime.base import torch_private

Step = Callable[[slice, Tensor], Tensor | None]
AddMatmul = Callable[[Tensor, Tensor, Tensor, bool], None]


def _add_matmul(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Not `addmm`: a library that adds each block of terms straight to the total loses what short chunks gain."""
    if first and a.dtype == total.dtype and torch_private.is_plain(total):  # vmap takes no `out`
        torch.mm(a, b, out=total)
    else:
        (total.copy_ if first else total.add_)(a @ b)


class ChunkedHead:
    """The loop of a fused linear loss: for each chunk of rows its logits, your step, and the gradients' matmuls.

    `wanted` says whether x, weight and bias need a gradient. Those are in fp32, or fp64 for fp64. They are made
    by `like.new_empty`, by default x's. Under vmap, `like` must be the batched incoming gradient.
    """

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool], *, like: Tensor | None = None
    ) -> None:
        self._inputs, like = (x, weight, bias), x if like is None else like
        wide = torch.float64 if x.dtype == torch.float64 else torch.float32
        self._gradients = tuple(
            like.new_empty(tensor.shape, dtype=wide) if want and tensor is not None else None
            for tensor, want in zip(self._inputs, wanted, strict=True)
        )

    def run(
        self,
        step: Step,
        chunk: int,
        *,
        dtype: torch.dtype | None = None,
        buffer: Tensor | None = None,
        add_matmul: AddMatmul = _add_matmul,
        project: Callable[[slice], Tensor] | None = None,
    ) -> tuple[Tensor | None, ...]:
        """The gradients of x, weight and bias, with None for each that is not wanted.

        Args:
            step: `(rows, logits)`, called for each slice of rows in order, and once if there are none. It keeps its own
                results, such as each row's loss, and returns the gradient of `logits`, which it may overwrite with
                that. If no gradient is wanted, it may return None.
            chunk: the rows in each slice but the last.
            dtype: of the operands of the gradients' matmuls; by default x's.
            buffer: [chunk, classes or more] in x's dtype, at whose top left each chunk's logits are written.
            add_matmul: `(total, a, b, first)`, which adds `a @ b` to `total`, or stores it there if `first`.
            project: `(rows)`, which computes the logits that `step` is given, such as in a wider dtype.
        """
        (x, weight, _), (of_x, of_weight, of_bias) = self._inputs, self._gradients
        count, dtype = x.shape[0], dtype or x.dtype
        matrix = weight if of_x is None else weight.to(dtype)
        for start in range(0, max(count, 1), chunk):
            rows = slice(start, start + chunk)
            grad = step(rows, project(rows) if project else self._logits(rows, buffer))
            if of_x is None and of_weight is None and of_bias is None:
                continue
            if grad is None:
                raise TypeError("ChunkedHead.run: `step` returned None; expected the gradient of its logits")
            operand = grad.to(dtype)
            if of_x is not None:
                add_matmul(of_x[rows], operand, matrix, True)
            if of_weight is not None:
                add_matmul(of_weight, operand.T, x[rows].to(dtype), start == 0)
            if of_bias is not None:
                (of_bias.add_ if start else of_bias.copy_)(grad.sum(0, dtype=of_bias.dtype))
            del grad, operand  # or they would last through the next chunk's step
        return self._gradients

    def _logits(self, rows: slice, buffer: Tensor | None) -> Tensor:
        x, weight, bias = self._inputs
        if buffer is None:
            return F.linear(x[rows], weight, bias)
        out = buffer[: x.shape[0] - rows.start, : weight.shape[0]]
        return torch.mm(x[rows], weight.T, out=out) if bias is None else torch.addmm(bias, x[rows], weight.T, out=out)
