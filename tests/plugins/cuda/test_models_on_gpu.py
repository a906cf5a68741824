"""A patched model on the GPU: its lazy logits, and a step in which the host never waits."""

import pytest
import torch

pytest.importorskip("transformers")
from support.language_models import some_ids, stock_and_patched

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_logits_are_stocks_until_the_head_changes(dtype):
    (stock, patched), ids = (model.to(dtype) for model in stock_and_patched(device="cuda")), some_ids("cuda")
    expected, first, second = (model(ids, labels=ids) for model in (stock, patched, patched))
    first.loss.backward()
    exact = stock.double()(ids).logits
    assert (first.logits.double() - exact).norm() <= 2 * (expected.logits.double() - exact).norm()
    patched.lm_head.weight.data[:, 5] = 0
    with pytest.raises(RuntimeError, match="fused_loss=False"):
        second.logits.sum().item()


def test_the_loss_makes_the_host_wait_no_more_than_stocks():
    def waits(model):
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                model(ids, labels=ids, use_cache=False).loss.sum().item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    (stock, patched), ids = stock_and_patched(device="cuda"), some_ids("cuda")
    assert waits(patched) <= waits(stock)
