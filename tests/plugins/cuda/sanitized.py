"""For compute-sanitizer: python -m plugins.cuda.sanitized FAMILY DTYPE, or `planted` for a read past the end.

Each tensor has an allocation of exactly its size, without the margins that the other tests put around theirs.
"""

import sys

import torch
import triton
import triton.language as tl

import opdock
from opdock.runtime.schema.samples import maker
from opdock.runtime.schema.spec import CATALOGUE
from support.cases import as_tuple, function_of, with_grad


def on_the_gpu(value):
    if not torch.is_tensor(value):
        return value
    whole = value.as_strided((value.untyped_storage().nbytes() // value.element_size(),), (1,), 0)
    return whole.cuda().as_strided(value.shape, value.stride(), value.storage_offset()).detach()


def run_samples(family, dtype):
    ops = {entry.op for entry in opdock.capabilities(plugin="cuda") if entry.op.startswith(f"{family}.")}
    with opdock.record() as calls:
        for op in sorted(ops):
            for _, sample in CATALOGUE[op].samples(maker(dtype)):
                arguments = with_grad(op, {name: on_the_gpu(value) for name, value in sample.items()})
                outputs = [output for output in as_tuple(function_of(op)(**arguments)) if output.requires_grad]
                if outputs:
                    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    served = [call.op for call in calls if call.plugin == "cuda"]
    assert set(served) == ops
    print(f"{len(served)} calls of {len(ops)} ops")


@triton.jit
def _one_too_many(X, OUT):
    tl.store(OUT, tl.load(X + 5))


if __name__ == "__main__":
    if sys.argv[1] == "planted":
        _one_too_many[(1,)](torch.ones(5, device="cuda"), torch.ones(1, device="cuda"))
    else:
        run_samples(sys.argv[1], getattr(torch, sys.argv[2]))
    torch.cuda.synchronize()
