"""Trains a mixture-of-experts layer whose experts are split between processes. Any split gives the same losses.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opdock.ops import moe
from opdock.parallel import combine, dispatch

HIDDEN, INNER, EXPERTS, TOP_K, TOKENS = 32, 64, 8, 2, 256
RATE = 0.5


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def own_share(*shape: int) -> nn.Parameter:
            whole = torch.randn(EXPERTS, *shape) * shape[-1] ** -0.5
            return nn.Parameter(whole.tensor_split(dist.get_world_size())[dist.get_rank()].clone())

        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)  # every rank has a copy
        self.gate_up, self.down = own_share(2 * INNER, HIDDEN), own_share(HIDDEN, INNER)

    def forward(self, x: Tensor) -> Tensor:
        scores, expert_ids = self.router(x).topk(TOP_K)
        sent = dispatch(x, expert_ids, scores.softmax(-1), EXPERTS, sort=False)
        return combine(moe.experts(sent.x, self.gate_up, self.down, sent.expert_ids, sent.weights), sent)


def start() -> torch.device:
    """nccl if there is a GPU for each process, and otherwise gloo on the CPU."""
    if dist.is_nccl_available() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 expert_parallel.py")
    device, rank, ranks = start(), dist.get_rank(), dist.get_world_size()
    if rank == 0:
        print(f"{EXPERTS} experts in {ranks} processes, with {dist.get_backend()} on {device.type}")

    torch.manual_seed(0)  # the same on every rank, so that the routers start alike
    layer, teacher = Layer().to(device), torch.randn(HIDDEN, HIDDEN).to(device) / HIDDEN**0.5
    for step in range(1, steps + 1):
        x = torch.randn(TOKENS, HIDDEN).tensor_split(ranks)[rank].to(device)
        # Divide by all ranks' tokens, so that the ranks' losses add up to the batch's. Backward then leaves each expert
        # its whole gradient, from every rank's tokens, and each router this rank's part of the sum.
        loss = (layer(x) - x @ teacher).square().sum() / TOKENS
        layer.zero_grad()
        loss.backward()
        total = loss.detach()
        assert layer.router.weight.grad is not None
        dist.all_reduce(layer.router.weight.grad)
        dist.all_reduce(total)
        with torch.no_grad():
            for parameter in layer.parameters():
                assert parameter.grad is not None  # even for experts that no token chose
                parameter.sub_(parameter.grad, alpha=RATE)
        if rank == 0 and (step in (1, steps) or step % 20 == 0):
            print(f"step {step:4}  loss {total.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
