"""Fails when one of the private torch APIs that core relies on moves or changes its meaning."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from opdock.runtime.base import torch_private


def test_autocast():
    assert not torch_private.any_autocast()
    with torch.autocast("cpu"):
        assert torch_private.any_autocast()
        with torch_private.without_autocast():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_the_result_of_a_collective_is_unwrapped():
    plain = torch.ones(2)
    assert torch_private.after_collective(plain) is plain
    result = torch_private.after_collective(AsyncCollectiveTensor(plain))
    assert torch_private.is_plain(result) and torch.equal(result, plain)


def test_a_tensor_made_without_transforms_is_plain():
    def function(x):
        with torch_private.without_transforms():
            assert torch_private.is_plain(torch.ones(1))
        assert not torch_private.is_plain(torch.ones(1))
        return x

    torch.func.grad(function)(torch.ones(()))


def test_device_assertions():
    kinds = "cpu", "privateuseone", "cuda"
    found = [torch_private.has_device_assertion(torch.device(kind)) for kind in kinds]
    assert found == [True, False, torch.backends.cuda.is_built()]
    with pytest.raises(RuntimeError, match="the message"):
        torch_private.assert_async(torch.tensor(False), "the message")


def test_deterministic():
    assert torch_private.deterministic() is torch.are_deterministic_algorithms_enabled()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch cannot tell, so the answer is always yes")
def test_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.may_hook_saved_tensors()
    assert not torch_private.may_hook_saved_tensors()


def test_modes_and_transforms():
    seen = [torch_private.dispatch_modes(), torch_private.transforms_active(), torch_private.jit_tracing()]
    with FlopCounterMode(display=False):
        seen.append(torch_private.dispatch_modes())
    with forward_ad.dual_level():
        seen.append(torch_private.transforms_active())
    torch.func.vmap(lambda x: seen.append(torch_private.transforms_active()) or x)(torch.ones(1))
    assert seen == [0, False, False, 1, True, True]


def test_user_modes_can_be_hidden():
    with FakeTensorMode(), FlopCounterMode(display=False) as counter:
        with torch_private.without_user_modes():
            assert isinstance(torch.ones(2, 2) @ torch.ones(2, 2), FakeTensor)
        torch.ones(1, 1) @ torch.ones(1, 1)
    assert counter.get_total_flops() == 2


def test_tracing():
    seen = [torch_private.tracing()]
    make_fx(lambda x: seen.append(torch_private.tracing()) or x + 1)(torch.ones(1))
    assert seen == [False, True]


def test_plain_tensors_and_views():
    x = torch.ones(2)
    assert torch_private.is_plain(x) and torch_private.is_plain(torch.nn.Parameter(x))
    assert not any(map(torch_private.is_plain, [x.to("meta"), x.to_sparse(), x.cfloat().conj().imag]))
    assert torch_private.is_view(x[:1]) and not torch_private.is_view(x[:1].detach())


def test_leaving_inference_mode():
    with torch.inference_mode(), torch_private.outside_inference():
        assert not torch.ones(1).is_inference()


def test_a_gradient_can_be_registered_lazily():
    library = torch.library.Library("opdock_test_private", "DEF")
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: 3 * x, "CompositeExplicitAutograd")
    op, x = torch.ops.opdock_test_private.triple.default, torch.ones((), requires_grad=True)
    torch_private.register_autograd(library, "triple", lambda x: 4 * x, lambda ctx, grad: 5 * grad, lambda **_: None)
    assert torch.autograd.grad(op(x), x)[0] == 5
    with torch.no_grad():
        assert op(x) == 4
        with FlopCounterMode(display=False):  # a mode must see the call, so it goes through the dispatcher
            assert op(x) == 3


def test_a_fake_kernel_can_be_registered_by_name():
    library = torch.library.Library("opdock_test_fake", "DEF")
    library.define("longer.second(Tensor x) -> Tensor")
    torch_private.register_fake(library, "longer.second", lambda x: x.new_empty(len(x) + 1))
    op = torch_private.find_op(library, "longer.second")
    assert op(torch.ones(2, device="meta")).shape == (3,)
    with FakeTensorMode():
        assert op(torch.ones(2)).shape == (3,)
    packet = torch.ops.opdock_test_fake.longer
    assert torch_private.schemas(op) == torch_private.schemas(packet) == [op._schema]


def test_the_schema_of_a_custom_op_and_the_class_of_a_context():
    @torch.library.custom_op("opdock_test_fake::copied", mutates_args=())
    def copied(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * isinstance(ctx, torch_private.context_class(Same)))

    assert [argument.name for argument in torch_private.schemas(copied)[0].arguments] == ["x"]
    assert Same.apply(torch.ones(())) == 1 and torch_private.schemas(Same) is None


def test_a_functions_forward_differs_from_no_grad():
    class Looks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * torch_private.in_function_forward())

    assert Looks.apply(torch.ones(())) == 1
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not torch_private.in_function_forward()


def test_direct_apply():
    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 3 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(torch_private.direct_apply(Triple)(x), x)[0] == 3


def test_autograd_can_be_turned_on_below_the_dispatcher():
    x = torch.ones(2, requires_grad=True)
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch_private.with_autograd():
        y = x * 1
        y[:1].mul_(3)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 1]


def test_a_wrapper_tensor_has_no_memory_and_sends_its_ops_to_its_class():
    class Twos(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return op(torch.full(args[0].shape, 2.0))

    total = torch_private.wrapper_tensor(Twos, (3,), torch.float32, torch.device("cpu")).sum()
    assert (type(total), total) == (torch.Tensor, 6)


def test_function_modes_and_subclasses_can_be_set_aside():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    tensor = torch.ones(1).as_subclass(Refusing)
    with torch.device("meta"):
        with torch_private.without_function_modes(), torch_private.without_subclass_functions():
            assert torch.ones(1) == tensor
        assert torch.ones(1).is_meta


def test_writes_show():
    plain = torch.ones(2)
    assert (torch_private.version(plain), torch_private.version(plain.add_(1))) == (0, 1)
