"""peft's LoRA layers on `llm.lora_linear`, and each state in which they must run peft's own code."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.integrations.transformers import patch, unpatch
from opdock.ops import llm
from support.language_models import some_ids, tiny

OP = "llm.lora_linear"


def adapted(dtype=torch.float32, **options):
    """A stock layer and a patched one, each as the only child of its model."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": ["0"], "init_lora_weights": False} | options)
    stock = peft.get_peft_model(nn.Sequential(nn.Linear(16, 24)).to(dtype), config)
    patch(patched := copy.deepcopy(stock), strict=not options.keys() & {"use_dora", "lora_bias"})
    return stock, patched


def layer_of(model):
    return model.base_model.model[0]


def step(model, dtype=torch.float32, call=lambda layer, x: layer(x)):
    torch.manual_seed(1)
    x = torch.randn(2, 5, 16).to(dtype).requires_grad_()
    with opdock.record() as calls:
        out = call(layer_of(model), x)
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    gradients = torch.autograd.grad(out, leaves, torch.randn(out.shape).to(out.dtype), materialize_grads=True)
    return [out, *gradients], OP in {call.op for call in calls}


def assert_same(pair, fused, **options):
    (expected, _), (found, has_run) = (step(model, **options) for model in pair)
    torch.testing.assert_close(found, expected)
    assert has_run == fused


@pytest.mark.parametrize(
    "options", [{}, {"lora_dropout": 0.3}, {"use_rslora": True}, {"bias": "all"}], ids=lambda o: ",".join(o) or "plain"
)
def test_values_and_gradients_are_pefts(options):
    assert_same(pair := adapted(**options), True)
    assert_same([model.eval() for model in pair], True)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_adapters_on_a_half_layer_are_as_close_to_fp64_as_pefts(dtype, dropout, autocast):
    def call(layer, x):
        with torch.autocast("cpu", dtype, enabled=autocast):
            return layer(x)

    stock, patched = adapted(dtype, lora_dropout=dropout)
    (theirs, _), (ours, has_run) = (step(model, dtype, call) for model in (stock, patched))
    exact, _ = step(stock.double(), dtype, lambda layer, x: layer(x.double()).to(dtype))
    assert has_run and [tensor.dtype for tensor in ours] == [dtype, dtype, torch.float32, torch.float32]
    for found, expected, right in zip(ours, theirs, exact, strict=True):
        rounding = torch.finfo(expected.dtype).eps * right.double().norm()
        assert (found.double() - right).norm() <= 1.5 * (expected.double() - right).norm() + rounding


def test_a_new_adapter_changes_no_bit_of_the_layers_result():
    """DPO and GRPO would count any difference from the disabled adapter as reward."""
    patched, x = adapted(torch.bfloat16, init_lora_weights=True)[1], torch.randn(3, 50, 16).bfloat16()
    with patched.disable_adapter():
        expected = patched(x)
    assert torch.equal(patched(x), expected)


def second_adapter(model, active):
    torch.manual_seed(2)
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    model.base_model.set_adapter(active)


def doubling_hook(name):
    return lambda model: layer_of(model).get_submodule(name).register_forward_hook(lambda module, args, out: 2 * out)


CHANGES = {
    "merged": (lambda model: model.merge_adapter(), False),
    "unmerged": (lambda model: (model.merge_adapter(), model.unmerge_adapter()), True),
    "disabled": (lambda model: model.disable_adapter_layers(), False),
    "another adapter": (lambda model: second_adapter(model, "other"), True),
    "two adapters": (lambda model: second_adapter(model, ["default", "other"]), False),
    "rescaled": (lambda model: layer_of(model).scale_layer(0.25), True),
    "an unfrozen base": (lambda model: model.requires_grad_(), True),
    "a frozen lora_A": (lambda model: layer_of(model).lora_A.requires_grad_(False), False),
    "a frozen lora_B": (lambda model: layer_of(model).lora_B.requires_grad_(False), True),
    "a hook on the dropout": (doubling_hook("lora_dropout.default"), False),
    "another cast": (lambda model: vars(layer_of(model)).update(_cast_input_dtype=lambda x, dtype: 2 * x), False),
    **{
        f"a hook on {name}": (doubling_hook(name), False) for name in ("base_layer", "lora_A.default", "lora_B.default")
    },
    "a parametrised base": (lambda model: nn.utils.parametrizations.weight_norm(layer_of(model).base_layer), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_patch_takes_effect(change):
    (apply, fused), pair = CHANGES[change], adapted()
    for model in pair:
        apply(model)
    assert_same(pair, fused)


@pytest.mark.filterwarnings("ignore:opdock replaced nothing")
@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_other_adapters_keep_pefts_code(option):
    assert_same(adapted(**{option: True}), False)


def test_adapters_for_each_row_keep_pefts_code():
    pair = [model.eval() for model in adapted()]
    assert_same(pair, False, call=lambda layer, x: layer(x, adapter_names=["default", "__base__"]))


@pytest.mark.parametrize("before", [False, True], ids=["after the patch", "before"])
def test_a_change_to_pefts_forward_takes_effect(monkeypatch, before):
    pair, own = adapted(), peft.tuners.lora.layer.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.layer.Linear, "forward", lambda self, x: own(self, x) + 1)
    if before:
        unpatch(pair[1])
        with pytest.warns(UserWarning, match="its forward has been changed"):
            patch(pair[1])
    assert_same(pair, False)


def test_the_result_may_be_written_to_and_the_layer_checkpointed():
    assert_same(adapted(), True, call=lambda layer, x: layer(x).relu_())
    assert_same(adapted(lora_dropout=0.3), True, call=lambda layer, x: checkpoint(layer, x, use_reentrant=False))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_input_may_be_written_to_as_under_peft(checkpointed, dropout):
    def block(layer, x):
        hidden = x * 1
        hidden += layer(hidden)[..., :16]
        return hidden.sin()

    call = partial(checkpoint, block, use_reentrant=False) if checkpointed else block
    (expected, _), (found, fused) = (
        step(m, torch.bfloat16, call) for m in adapted(torch.bfloat16, lora_dropout=dropout)
    )
    assert fused and all((a - b).norm() < 0.05 * b.norm() for a, b in zip(found, expected, strict=True))


def test_a_dropout_in_place_and_a_sparse_input_keep_pefts_code():
    assert_same(pair := adapted(lora_dropout=0.3), False, call=lambda layer, x: layer.eval()(x[0].to_sparse()))
    for model in pair:
        layer_of(model.train()).lora_dropout["default"].inplace = True
    assert_same(pair, False, call=lambda layer, x: layer(x * 1))


def test_a_large_scale_neither_overflows_nor_underflows_fp16():
    x, weight, lora_a = (
        torch.full(shape, value).half() for shape, value in (((1, 8), 2e3), ((4, 8), 0.1), ((2, 8), 1))
    )
    assert torch.equal(llm.lora_linear(x, weight, lora_a, torch.zeros(4, 2).half(), scale=32), x @ weight.T)
    out = llm.lora_linear(x, weight, lora_a.requires_grad_(), torch.full((4, 2), 2.0**-14).half(), scale=2.0**12)
    (found,) = torch.autograd.grad(out, lora_a, torch.full_like(out, 2.0**-14))
    assert found.unique().tolist() == [2e3 * 2.0**-14]


def test_second_derivatives_with_dropout_and_a_bias():
    def call(layer, x):
        leaves = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        return sum(g.square().sum() for g in torch.autograd.grad(layer(x).sin().sum(), leaves, create_graph=True))

    assert_same(adapted(torch.float64, lora_dropout=0.3, bias="all"), True, dtype=torch.float64, call=call)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_runs_the_op_and_follows_the_adapter():
    pair = adapted(lora_dropout=0.3)
    compiled = torch.compile(layer_of(pair[1]), backend="aot_eager", fullgraph=True)

    def call(layer, x):
        return (compiled if layer is layer_of(pair[1]) else layer)(x)

    for change, is_fused in (
        (nn.Module.train, True),
        (nn.Module.eval, True),
        (lambda layer: layer.scale_layer(0.5), True),
        (lambda layer: layer.scale_layer(3.0), True),
        (lambda layer: layer.merge(), False),
        (lambda layer: layer.unmerge(), True),
        (lambda layer: layer.enable_adapters(False), False),
    ):
        for model in pair:
            change(layer_of(model))
        assert_same(pair, is_fused, call=call)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_pefts_code(strict):
    if strict and torch.__version__ < "2.8":
        pytest.skip("this Dynamo does not say that it is exporting")
    program = torch.export.export(layer_of(adapted()[1]), (torch.randn(2, 5, 16),), strict=strict)
    assert "opdock" not in program.graph_module.code


def test_a_model_is_pickled_saved_and_merged_as_pefts_is(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(tiny(num_hidden_layers=1), config), some_ids()
    base, expected = copy.deepcopy(model).unload(), model(ids).logits
    assert sum(entry.kind == "LoRA" for entry in patch(model, strict=True).replaced) == 7
    with opdock.record() as calls:
        torch.testing.assert_close(pickle.loads(pickle.dumps(model))(ids).logits, expected)
    assert [call.op for call in calls].count(OP) == 2 and {"llm.swiglu", "llm.multi_linear"} < {c.op for c in calls}
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(ids).logits, expected)
    torch.testing.assert_close(model.merge_and_unload()(ids).logits, expected)


@pytest.mark.parametrize(
    ("options", "together", "alone"),
    [
        ({}, 4, 4),
        ({"lora_dropout": 0.2}, 0, 14),
        ({"rank_pattern": {"k_proj": 2}}, 2, 10),
        ({"alpha_pattern": {"up_proj": 1}}, 2, 8),
        ({"target_modules": ["q_proj", "v_proj", "gate_proj", "up_proj"]}, 2, 4),
    ],
    ids=["alike", "dropout", "another rank", "another scale", "some layers"],
)
def test_layers_that_share_their_input_run_together_if_their_adapters_are_alike(options, together, alone):
    config = peft.LoraConfig(**{"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options)
    stock, results = peft.get_peft_model(tiny("Qwen2"), config), []
    patch(patched := copy.deepcopy(stock))
    for model in (stock, patched):
        torch.manual_seed(0)
        with opdock.record() as calls:
            loss = model(some_ids(), labels=some_ids()).loss
        results.append((loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert [sum(call.op == op for call in calls) for op in ("llm.multi_linear", OP)] == [together, alone]
