"""Patched models under DDP and FSDP2 on two processes, against the stock model on the whole batch."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import opdock
from opdock.integrations.transformers import patch, unpatch
from opdock.integrations.transformers.lazy_tensor import LazyTensor
from support.language_models import some_ids, stock_and_patched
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
    assert {call.op for call in calls} == {"llm.rms_norm", "llm.rope", "llm.swiglu"} | ops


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


def a_patch_after_fsdp_leaves_both_ends_alone():
    stock, model = stock_and_patched()
    unpatch(model)
    assert {entry.op for entry in patch(shard(model), strict=True).skipped} == ENDS
    assert_follows(stock, model, set())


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
    "patch after fsdp": a_patch_after_fsdp_leaves_both_ends_alone,
    "unpatch after fsdp": a_sharded_model_can_be_unpatched,
}


@pytest.fixture(scope="module")
def assert_passed(tmp_path_factory):
    return run_ranks(__file__, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_over_gloo(assert_passed, scenario):
    assert_passed(scenario)


if __name__ == "__main__":
    serve(SCENARIOS)
