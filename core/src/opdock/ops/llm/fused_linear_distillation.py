"""fused_linear_distillation: a student's and a teacher's heads, and their divergence, a chunk of rows at a time.

The residuals are those of fused_linear_cross_entropy: for "sum" and "mean", the gradients for an incoming one of 1.
The logits are not rounded to a half type. In bf16 that alone would put about 1e-3 between two heads that nearly agree.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdock.ops.floats import check_floating, check_same_dtype, working_dtype
from opdock.ops.indices import check_integer, check_shape
from opdock.ops.llm.divergence_terms import Divergence, softened
from opdock.ops.llm.head import TOLERANCE, check_positive
from opdock.ops.llm.loss_terms import Reduction
from opdock.plugin import Call, ChunkedHead, KeptRows, TensorMeta
from opdock.runtime.define import define_op

_STUDENT, _TEACHER = ("x", "weight", "bias"), ("teacher_x", "teacher_weight", "teacher_bias")
_CHUNK = 2**24  # logits of each head at a time, of which the reference holds a dozen copies in fp32
_MOST_ROWS = 4096  # a product that sums more of them loses precision


def _check(call: Call) -> None:
    check_floating(call, "x", "teacher_x")
    check_shape(call, "x", "rows", "hidden")
    check_shape(call, "weight", "classes", call["x"].shape[1])
    rows, classes = call["x"].shape[0], call["weight"].shape[0]
    if classes == 0:
        raise call.error("weight", f"has shape {list(call['weight'].shape)}", "1 or more classes")
    check_shape(call, "teacher_x", rows, "hidden")
    check_shape(call, "teacher_weight", classes, call["teacher_x"].shape[1])
    for x, weight, bias in (_STUDENT, _TEACHER):
        check_same_dtype(call, weight, x)
        if call[bias] is not None:
            check_same_dtype(call, bias, x)
            check_shape(call, bias, classes)
    if call["labels"] is not None:
        check_integer(call, "labels")
        check_shape(call, "labels", rows)
    if not 0 <= call["beta"] <= 1:
        raise call.error("beta", f"is {call['beta']}", "0 to 1")
    caps = [name for name in ("softcap", "teacher_softcap") if call[name] is not None]
    check_positive(call, "temperature", "logit_scale", "teacher_logit_scale", *caps)


def _loss(call: Call) -> TensorMeta:
    return TensorMeta.contiguous(call["x"].shape[:1] if call["reduction"] == "none" else (), working_dtype(call.dtype))


def _unit_gradient(name: str) -> Callable[[Call], TensorMeta | None]:
    def meta(call: Call) -> TensorMeta | None:
        needed = name in call.needs_grad and call["reduction"] != "none"
        return TensorMeta.contiguous(call[name].shape, working_dtype(call.dtype)) if needed else None

    return meta


def _kept(x: Tensor, labels: Tensor | None, ignore_index: int) -> Tensor:
    if labels is None:
        return torch.ones(x.shape[0], dtype=torch.bool, device=x.device)
    return labels.long() != ignore_index


def _head(x: Tensor, weight: Tensor, bias: Tensor | None, kept: Tensor, dtype: torch.dtype) -> Callable[..., Tensor]:
    """From a slice of rows to their logits in `dtype`. Those of an ignored row are 0, whatever it holds."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return lambda rows: torch.where(kept[rows, None], F.linear(x[rows].to(dtype), weight, bias), 0)


def _reduced(losses: Tensor, kept: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / kept.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def _sweep(call: Call, tensors: tuple[Any, ...], wanted: frozenset[str], upstream: Tensor | None) -> tuple[Any, ...]:
    """The loss, then the wanted gradients of x, weight and bias in the working dtype."""
    x, weight, teacher_x, teacher_weight, labels, bias, teacher_bias = tensors
    multiplied = KeptRows(x, labels, call["ignore_index"], x.is_cpu)
    x, teacher_x, labels, upstream = multiplied.gather(x, teacher_x, labels, upstream)
    wide, kept, losses = working_dtype(x.dtype), _kept(x, labels, call["ignore_index"]), []
    scale, softcap, temperature = call["logit_scale"], call["softcap"], call["temperature"]
    teacher = _head(teacher_x, teacher_weight, teacher_bias, kept, wide)
    shares = kept.to(wide) if upstream is None else torch.where(kept, upstream, 0)
    shares = shares * (scale / temperature) / (kept.sum().clamp(min=1) if call["reduction"] == "mean" else 1)

    def step(rows: slice, logits: Tensor) -> Tensor | None:
        z = softened(logits, scale, softcap, temperature)
        aim = softened(teacher(rows), call["teacher_logit_scale"], call["teacher_softcap"], temperature)
        divergence = Divergence.of(z, aim, call["beta"])
        del logits, aim  # two chunks' worth of memory
        losses.append(divergence.losses())
        if not wanted:
            return None
        grad = divergence.gradient() * shares[rows, None]
        return grad if softcap is None else grad * (1 - (z * (temperature / softcap)).square())  # type: ignore[no-any-return]

    chunk = max(1, min(_CHUNK // weight.shape[0], _MOST_ROWS, (x.shape[0] + 1) // 2))
    dtype = x.dtype if x.dtype == torch.bfloat16 else wide  # a mean's gradients underflow fp16
    head = ChunkedHead(x, weight, bias, [name in wanted for name in _STUDENT], like=upstream)
    of_x, *others = head.run(step, chunk, dtype=dtype, project=_head(x, weight, bias, kept, wide))
    each, of_x = multiplied.scatter(torch.cat(losses), of_x)
    return _reduced(each, kept, call["reduction"]), of_x, *others


def _forward(call: Call, *arguments: Any) -> tuple[Any, ...]:
    return _sweep(call, arguments[:7], frozenset() if call["reduction"] == "none" else call.needs_grad, None)


def _backward(call: Call, grad_loss: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    if call["reduction"] == "none":
        gradients = _sweep(call, saved[:7], call.needs_grad, grad_loss)[1:]
    else:
        gradients = tuple(None if unit is None else unit * grad_loss for unit in saved[7:])
    return tuple(None if gradient is None else gradient.to(call.dtype) for gradient in gradients)


def _heads(make: Callable[..., Tensor], rows: int, classes: int, hidden: int, teacher_hidden: int) -> dict[str, Any]:
    student = {"x": make(rows, hidden), "weight": make(classes, hidden) / hidden**0.5}
    teacher_weight = make(classes, teacher_hidden) / teacher_hidden**0.5
    return student | {"teacher_x": make(rows, teacher_hidden), "teacher_weight": teacher_weight}


def _samples(make: Callable[..., Tensor]) -> Iterator[tuple[str, dict[str, Any]]]:
    def sample(rows: int, classes: int, **options: Any) -> dict[str, Any]:
        labels = torch.arange(rows, device="cpu")
        labels[2::3] = options.get("ignore_index", -100)
        return _heads(make, rows, classes, 8, 11) | {"labels": labels, **options}

    def everything(classes: int) -> dict[str, Any]:
        biases = {"bias": make(classes) / 4, "teacher_bias": make(classes) / 4, "temperature": 2.0}
        return biases | {"logit_scale": 1.5, "softcap": 3.0, "teacher_logit_scale": 2.5, "teacher_softcap": 5.0}

    yield "mean of JSD", sample(7, 40)
    yield "forward KL with every option", sample(5, 37, beta=0.0, **everything(37))
    yield "reverse KL of each row", sample(5, 24, beta=1.0, reduction="none", ignore_index=3, **everything(24))
    yield "sum over many classes", sample(3, 4099, beta=0.1, reduction="sum", labels=None)
    yield "all ignored", sample(2, 8, labels=torch.full((2,), -100, device="cpu"))
    yield "no rows", sample(0, 8)


def _workload(make: Callable[..., Tensor], rows: int, width: int = 1024) -> dict[str, Any]:
    return _heads(make, rows, 32000 if width == 1024 else 12, width, width) | {"reduction": "sum"}


@define_op(
    "llm.fused_linear_distillation",
    check=_check,
    outputs={"loss": _loss},
    residuals={f"unit_{name}": _unit_gradient(name) for name in _STUDENT},
    forward=_forward,
    backward=_backward,
    differentiable=_STUDENT,
    autocast=(*_STUDENT, *_TEACHER),
    samples=_samples,
    workload=_workload,
    tolerance=TOLERANCE,
)
def fused_linear_distillation(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """The divergence of a student's softmax q from a teacher's p, without ever holding all the logits.

    `beta=0` is KL(p || q) and `beta=1` is KL(q || p). Between them it is `beta * KL(p || m) + (1 - beta) * KL(q || m)`,
    for `m = beta * p + (1 - beta) * q`. Each head's logits, `x @ weight.T + bias` in fp32, are scaled, capped and then
    divided by the temperature. A row whose label is `ignore_index` counts for nothing. Detach the teacher's tensors:
    if one requires a gradient it gets one, from plain PyTorch that holds all the logits.
    """
    wide, kept, rows = working_dtype(x.dtype), _kept(x, labels, ignore_index), slice(None)
    student, teacher = _head(x, weight, bias, kept, wide), _head(teacher_x, teacher_weight, teacher_bias, kept, wide)
    z = softened(student(rows), logit_scale, softcap, temperature)
    aim = softened(teacher(rows), teacher_logit_scale, teacher_softcap, temperature)
    return _reduced(Divergence.of(z, aim, beta).losses(), kept, reduction)
