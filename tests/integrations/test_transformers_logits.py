"""The logits of a fused call behave as stock's, and are computed only if they are read."""

import copy
import functools
import io
import pickle
import weakref

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.integrations.dropped_logits import DROPPED
from opdock.plugin import HostStreams
from support.language_models import some_ids, stock_and_patched

IDS = some_ids()
LABELS = IDS.masked_fill(IDS % 4 == 0, -100)
CLOSE = {"rtol": 2e-4, "atol": 2e-5}


@functools.cache
def shared(family):
    torch.manual_seed(0)
    models = stock_and_patched(family, num_hidden_layers=1)
    for model in models if family == "Llama" else ():
        model.lm_head.bias = nn.Parameter(torch.linspace(-1, 1, 50))
    return models


def call(model, **options):
    return model(IDS, labels=LABELS, use_cache=False, **options)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (logits,) = ctx.saved_tensors
        return 2 * grad * logits / logits.numel()


def without_grad(logits, loss):
    with torch.no_grad():
        return logits.double()


def in_inference(logits, loss):
    with torch.inference_mode():
        return logits.detach().argmax(-1).tolist()


def hooked(hook, through=lambda logits: logits):
    def use(logits, loss):
        through(logits).register_hook(hook)

    return use


def saved(logits, loss):
    torch.save(logits, stored := io.BytesIO())
    return torch.load(io.BytesIO(stored.getvalue())).detach()


def written(logits, loss):
    logits[0, :, 3] = 0.5


def through_data(logits, loss):
    logits.data[1].mul_(0.5)


# Each takes the logits and the loss. What it returns is compared with stock's, and joins the loss if it has a gradient.
USES = {
    "metadata": lambda z, _: [*z.shape, *z.stride(), z.requires_grad, z.is_leaf, z.is_contiguous(), torch.is_tensor(z)],
    "slice": lambda z, _: z[..., :-1, :],
    "softmax": lambda z, _: z.double().softmax(-1),
    "reflected operator": lambda z, _: torch.ones(1) + 2 * z,
    "in a list": lambda z, _: torch.cat([z, z]),
    "view": lambda z, _: z.view(z.shape),
    "clone": lambda z, _: z.clone(),
    "an op of opdock": lambda z, _: opdock.ops.llm.rms_norm(z),
    "a Function": lambda z, _: Squares.apply(z) * 1,
    "checkpoint": lambda z, _: checkpoint(torch.sin, z * 1, use_reentrant=False),
    "no_grad": without_grad,
    "inference": in_inference,
    "numpy": lambda z, _: numpy.array(z.detach()),
    "tolist": lambda z, _: torch.tensor(z.tolist()),
    "saved": saved,
    "pickled": lambda z, _: pickle.loads(pickle.dumps(z)).detach(),
    "hook": hooked(lambda grad: 2 * grad),
    "hook that only looks": hooked(lambda grad: None),
    "hook that reads": hooked(lambda grad: [].append(grad.sum())),
    "hook on an alias": hooked(lambda grad: grad.flip(-1), torch.Tensor.contiguous),
    "retain_grad": lambda z, _: z.retain_grad(),
    "saliency": lambda z, loss: torch.autograd.grad(loss, z, retain_graph=True, materialize_grads=True)[0] * 1,
    "gradient penalty": lambda z, loss: 30 * torch.autograd.grad(loss, z, create_graph=True, materialize_grads=True)[0],
}
# Stock refuses these once another use has saved the logits for its backward, so they come first or not at all.
WRITES = {
    "nothing": lambda z, _: None,
    "scale": lambda z, _: z.mul_(0.5).detach(),
    "item": written,
    "data": through_data,
}


def outcome(model, uses, with_loss):
    output, seen = call(model), []
    total = output.loss * 3 if with_loss else output.logits.mean()
    for use in uses:
        seen.append(result := use(output.logits, output.loss))
        if torch.is_tensor(result):
            seen[-1] = result.detach().clone(), result.requires_grad
            total = total + result.square().mean() if result.requires_grad else total
    model.zero_grad()
    total.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return (
        [result for result in seen if result is not None],
        gradients,
        output.logits.retains_grad and output.logits.grad,
    )


def assert_as_stock(family, uses, with_loss=True):
    theirs, ours = (outcome(model, uses, with_loss) for model in shared(family))
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
@pytest.mark.parametrize("use", USES | WRITES)
def test_each_use_gives_stocks_values_and_gradients(family, use):
    assert_as_stock(family, [(USES | WRITES)[use]])


@settings(max_examples=80)
@given(
    st.sampled_from(["Llama", "Gemma2"]), st.lists(st.sampled_from(list(USES)), max_size=5), st.booleans(), st.data()
)
def test_so_does_any_sequence_of_them(family, names, with_loss, data):
    # After a write, stock's loss no longer depends on the tensor that holds the logits.
    differentiates = {"saliency", "gradient penalty"} & set(names)
    write = WRITES["nothing" if differentiates else data.draw(st.sampled_from(list(WRITES)))]
    assert_as_stock(family, [write, *(USES[name] for name in names)], with_loss)


@pytest.mark.parametrize("first", ["hook", "retain_grad"])
def test_a_gradient_with_a_graph_passes_the_logits_once(first):
    assert_as_stock("Llama", [USES[first], USES["gradient penalty"]])


def test_a_cast_of_half_logits_under_no_grad_has_no_gradient():
    results = []
    for model in copy.deepcopy(shared("Llama")):
        logits = call(model.bfloat16()).logits
        with torch.no_grad():
            cast = logits.float()
        results.append((cast.dtype, cast.requires_grad, (cast * 1).requires_grad))
    assert results == [(torch.float32, False, False)] * 2


def test_second_derivatives_match_stock():
    results = []
    for model in shared("Gemma2"):
        with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
            output, weight = call(model), model.lm_head.weight
        first = torch.autograd.grad(output.loss, [output.logits, weight], create_graph=True)
        results.append(torch.autograd.grad(sum(grad.square().sum() for grad in first), [output.logits, weight]))
    torch.testing.assert_close(*results, **CLOSE)


class Largest(TorchDispatchMode):
    """The most rows of any real tensor with a column for each class."""

    __module__ = "opdock.testing"  # a user's mode would get the stock code
    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.ndim > 1 and result.shape[-1] == 50:
            self.rows = max(self.rows, result.numel() // 50)
        return result


@pytest.mark.parametrize("reads", [False, True])
def test_no_logits_are_formed_for_metadata_a_cast_or_a_hook_that_only_looks(reads):
    from accelerate.utils import convert_to_fp32

    model = stock_and_patched(num_hidden_layers=1)[1]
    with Largest() as largest:
        with torch.autocast("cpu", torch.bfloat16):
            output = call(model)
        logits = convert_to_fp32({"logits": output.logits})["logits"]
        assert (output.logits.dtype, logits.dtype, logits.shape) == (torch.bfloat16, torch.float32, (2, 11, 50))
        output.logits.register_hook(lambda grad: grad * 1 if reads else None)
        output.loss.backward()
    assert (largest.rows == IDS.numel()) == reads
    assert output.logits.is_unread


def test_under_autocast_a_term_made_from_the_logits_trains_as_in_stock():
    results = []
    for model in shared("Llama"):
        with torch.autocast("cpu", torch.bfloat16):
            output = call(model)
        (gradient,) = torch.autograd.grad(output.loss + output.logits.float().square().mean(), model.lm_head.weight)
        results.append(gradient)
    assert results[1].dtype == torch.float32 and (results[1] - results[0]).norm() < 0.03 * results[0].norm()


def test_a_loss_that_is_kept_holds_no_logits_or_hidden_states():
    model, hidden = stock_and_patched(num_hidden_layers=1)[1], []
    model.model.norm.register_forward_hook(lambda module, args, out: hidden.append(weakref.ref(out.untyped_storage())))
    output = call(model)
    loss, logits = output.loss, weakref.ref(output.logits.untyped_storage())
    loss.backward()
    del output
    assert (logits(), hidden[0]()) == (None, None)


EDITS = {
    "in place": lambda head: head.weight.mul_(0.99),
    "through data": lambda head: head.weight.data.mul_(0.99),
    "one column": lambda head: head.weight.data[:, 5].zero_(),
    "two columns swapped": lambda head: head.weight.data[:, 5:7].copy_(head.weight.data[:, [6, 5]]),
    "two elements swapped": lambda head: head.weight.data[7, 5:7].copy_(head.weight.data[7, [6, 5]]),
    "two rows swapped": lambda head: head.weight.data[5:7].copy_(head.weight.data[[6, 5]]),
    "one element": lambda head: head.weight.data[7, 9].add_(0.01),
    "the bias": lambda head: head.bias.data[4].add_(0.01),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_in_half_precision(edit, dtype):
    model = copy.deepcopy(shared("Llama")[1]).to(dtype)
    early, late = call(model).logits, call(model).logits
    assert early.isfinite().all()
    with torch.no_grad():
        EDITS[edit](model.lm_head)
    with pytest.raises(RuntimeError, match="once the head or its input has changed"):
        late.argmax(-1)


@pytest.mark.parametrize("edit", EDITS)
def test_logits_are_never_computed_from_newer_weights_but_a_snapshot_lasts(edit):
    stock, patched = copy.deepcopy(shared("Llama"))
    output, snapshot = call(patched), call(patched).logits.detach()
    with torch.no_grad():
        EDITS[edit](patched.lm_head)
    with pytest.raises(RuntimeError, match=r"once the head or its input has changed.*fused_loss=False"):
        output.logits.argmax(-1)
    torch.testing.assert_close(snapshot, call(stock).logits, **CLOSE)


def test_logits_in_a_device_graph_are_an_error_and_its_evaluation_keeps_them(monkeypatch):
    monkeypatch.setattr(HostStreams, "is_capturing", lambda self, device: True)
    model = stock_and_patched(num_hidden_layers=1)[1]
    with pytest.raises(RuntimeError, match=r"in a CUDA graph.*fused_loss=False"):
        call(model).logits.sum()
    assert type(call(model.eval()).logits) is torch.Tensor


@pytest.mark.parametrize("use", [lambda z: z.unsqueeze_(0), lambda z: setattr(z, "data", torch.zeros(3))])
def test_a_change_of_shape_in_place_is_an_error(use):
    with pytest.raises(RuntimeError, match="fused_loss=False"):
        use(call(shared("Llama")[1]).logits)


@pytest.mark.parametrize("use", [lambda z: z.float(), lambda z: z[0], lambda z: 2 * z, torch.sigmoid, list])
def test_the_stand_in_of_a_compiled_call_refuses_every_use_but_can_be_passed_on(use):
    fields = {"logits": DROPPED}  # DataParallel gathers tensors only from accelerators
    for passed_on in (nn.parallel.gather([fields, fields], "cpu"), pickle.loads(pickle.dumps(fields)), fields):
        with pytest.raises((RuntimeError, AttributeError), match="fused_loss=False"):
            use(copy.deepcopy(passed_on)["logits"])
