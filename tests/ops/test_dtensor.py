"""A DTensor is refused by name. An op that ran on its local shard would give a wrong value."""

import contextlib
import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from opdock.ops import llm
from opdock.runtime.schema import samples
from opdock.runtime.schema.spec import find_spec
from support.processes import run_ranks, serve

pytestmark = pytest.mark.xdist_group("dtensor")


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def every_argument_is_refused(name):
    op, tried = getattr(llm, name), set()
    spec = find_spec(op)
    for _, args in samples.draw(spec, samples.maker(torch.float32)):
        given = dict(zip(spec.names, args, strict=True))
        for key in {key for key in spec.tensor_names if given[key] is not None} - tried:
            tried.add(key)
            op(**given)  # so that a route for these shapes is cached
            for placement in (Replicate(), Shard(0), Partial()):
                value = DTensor.from_local(given[key], mesh(), [placement])
                for mode in (contextlib.nullcontext, torch.inference_mode):
                    with mode(), pytest.raises(TypeError, match=f"llm.{name}: `{key}` is a DTensor.*full_tensor"):
                        op(**given | {key: value})
    assert tried == set(spec.tensor_names)


def compiled_code_refuses_it():
    x = distribute_tensor(torch.randn(4, 8), mesh(), [Shard(1)])
    with pytest.raises(Exception, match="`x` is a DTensor"):  # inside one of Dynamo's own errors
        torch.compile(lambda x: llm.rms_norm(x), fullgraph=True, backend="aot_eager")(x)


def its_full_tensor_works_and_passes_the_gradient_on():
    whole = torch.randn(4, 8, requires_grad=True)
    x, results = distribute_tensor(whole.detach(), mesh(), [Shard(1)]).requires_grad_(), []
    for value in (whole, x.full_tensor()):
        results.append(llm.cross_entropy(value, torch.arange(4)))
        results[-1].backward()
    torch.testing.assert_close((results[1], x.grad.full_tensor()), (results[0], whole.grad))


SCENARIOS = {name: functools.partial(every_argument_is_refused, name) for name in llm.__all__} | {
    scenario.__name__: scenario
    for scenario in (compiled_code_refuses_it, its_full_tensor_works_and_passes_the_gradient_on)
}


@pytest.fixture(scope="module")
def assert_passed(tmp_path_factory):
    return run_ranks(__file__, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_over_gloo(assert_passed, scenario):
    assert_passed(scenario)


if __name__ == "__main__":
    serve(SCENARIOS)
