"""The fused loss of a patched model against the stock loss."""

import copy
import functools
import io

import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize
from transformers.loss import loss_utils

import opdock
from opdock.integrations.transformers import patch, unpatch
from support.language_models import DENSE, some_ids, stock_and_patched, tiny

FUSED = "llm.fused_linear_cross_entropy"
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
IDS = some_ids()
LABELS = IDS.masked_fill(IDS % 4 == 0, -100)


def step(model, **arguments):
    """The loss and its gradients, and whether the loss was fused."""
    with opdock.record() as calls:
        loss = model(IDS, **{"labels": LABELS, "use_cache": False} | arguments)[0]
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return (loss, gradients), any(call.op == FUSED for call in calls)


def assert_same_step(stock, patched, fused=True, **arguments):
    ours, was_fused = step(patched, **arguments)
    torch.testing.assert_close(ours, step(stock, **arguments)[0], **CLOSE)
    assert was_fused == fused


@pytest.mark.parametrize("family", [*DENSE, "Llama4", "Qwen2VL"])
def test_loss_and_gradients_match_stock(family):
    assert_same_step(*stock_and_patched(family))


def test_a_capped_sum_matches_stock_on_the_kernels(triton_backend):
    results, ids, labels = [], IDS.to(triton_backend.device), LABELS.to(triton_backend.device)
    for model in stock_and_patched("Gemma2", triton_backend.device, num_hidden_layers=1):
        loss = model(ids, labels=labels, num_items_in_batch=(labels >= 0).sum()).loss
        loss *= 2  # as Trainer does
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, **CLOSE)


ARGUMENTS = {
    "count as an int": {"num_items_in_batch": 37},
    "count as a tensor": {"num_items_in_batch": torch.tensor(37)},
    "shift_labels": {"shift_labels": LABELS.flip(1)},
    "ignore_index": {"labels": IDS, "ignore_index": int(IDS[0, 3])},
    "last positions": {"labels": LABELS[:, -4:], "logits_to_keep": 4},
    "chosen positions": {"shift_labels": IDS[:, :3].contiguous(), "logits_to_keep": torch.tensor([7, 0, 4])},
    "tuple": {"return_dict": False},
}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_the_arguments_of_the_loss_are_kept(case):
    assert_same_step(*stock_and_patched(), **ARGUMENTS[case])


def test_labels_can_be_given_by_position():
    stock, patched = (model(IDS, None, None, None, None, LABELS) for model in stock_and_patched())
    torch.testing.assert_close(patched.loss, stock.loss)
    assert patched.logits.is_unread


@pytest.mark.parametrize("variant", ["tied", "bias", "frozen head", "frozen body", "float64"])
def test_other_plain_heads_are_fused(variant):
    models = stock_and_patched(tie_word_embeddings=variant == "tied")
    for model in models:
        if variant == "bias":
            model.lm_head.bias = nn.Parameter(torch.linspace(-2, 2, 50))
        model.lm_head.requires_grad_(variant != "frozen head")
        model.model.requires_grad_(variant != "frozen body")
        model.to(torch.float64 if variant == "float64" else torch.float32)
    assert_same_step(*models)


@pytest.mark.parametrize("softcap", [None, 1, torch.tensor(0.5)])
def test_gemmas_softcap_is_read_on_each_call(softcap):
    models = stock_and_patched("Gemma2")
    for model in models:
        vars(model.config)["final_logit_softcapping"] = softcap
    assert_same_step(*models, fused=not torch.is_tensor(softcap))


def test_the_auxiliary_loss_is_added():
    stock, patched = stock_and_patched("Mixtral")
    assert_same_step(stock, patched, output_router_logits=True, num_items_in_batch=30)
    assert step(patched, output_router_logits=True)[0][0] > step(patched)[0][0] + 0.5


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0), 5, torch.tensor(5)])
def test_with_every_label_ignored_the_loss_is_stocks_and_the_gradients_are_zero(count):
    arguments = {"labels": torch.full_like(IDS, -100), "num_items_in_batch": count}
    (theirs, _), (ours, fused) = (step(model, **arguments) for model in stock_and_patched(num_hidden_layers=1))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert fused and ours[0].isnan() == (not count)
    assert not any(gradient.any() for gradient in ours[1])


@pytest.mark.parametrize("count", [None, torch.tensor(0)])
def test_so_it_is_when_compiled(fresh_compiler, count):
    compiled = torch.compile(stock_and_patched(num_hidden_layers=1)[1], fullgraph=True, backend="aot_eager")
    (loss, gradients), fused = step(compiled, labels=torch.full_like(IDS, -100), num_items_in_batch=count)
    assert fused and loss.isnan() and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("count", [0, torch.tensor(0)])
def test_a_count_of_zero_for_real_labels_overflows_as_in_stock(count):
    theirs, ours = (step(model, num_items_in_batch=count)[0] for model in stock_and_patched(num_hidden_layers=1))
    assert ours[0] == theirs[0] == torch.inf
    torch.testing.assert_close(*([gradient.isfinite() for gradient in result[1]] for result in (ours, theirs)))


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_a_stale_vocab_size_gets_the_stock_loss(fresh_compiler, family):
    stock, patched = stock_and_patched(family, num_hidden_layers=1)
    for model in (stock, patched):
        model.vocab_size = model.config.vocab_size = 25
        with pytest.raises(ValueError, match="to match target batch_size"):
            step(model)
    for model in (patched, torch.compile(patched, fullgraph=True, backend="aot_eager")):
        assert_same_step(stock, model, fused=False, shift_labels=IDS.repeat(1, 2) % 25)  # one for each half row


@pytest.mark.parametrize(
    ("labels", "error", "message"), [(IDS + 40, IndexError, "0 to 49"), (IDS[:, :5], ValueError, "target.*shape")]
)
def test_bad_labels_are_an_error(labels, error, message):
    with pytest.raises(error, match=message):
        stock_and_patched()[1](IDS, labels=labels)


@pytest.mark.parametrize("setting", ["auto", True, False])
def test_training_and_evaluation_are_fused_alike_and_keep_their_logits(setting):
    stock, patched = stock_and_patched(fused_loss=setting)
    expected = stock(IDS, labels=LABELS)
    for training in (True, False):
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode(), opdock.record() as calls:
                output = patched.train(training)(IDS, labels=LABELS)
            torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits), **CLOSE)
            assert (FUSED in {call.op for call in calls}) == bool(setting)


@pytest.mark.parametrize("setting", ["auto", True])
def test_a_compiled_evaluation_keeps_its_logits_unless_the_loss_is_always_fused(fresh_compiler, setting):
    model = stock_and_patched(fused_loss=setting, num_hidden_layers=1)[1].eval()
    output = torch.compile(model, fullgraph=True, backend="eager")(IDS, labels=LABELS, use_cache=False)
    assert torch.is_tensor(output.logits) == (setting == "auto")


def test_another_patch_changes_the_setting():
    model = tiny()
    stock_class = type(model)
    for setting, fused in [(True, True), (False, False), ("auto", True), (False, False)]:
        report = patch(model.eval(), fused_loss=setting)
        assert step(model)[1] == fused
        assert (FUSED in {entry.op for entry in report.replaced}) == bool(setting)
    assert type(model) is stock_class


@pytest.mark.parametrize("exclude", ["lm_head", "fused_linear_cross_entropy"])
def test_the_loss_can_be_excluded(exclude):
    model = tiny()
    assert [entry.op for entry in patch(model, exclude=exclude, fused_loss=True, strict=True).skipped] == [FUSED]
    assert not step(model)[1]


def test_the_other_outputs_keep_their_places():
    options = {"labels": LABELS, "return_dict": False, "output_hidden_states": True}
    stock, patched = (model(IDS, **options) for model in stock_and_patched())
    assert (len(patched), type(patched[2])) == (len(stock), type(stock[2]))
    torch.testing.assert_close(patched[3], stock[3], **CLOSE)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return 2 * result if function is nn.functional.linear else result


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def twice_the_first(module, values, *rest):
    return (2 * values[0],) if getattr(module, "out_features", 0) == 50 else None


def twice_the_output(module, args, output):
    return 2 * output if getattr(module, "out_features", 0) == 50 else None


def subclass_weight(model, _):
    model.lm_head._parameters["weight"] = model.lm_head.weight.detach().as_subclass(Doubling)


CHANGES = {
    "hook": lambda model, _: model.lm_head.register_forward_hook(twice_the_output),
    "pre-hook": lambda model, _: model.lm_head.register_forward_pre_hook(twice_the_first),
    "backward hook": lambda model, _: model.lm_head.register_full_backward_hook(twice_the_first),
    "instance forward": lambda model, _: setattr(model.lm_head, "forward", doubled(model.lm_head.forward)),
    "parametrization": lambda model, _: parametrize.register_parametrization(model.lm_head, "weight", Twice()),
    "wrapper": lambda model, _: setattr(model, "lm_head", nn.Sequential(model.lm_head, Twice())),
    "tensor subclass": subclass_weight,
    "own loss": lambda model, _: setattr(model, "loss_function", doubled(loss_utils.ForCausalLMLoss)),
    "other loss_type": lambda model, _: setattr(model, "loss_type", "ForMaskedLM"),
    "class forward": lambda _, patcher: patcher.setattr(nn.Linear, "forward", doubled(nn.Linear.forward)),
    "global loss": lambda _, patcher: patcher.setattr(
        loss_utils, "fixed_cross_entropy", doubled(loss_utils.fixed_cross_entropy)
    ),
    "global hook": lambda _, patcher: patcher.setitem(torch_module._global_forward_hooks, -1, twice_the_output),
    "global pre-hook": lambda _, patcher: patcher.setitem(torch_module._global_forward_pre_hooks, -1, twice_the_first),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_altered_head_or_loss_runs_its_own_code(change, when, monkeypatch):
    stock, patched = stock_and_patched(num_hidden_layers=1)
    assert_same_step(stock, patched)
    if when == "before":
        unpatch(patched)
    for model in (stock, patched):
        CHANGES[change](model, monkeypatch)
    assert [entry.op for entry in patch(patched).skipped if entry.kind != "residual add"] == [FUSED]
    assert_same_step(stock, patched, fused=False)
    patch(patched, strict=True)
    with pytest.raises(ValueError, match="strict is set, and the model"):
        patch(patched, strict=True, fused_loss=True)


class Halved(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **options):
        return (self.loss_function(super().forward(input_ids).logits / 2, labels, self.lm_head.out_features),)


def test_a_forward_that_needs_the_real_model_keeps_its_loss_and_the_report_says_so():
    stock, model = tiny(), tiny()
    model.load_state_dict(stock.state_dict())
    stock.__class__ = model.__class__ = Halved
    (entry,) = patch(model).skipped
    assert (entry.op, entry.reason) == (FUSED, "the forward of Halved does not simply call its lm_head")
    assert_same_step(stock, model, fused=False)


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Mixtral"])
def test_the_fused_loss_compiles_whole(fresh_compiler, family):
    stock, patched = stock_and_patched(family, num_hidden_layers=1)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    options = {
        "Llama": {"num_items_in_batch": torch.tensor(30)},
        "Gemma2": {"return_dict": False},
        "Mixtral": {"output_router_logits": True},
    }[family]
    patched(IDS, **options)  # transformers installs the hooks that collect router logits under a lock
    assert_same_step(stock, compiled, **options)
    if family == "Llama":
        with pytest.raises(AttributeError, match="fused_loss=False"):
            compiled(IDS, labels=LABELS, use_cache=False, **options).logits.float()
        for model in (stock, patched):
            CHANGES["wrapper"](model, None)
        assert_same_step(stock, compiled, fused=False, **options)


def test_a_training_step_exports():
    stock, patched = stock_and_patched(num_hidden_layers=1)
    options = {"labels": LABELS, "use_cache": False}
    exported = torch.export.export(patched, (IDS,), options, strict=False).module()
    with opdock.record() as calls:
        torch.testing.assert_close(exported(IDS, **options).loss, stock(IDS, **options).loss)
    assert FUSED in {call.op for call in calls}


def test_copies_and_replicas_keep_the_setting_and_use_their_own_head():
    stock, patched = (model.eval() for model in stock_and_patched(fused_loss=True))
    stored = io.BytesIO()
    torch.save(patched, stored)
    twins = copy.deepcopy(patched), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    replica = patched._replicate_for_data_parallel()
    replica.lm_head = copy.deepcopy(patched.lm_head)
    patched.lm_head.weight.data.zero_()
    for twin in (*twins, replica):
        assert_same_step(stock, twin)


def test_transformers_still_takes_the_model_for_its_own(tmp_path):
    stock, patched = stock_and_patched("Mixtral")  # its weights are renamed as they are saved
    for name, model in {"stock": stock, "patched": patched}.items():
        model.set_experts_implementation("batched_mm")
        assert model.config._experts_implementation == "batched_mm"
        model.save_pretrained(tmp_path / name)
    files = [{file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("stock", "patched")]
    assert files[0] == files[1]
    assert transformers.utils.find_labels(type(patched)) == ["labels"]


def test_generation_is_unaffected_even_if_the_loss_is_always_fused():
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(model.generate(IDS, **options) for model in stock_and_patched(fused_loss=True)))
