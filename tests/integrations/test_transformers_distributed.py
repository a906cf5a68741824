"""Patched models under DDP, FSDP2 and transformers' distributed loading on two processes, against one."""

import functools
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers.distributed
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import opdock
from opdock.integrations.transformers import patch, unpatch
from opdock.integrations.transformers.lazy_tensor import LazyTensor
from support.language_models import reported, some_ids, stock_and_patched, tiny, unfused
from support.processes import run_ranks, serve

pytestmark = pytest.mark.xdist_group("transformers ranks")
ENDS = {"llm.embedding", "llm.fused_linear_cross_entropy"}


def curve(model, ids, loss_of):
    """With SGD, as Adam would hide a gradient of the wrong size."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(4):
        loss = loss_of(model(ids, labels=ids, use_cache=False))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_follows_without_logits(stock, parallel):
    with mock.patch.object(LazyTensor, "_read", side_effect=AssertionError("the logits or their gradient were read")):
        assert_follows(stock, parallel, ENDS)


def from_the_logits(output):
    return output.logits.square().mean()


def assert_follows(stock, parallel, ops, loss_of=lambda output: output.loss):
    with opdock.record() as calls:
        losses = curve(parallel, some_ids()[dist.get_rank(), None], loss_of)
    dist.all_reduce(losses)
    torch.testing.assert_close(losses / 2, curve(stock, some_ids(), loss_of), rtol=1e-4, atol=0)
    assert losses[-1] < 0.9 * losses[0]
    assert set(unfused(calls)) == {"llm.rms_norm", "llm.rope", "llm.swiglu"} | ops


def ddp(**options):
    stock, patched = stock_and_patched(tie_word_embeddings=True)
    assert_follows_without_logits(stock, DistributedDataParallel(patched, **options))
    stock, patched = stock_and_patched(tie_word_embeddings=True)
    assert_follows(stock, DistributedDataParallel(patched, **options), ENDS, from_the_logits)


def shard(model, *groups):
    mesh = init_device_mesh("cpu", (2,))
    for group in (*model.model.layers, *groups, model):
        fully_shard(group, mesh=mesh)
    return model


def fsdp(tied):
    stock, patched = stock_and_patched(tie_word_embeddings=tied)
    assert_follows_without_logits(stock, shard(patched))
    stock, patched = stock_and_patched(tie_word_embeddings=tied)
    both = ENDS | {"llm.cross_entropy"}  # the loss's gradient is formed, to be added to the other
    assert_follows(stock, shard(patched), both, lambda output: output.loss + from_the_logits(output))


def logits_whose_weight_fsdp_has_freed_are_an_error():
    output = shard(stock_and_patched()[1])(some_ids(), labels=some_ids())
    output.loss.backward()
    with pytest.raises(RuntimeError, match=r"once FSDP has freed.*fused_loss=False"):
        output.logits.sum()


def fsdp_calls_a_head_that_is_sharded_by_itself():
    stock, patched = stock_and_patched()
    assert_follows(stock, shard(patched, patched.model.embed_tokens, patched.lm_head), {"llm.embedding"})


def a_patch_after_fsdp():
    stock, model = stock_and_patched()
    unpatch(model)
    assert not patch(shard(model), strict=True, fused_loss=True).skipped
    assert_follows_without_logits(stock, model)


def saved(family, **config):
    """A stock model, and a folder that holds it."""
    stock, folder = tiny(family, **config), Path(sys.argv[3], f"{family}{dist.get_rank()}{len(config)}")
    with mock.patch.object(dist, "is_initialized", return_value=False):  # or only the first rank would write
        stock.save_pretrained(folder)
    return stock, folder


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def loaded_by_transformers(family, config, ops, kept, splits_batch, **distribution):
    stock, folder = saved(family, **config)
    options = {"distributed_config": transformers.distributed.DistributedConfig(**distribution)}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()
    assert any(isinstance(parameter, DTensor) for parameter in model.parameters())
    classes = [type(module).__mro__[1:] for module in model.modules()]
    report = patch(model, strict=True)
    assert {entry.kind for entry in report.skipped} - {"residual add"} == kept, report
    ids = some_ids()[dist.get_rank(), None] if splits_batch else some_ids()
    with (
        opdock.record() as calls,
        mock.patch.object(LazyTensor, "_read", side_effect=AssertionError("logits were read")),
    ):
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
    assert Counter(unfused(calls)) == Counter(reported(report))
    assert set(unfused(calls)) >= ops
    (expected := stock(some_ids(), labels=some_ids()).loss).backward()
    dist.all_reduce(loss := loss.detach())
    found = [loss / 2, {name: whole(parameter.grad) for name, parameter in model.named_parameters()}]
    gradients = {name: parameter.grad for name, parameter in stock.named_parameters()}
    torch.testing.assert_close(found, [expected, gradients], rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        logits = stock(ids).logits
        torch.testing.assert_close(model.eval()(ids, labels=ids).logits, logits, rtol=1e-4, atol=1e-5)
        unpatch(model)
        with opdock.record() as calls:
            torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-5)
    assert not calls and classes == [type(module).__mro__[1:] for module in model.modules()]


def dtensors_between_the_layers():
    """torch's own styles, with the sequence split for the norm and DTensors inside the MLP."""
    stock, patched = (model.model.layers[0] for model in stock_and_patched())
    unpatch(patched)
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(2, 6, 64, requires_grad=True)
    plan = {"post_attention_layernorm": SequenceParallel(), "mlp.down_proj": RowwiseParallel()}
    plan |= {f"mlp.{name}_proj": ColwiseParallel(use_local_output=False) for name in ("gate", "up")}
    patch(parallelize_module(patched, mesh, plan), strict=True)
    results = []
    for layer, rows in ((stock, x), (patched, x.chunk(2, 1)[dist.get_rank()])):
        with opdock.record() as calls:
            (y := layer.mlp(layer.post_attention_layernorm(rows))).square().sum().backward()
        results.append([y, *(whole(p.grad) for p in (layer.post_attention_layernorm.weight, *layer.mlp.parameters()))])
    assert [call.op for call in calls] == ["llm.rms_norm", "llm.swiglu"]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    with pytest.raises(opdock.FallbackError, match=r"LlamaRMSNorm.*Shard\(2\)"):
        patched.post_attention_layernorm.forward(DTensor.from_local(x[..., :32], mesh, [Shard(2)]))


def a_sharded_model_can_be_unpatched():
    stock, patched = stock_and_patched()
    unpatch(shard(patched, patched.model.embed_tokens))
    with opdock.record() as calls:
        logits = patched(some_ids(), labels=some_ids()).logits
    torch.testing.assert_close(logits, stock(some_ids()).logits)
    assert not calls


SCENARIOS = {
    "ddp": ddp,
    "ddp that finds unused parameters": functools.partial(ddp, find_unused_parameters=True),
    "ddp with a static graph": functools.partial(ddp, static_graph=True),
    "fsdp": functools.partial(fsdp, tied=False),
    "fsdp with a tied head": functools.partial(fsdp, tied=True),
    "fsdp with a head of its own": fsdp_calls_a_head_that_is_sharded_by_itself,
    "logits after fsdp's backward": logits_whose_weight_fsdp_has_freed_are_an_error,
    "patch after fsdp": a_patch_after_fsdp,
    "DTensors between the layers": dtensors_between_the_layers,
    "unpatch after fsdp": a_sharded_model_can_be_unpatched,
}
LAYERS, TIED = {"llm.rms_norm", "llm.rope"}, {"tie_word_embeddings": True}
DENSE, SPARSE = LAYERS | {"llm.swiglu"}, LAYERS | {"moe.experts"}
# A family, its config, the ops that must run, the kinds that keep their own code, and if the ranks split the batch.
LOADERS = {
    "fsdp": ("Mixtral", {}, SPARSE | ENDS, set(), True, {"fsdp_size": 2}),
    "fsdp with a tied head": ("Qwen3", TIED, DENSE | ENDS, set(), True, {"fsdp_size": 2}),
    "tensor parallelism": ("Qwen3", {}, DENSE, {"loss", "embedding"}, False, {"tp_size": 2}),
    "expert and tensor parallelism": (
        "Mixtral",
        {},
        SPARSE,
        {"loss", "embedding"},
        False,
        {"tp_size": 2, "ep_size": 2},
    ),
    "expert parallelism and fsdp": ("Mixtral", {}, SPARSE | ENDS, set(), True, {"fsdp_size": 2, "ep_size": 2}),
}
if Version(transformers.__version__) >= Version("5.27"):  # older releases shard other modules
    for name, (*case, distribution) in LOADERS.items():
        SCENARIOS[f"transformers' {name}"] = functools.partial(loaded_by_transformers, *case, **distribution)


@pytest.fixture(scope="module")
def assert_passed(tmp_path_factory):
    return run_ranks(__file__, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_over_gloo(assert_passed, scenario):
    assert_passed(scenario)


if __name__ == "__main__":
    serve(SCENARIOS)
