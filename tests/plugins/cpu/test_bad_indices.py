"""The kernels check indices themselves. A bad one raises before any memory is touched, and core then names it."""

import pytest
import torch

import opdock
from opdock.runtime.dispatch.function import FUNCTIONS
from opdock.runtime.schema.samples import draw, maker
from opdock.runtime.schema.spec import CATALOGUE
from support.bad_indices import CASES

SERVED = {capability.op for capability in opdock.capabilities(plugin="cpu")}
OTHERS = "target of the log-probabilities", "replicated bins", "topology", "groups"
IDS = "by_dst", "dst_offsets", "by_src", "src_offsets", "edges", "grouped", "offsets", "lengths", "target", "indices"


@pytest.mark.parametrize("name", [name for name in CASES if name not in OTHERS])
def test_the_error_names_the_argument(name):
    case = CASES[name]
    assert case.call(*case.arguments("cpu", bad=False)).isfinite().all()
    with pytest.raises(IndexError, match=case.names):
        case.call(*case.arguments("cpu", bad=True))


def results(spec, sample):
    outputs = FUNCTIONS[spec.name](**dict(zip(spec.names, sample, strict=True)))
    outputs = [t for t in (outputs if isinstance(outputs, tuple) else [outputs]) if t is not None]
    leaves = [t for t in sample if isinstance(t, torch.Tensor) and t.requires_grad]
    return *outputs, *torch.autograd.grad(outputs, leaves, [torch.ones_like(t) for t in outputs])


@pytest.mark.parametrize("op", sorted(op for op in SERVED if set(IDS) & set(CATALOGUE[op].names)))
def test_any_id_far_out_of_range_raises_or_is_not_used(op):
    spec, raised = CATALOGUE[op], 0
    for _, sample in draw(spec, maker(torch.float32)):
        sample = list(sample)
        if any(isinstance(t, torch.Tensor) and not t.numel() for t in sample):
            continue
        for name in spec.gradient_of:
            if (tensor := sample[spec.names.index(name)]) is not None:
                tensor.requires_grad_()
        good = results(spec, sample)
        for position, ids in ((i, sample[i]) for i, name in enumerate(spec.names) if name in IDS):
            for row in range(len(ids) if ids.ndim == 2 else 1):
                for place, value in ((0, -1000), (-1, torch.iinfo(ids.dtype).max), (-1, torch.iinfo(ids.dtype).min)):
                    bad = ids.clone()
                    (bad[row] if ids.ndim == 2 else bad.view(-1))[place] = value
                    try:
                        found = results(spec, [*sample[:position], bad, *sample[position + 1 :]])
                    except IndexError:
                        raised += 1
                    else:
                        torch.testing.assert_close(found, good, rtol=0, atol=0)
    assert raised
