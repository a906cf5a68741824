"""The losses, embedding and the other rotary ops: bad arguments, and life under the rest of PyTorch."""

import io
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from opdock.ops import llm
from opdock.runtime.schema.spec import CATALOGUE
from support.cases import CallsByName, as_tuple, check_call, function_of, samples, tensors_of, with_grad
from support.loss_oracles import ORACLES
from support.oracles import floats_of

every_op = pytest.mark.parametrize("op", ORACLES)
X, IDS = torch.ones(2, 3), torch.tensor([0, 1])
Q, TABLE = torch.ones(2, 1, 1, 4), torch.ones(3, 2, 1, 4)
BAD = [
    (lambda: llm.cross_entropy(X, IDS + 2), IndexError, "`target` holds 3 at position 1; expected classes from 0 to 2"),
    (lambda: llm.fused_linear_cross_entropy(X, X, IDS - 1), IndexError, "`target` holds -1 at position 0"),
    (lambda: llm.cross_entropy(X[None], IDS), ValueError, "`logits` has shape [1, 2, 3]; expected [rows, classes]"),
    (lambda: llm.cross_entropy(X, IDS[:1]), ValueError, "`target` has shape [1]; expected [2]"),
    (lambda: llm.cross_entropy(X, IDS.float()), TypeError, "`target` has dtype torch.float32"),
    (lambda: llm.cross_entropy(X[:, :0], IDS), ValueError, "expected 1 or more classes"),
    (lambda: llm.cross_entropy(X, IDS, label_smoothing=1.5), ValueError, "`label_smoothing` is 1.5; expected 0 to 1"),
    (lambda: llm.cross_entropy(X, IDS, softcap=0), ValueError, "`softcap` is 0.0"),
    (lambda: llm.cross_entropy(X, IDS, z_loss=float("nan")), ValueError, "`z_loss` is nan"),
    (lambda: llm.cross_entropy(X, IDS, class_weight=X[:, 0]), ValueError, "`class_weight` has shape [2]; expected [3]"),
    (lambda: llm.cross_entropy(X, IDS, reduction="batchmean"), ValueError, "`reduction` is 'batchmean'"),
    (
        lambda: llm.fused_linear_cross_entropy(X, X.T, IDS),
        ValueError,
        "`weight` has shape [3, 2]; expected [classes, 3]",
    ),
    (lambda: llm.fused_linear_cross_entropy(X, X.half(), IDS), TypeError, "`weight` has dtype torch.float16"),
    (lambda: llm.fused_linear_cross_entropy(X, X, IDS, X[0]), ValueError, "`bias` has shape [3]; expected [2]"),
    (lambda: llm.fused_linear_cross_entropy(X, X, IDS, logit_scale=0), ValueError, "`logit_scale` is 0.0"),
    (lambda: llm.tvd(X, X[:1]), ValueError, "`q` has shape [1, 3]; expected [2, 3]"),
    (lambda: llm.tvd(X, X, IDS[:1]), ValueError, "`labels` has shape [1]; expected [2]"),
    (lambda: llm.embedding(IDS + 1, X), IndexError, "`indices` holds 2 at position 1; expected ids from 0 to 1"),
    (lambda: llm.embedding(X, IDS), TypeError, "`indices` has dtype torch.float32"),
    (lambda: llm.embedding(IDS, X, 2), ValueError, "`padding_idx` is 2; expected None, or -2 to 1"),
    (
        lambda: llm.llama4_rope(Q, Q, torch.ones(1, 4).cfloat()),
        ValueError,
        "expected [1, 2] or [B, 1, 2], where B is 1 or 2",
    ),
    (
        lambda: llm.llama4_rope(Q, Q[:1], torch.ones(1, 2, 2)),
        ValueError,
        "`k` has shape [1, 1, 1, 4]; expected [2, 1, heads",
    ),
    (lambda: llm.llama4_rope(Q[..., :3], Q[..., :3], X), ValueError, "`q` has the odd head_dim 3"),
    (lambda: llm.qwen2vl_mrope(Q, Q, TABLE, TABLE, (1, 1, 2)), ValueError, "expected 3 sizes that add up to 2"),
    (lambda: llm.qwen2vl_mrope(Q, Q, TABLE[:2], TABLE[:2], (1, 1, 0)), ValueError, "`cos` has shape [2, 2, 1, 4]"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD, ids=[message for *_, message in BAD])
def test_the_error_says_what_is_wrong(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()


def sample(op, device="cpu", dtype=torch.float32):
    return with_grad(op, next(iter(samples(op, dtype, device).values())))


@every_op
def test_a_program_exported_for_inference_is_stored_and_trains(op):
    arguments, stored = sample(op), io.BytesIO()
    frozen = {name: tensor.detach() for name, tensor in tensors_of(arguments).items()}
    torch.export.save(torch.export.export(CallsByName(op, arguments), (frozen,)), stored)
    stored.seek(0)
    module = torch.export.load(stored).module()
    check_call(op, arguments, function=lambda **given: module(tensors_of(given)))


@every_op
def test_checkpointing_and_meta_tensors(backend, op):
    check_call(
        op, sample(op, backend.device), function=lambda **a: checkpoint(function_of(op), use_reentrant=False, **a)
    )
    real, meta = (as_tuple(function_of(op)(**sample(op, device))) for device in (backend.device, "meta"))
    assert [(t.shape, t.stride(), t.dtype) for t in meta] == [(t.shape, t.stride(), t.dtype) for t in real]


@every_op
def test_higher_derivatives_and_transforms(op):
    arguments = sample(op, dtype=torch.float64)
    names = [name for name in CATALOGUE[op].gradient_of if arguments.get(name) is not None]

    def function(*leaves):
        return tuple(floats_of(as_tuple(function_of(op)(**arguments | dict(zip(names, leaves, strict=True))))))

    leaves = [arguments[name] for name in names]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
