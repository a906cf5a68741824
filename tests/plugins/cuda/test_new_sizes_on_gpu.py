"""Launches that a template has rebuilt start code that was compiled for another size."""

import pytest
import torch

import opdock
from opdock import simt
from opdock.runtime.schema import samples
from opdock.runtime.schema.spec import CATALOGUE
from support import backends
from support.cases import check_call, function_of, layer, with_grad

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_backend")]
ROWS = 150, 151, 153, 160, 167, 192, 1, 255, 256, 257, 149, 2


@pytest.mark.parametrize("op", sorted({kernel.op for kernel in opdock.capabilities(plugin="cuda")}))
def test_every_op_is_right_at_each_new_size(op):
    for rows in ROWS:
        made = CATALOGUE[op].workload(samples.maker(torch.bfloat16, rows), rows, 64)
        arguments = {name: value.cuda() if torch.is_tensor(value) else value for name, value in made.items()}
        if any(torch.is_tensor(value) and value.is_floating_point() for value in made.values()):
            check_call(op, with_grad(op, arguments))
        else:
            found = function_of(op)(**arguments)
            with opdock.use("reference"):
                torch.testing.assert_close(found, function_of(op)(**made), check_device=False)


@pytest.mark.skipif(not backends.runs_gluon(), reason="needs a Hopper GPU and Gluon")
def test_hoppers_experts_take_new_sizes_without_tritons_python(monkeypatch):
    through_triton, launches = simt.Launch.through_triton, []
    monkeypatch.setattr(simt.Launch, "through_triton", lambda *args: launches.append(args[0]) or through_triton(*args))
    with opdock.record() as calls:
        for tokens in range(601, 620, 2):
            launches.clear()
            check_call("moe.experts", layer("cuda", torch.bfloat16, tokens, 256, 128, 4, 2))
    assert {call.kernel for call in calls} == {"gluon"}
    assert launches == [] or opdock.capabilities("moe.experts", device="cuda")[0].evidence == "untried"
