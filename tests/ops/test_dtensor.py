"""Row-wise ops and sharded heads on DTensors, against one process in fp64. All else is refused by name."""

import contextlib
import copy
import functools
import os
import re

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import opdock
from opdock.ops import llm
from opdock.runtime.dispatch.sharded import is_dtensor, why_not_shardable
from opdock.runtime.schema import samples
from opdock.runtime.schema.spec import find_spec
from support import backends
from support.cases import as_tuple
from support.oracles import floats_of, run_oracle
from support.processes import run_ranks, serve

pytestmark = pytest.mark.xdist_group("dtensor")


@functools.cache
def mesh(shape=(2,)):
    return init_device_mesh("cpu", shape)


R = Replicate()
# The shapes of the sharded and of the replicated inputs. Over two ranks, 3 and 5 are uneven and 1 leaves one empty.
ROWS, WIDTH = (1, 5, 4, 6), {"weight": (6,)}
ROW_WISE = {
    "rms_norm": ({"x": ROWS}, WIDTH, [0, 1, 2]),
    "fused_add_rms_norm": ({"x": ROWS, "residual": ROWS}, WIDTH, [0, 1, 2]),
    "gated_rms_norm": ({"x": ROWS, "gate": ROWS}, WIDTH, [0, 1, 2]),
    "swiglu": ({"gate": ROWS, "up": ROWS}, {}, [0, 1, 3]),
    "geglu": ({"gate": ROWS, "up": ROWS}, {}, [0, 1, 3]),
    "rope": ({"q": (2, 3, 5, 8), "k": (2, 1, 5, 8)}, {"cos": (5, 8), "sin": (5, 8)}, [1]),
}


def spread(tensor, *placements, over=None):
    return distribute_tensor(tensor.detach().clone(), over or mesh(), placements).requires_grad_(tensor.requires_grad)


def assert_same(found, expected):
    torch.testing.assert_close(found.full_tensor(), expected, rtol=1e-12, atol=1e-12)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def compare(name, function, placements, over=None, *, frozen=(), grad_placements=None, shapes=None):
    split, replicated, _ = ROW_WISE[name]
    shapes = split | replicated | (shapes or {})
    whole = {
        key: torch.randn(size, dtype=torch.float64, requires_grad=key not in frozen) for key, size in shapes.items()
    }
    given = {
        key: spread(value, *(placements if key in split else [R] * len(placements)), over=over)
        for key, value in whole.items()
    }
    outputs = as_tuple(function(**given))
    grads = [torch.randn(output.shape, dtype=torch.float64) for output in outputs]
    exact, gradients = run_oracle(f"llm.{name}", whole, grads)
    torch.autograd.backward(outputs, [spread(grad, *grad_placements or placements, over=over) for grad in grads])
    for output, expected in zip(outputs, exact, strict=True):
        assert output.placements == tuple(placements)
        assert_same(output, expected)
    for key, expected in gradients.items():
        assert_same(given[key].grad, expected)
        summed = tuple(R if placement == R else Partial() for placement in placements)
        assert given[key].grad.placements == (tuple(placements) if key in split else summed)
    memory = [given[key].grad.to_local().data_ptr() for key in gradients if given[key].grad.to_local().numel()]
    assert len(set(memory)) == len(memory)  # or a second backward would add to both
    return given


def matches_one_process(name):
    op, dims = getattr(llm, name), ROW_WISE[name][2]
    for placement in (R, *map(Shard, dims)):
        compare(name, op, [placement])
        given = compare(name, op, [placement], frozen=("cos", "sin"), grad_placements=[Shard(2)])
        with CommDebugMode() as collectives:
            op(**given)
        assert collectives.get_total_counts() == 0
        assert why_not_shardable(op, *given.values()) == ""
    compare(name, op, [Shard(1), R], mesh((2, 1)))
    compare(name, op, [Shard(dims[0]), Shard(1)], mesh((1, 2)))


def compiles(name):
    compare(name, compiled(getattr(llm, name)), [Shard(1)], frozen=("cos", "sin"))


def inductor_keeps_the_fused_gradients_apart():
    compare("fused_add_rms_norm", compiled(llm.fused_add_rms_norm, "inductor"), [Shard(1)])


def compiles_for_new_sizes():
    function = compiled(llm.rms_norm)
    for tokens in (4, 6, 7):
        compare("rms_norm", function, [R, Shard(1)], mesh((1, 2)), shapes={"x": (2, tokens, 6)})


def rope_keeps_the_dimension_order():
    q, table = spread(torch.randn(2, 5, 4, 8), Shard(2)).transpose(1, 2), spread(torch.randn(5, 8), R)
    for function in (llm.rope, compiled(llm.rope)):
        out = function(q, q, table, table)[0].transpose(1, 2)
        assert out.is_contiguous() and out.to_local().is_contiguous()


def a_rank_outside_the_mesh_takes_part():
    alone = DeviceMesh("cpu", [0])
    q, table = torch.randn(1, 2, 3, 8), torch.randn(3, 8)
    out, _ = llm.rope(*(spread(tensor, R, over=alone) for tensor in (q, q, table, table)))
    assert out.shape == q.shape
    assert torch.equal(out.to_local(), llm.rope(q, q, table, table)[0] if alone.get_coordinate() else torch.empty(0))


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(6, dtype=torch.float64))

    def forward(self, x):
        return llm.rms_norm(x, self.weight)


def sequence_parallel():
    plain, (x, grad) = Norm(), torch.randn(2, 2, 4, 6, dtype=torch.float64)
    expected = plain(x.requires_grad_())
    expected.backward(grad)
    for prepare in (lambda module: module, compiled):
        for start in (Shard(1), R, Shard(2)):  # the style redistributes the others, asynchronously
            module, given = parallelize_module(copy.deepcopy(plain), mesh(), SequenceParallel()), spread(x, start)
            out = (prepare(module) if start == Shard(1) else module)(given)
            out.redistribute(placements=[start], async_op=True).backward(spread(grad, start))
            assert out.placements == (Shard(1),)
            for found, exact in ((out, expected), (given.grad, x.grad), (module.weight.grad, plain.weight.grad)):
                assert_same(found, exact)


def the_kernel_runs_between_asynchronous_collectives():
    steps = []

    def forward(plan, gate, up):
        steps.append(("forward", type(gate), gate.shape))
        return (torch.nn.functional.silu(gate) * up,)

    def backward(plan, grad_out, gate, up):
        steps.append(("backward", type(grad_out), grad_out.shape))
        sigmoid = gate.sigmoid()
        return grad_out * up * sigmoid * (1 + gate * (1 - sigmoid)), grad_out * gate * sigmoid

    kernel = opdock.plugin.Kernel(lambda call, chip: None, forward, backward)
    opdock.register_kernel(llm.swiglu, kernel, name="spy/spy", device_type="cpu", dtypes=[torch.float32], priority=-1)
    terms = DTensor.from_local(torch.randn(4, 6), mesh(), [Partial()])
    for placement in (Shard(0), Partial()):
        start = terms if placement == Partial() else terms.redistribute(placements=[placement])
        x = start.detach().requires_grad_().redistribute(placements=[Shard(0)], async_op=True)
        with opdock.use("spy"):
            llm.swiglu(x, x).redistribute(placements=[R], async_op=True).backward(terms)
        assert steps[-2:] == [("forward", torch.Tensor, (2, 6)), ("backward", torch.Tensor, (2, 6))]


def other_layouts_are_refused():
    x, heads = torch.randn(4, 8), torch.randn(2, 2, 4, 8)
    rows, table, weight = spread(x, Shard(0)), spread(x, R), spread(x[0], R)
    partial, q = DTensor.from_local(x, mesh(), [Partial()]), spread(heads, Shard(1))
    elsewhere, tokens = spread(x[0], R, R, over=mesh((2, 1))), spread(heads, Shard(2))
    with_ = "is a DTensor with placements"
    for op, tensors, message in [
        (llm.rms_norm, [spread(x, Shard(1)), None], f"`x` {with_} [Shard(1)]; expected Replicate() or Shard(0) on"),
        (llm.rms_norm, [rows, spread(x[0], Shard(0))], f"`weight` {with_} [Shard(0)]; expected Replicate() on"),
        (llm.rms_norm, [rows, x[0]], "`weight` is a plain tensor; expected a DTensor, as `x` is"),
        (llm.rms_norm, [x, weight], "`x` is a plain tensor; expected a DTensor, as `weight` is"),
        (llm.rms_norm, [rows, elsewhere], "expected one on the device mesh of `x`"),
        (llm.swiglu, [partial, partial], f"`gate` {with_} [Partial()]; expected Replicate() or Shard(0) or Shard(1)"),
        (llm.gated_rms_norm, [rows, table, weight], f"`gate` {with_} [Replicate()]; expected placements [Shard(0)]"),
        (llm.rope, [tokens, tokens, table, table], f"`q` {with_} [Shard(2)]; expected Replicate() or Shard(1) on"),
        (llm.rope, [q, q, table, rows], f"`sin` {with_} [Shard(0)]; expected Replicate() on"),
        (llm.tvd, [rows, rows], "`p` is a DTensor; expected a local tensor"),
    ]:
        with pytest.raises(TypeError, match=re.escape(message)) as error:
            op(*tensors)
        assert why_not_shardable(op, *tensors) == str(error.value)
        assert compiled(lambda *tensors, op=op: why_not_shardable(op, *tensors))(*tensors) == str(error.value)


def the_queries_compile():
    def ask(x, weight):
        return is_dtensor(x), why_not_shardable(llm.rms_norm, x, weight)

    x, function = torch.randn(4, 8), compiled(ask)
    assert function(x, x[0]) == (False, "")
    assert function(spread(x, Shard(0)), None) == (True, "")
    assert function(spread(x, Shard(0)), torch.nn.Parameter(spread(x[0], R))) == (True, "")


def global_shapes_are_validated():
    gate, up = spread(torch.randn(3, 8), Shard(0)), spread(torch.randn(4, 8), Shard(0))  # rank 0 has two rows of each
    for function, kind in ((llm.swiglu, ValueError), (compiled(llm.swiglu), Exception)):
        with pytest.raises(kind, match=re.escape("`up` has shape [4, 8]; expected [3, 8]")):
            function(gate, up)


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
        compiled(lambda x: llm.rms_norm(x))(x)
    with pytest.raises(Exception, match="`p` is a DTensor"):
        compiled(lambda x: llm.tvd(x, x))(x)


def its_full_tensor_works_and_passes_the_gradient_on():
    whole = torch.randn(4, 8, requires_grad=True)
    x, results = distribute_tensor(whole.detach(), mesh(), [Shard(1)]).requires_grad_(), []
    for value in (whole, x.full_tensor()):
        results.append(llm.cross_entropy(value, torch.arange(4)))
        results[-1].backward()
    torch.testing.assert_close((results[1], x.grad.full_tensor()), (results[0], whole.grad))


HEADS = {
    "fused_linear_log_probs": [{}, {"temperature": 0.7, "logit_scale": 0.6, "softcap": 2.0, "ignore_index": 0}],
    "fused_linear_cross_entropy": [{}, {"reduction": "none", "logit_scale": 0.6, "softcap": 2.0, "ignore_index": 0}],
}


def head(classes=7, trained=("x", "weight", "bias"), ignore_index=-100, **options):
    shapes = {"x": (6, 4), "weight": (classes, 4), "bias": (classes,)}
    whole = {key: torch.randn(size, dtype=torch.float64, requires_grad=key in trained) for key, size in shapes.items()}
    target = torch.randint(classes, (6,))
    target[:3] = torch.nn.functional.linear(*whole.values()).argmax(1)[:3]
    target[3:5] = torch.tensor([ignore_index, classes - 1])
    return whole | {"target": target, "ignore_index": ignore_index, **options}


def shard_head(whole, placements=None, over=None, plain=False):
    placements = placements or [Shard(0)]
    tensors = {key: value for key, value in whole.items() if torch.is_tensor(value)}
    return whole | {
        key: spread(value, *(placements if key in ("weight", "bias") else [R] * len(placements)), over=over)
        for key, value in tensors.items()
        if key in ("weight", "bias") or not plain
    }


def compare_heads(name, whole, function=None, **layout):
    given = shard_head(whole, **layout)
    outputs = as_tuple((function or getattr(llm, name))(**given))
    assert all(is_dtensor(output) == is_dtensor(given["x"]) for output in outputs)
    outputs = [output.full_tensor() if is_dtensor(output) else output for output in outputs]
    grads = [torch.randn(output.shape, dtype=torch.float64) for output in floats_of(outputs)]
    exact, gradients = run_oracle(f"llm.{name}", whole, grads)
    torch.testing.assert_close(outputs, list(exact), rtol=1e-12, atol=1e-12)
    if gradients:
        torch.autograd.backward(floats_of(outputs), grads)
    for key, expected in gradients.items():
        found = given[key].grad
        assert not is_dtensor(found) or found.placements == given[key].placements
        torch.testing.assert_close(
            found.full_tensor() if is_dtensor(found) else found, expected, rtol=1e-12, atol=1e-12
        )


def a_sharded_head_matches_one_process(name):
    for options in HEADS[name]:
        for classes in (8, 7, 1):
            compare_heads(name, head(classes, **options), plain=classes == 7)
    for trained in ((), ("x",), ("weight",)):
        compare_heads(name, head(trained=trained) | {"bias": None})
    compare_heads(name, head(), placements=[R, Shard(0)], over=mesh((1, 2)))
    compare_heads(name, head(), placements=[R, Shard(0)], over=mesh((2, 1)))
    if name == "fused_linear_cross_entropy":
        compare_heads(name, head(class_weight=torch.rand(7, dtype=torch.float64)))


def a_sharded_head_compiles(name):
    compare_heads(name, head(), compiled(getattr(llm, name)))


class Payloads(TorchDispatchMode):
    """The shape of what this rank gives to each collective."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if function.namespace.endswith("c10d_functional") and function.__name__.startswith("all_"):
            self.shapes.append(tuple(args[0].shape))
        return function(*args, **kwargs or {})


def a_sharded_head_exchanges_only_statistics_and_the_inputs_gradient(name):
    for trained, expected in ((("x", "weight", "bias"), [(1, 6, 5), (6, 4)]), (("weight",), [(1, 6, 5)])):
        given = shard_head(head(50, trained))
        with CommDebugMode() as collectives, Payloads() as payloads:
            as_tuple(getattr(llm, name)(**given))[0].sum().backward()
        assert (collectives.get_total_counts(), payloads.shapes) == (len(expected), expected)


def a_sharded_head_refuses_by_name(name):
    op, whole = getattr(llm, name), head(8)
    given = shard_head(whole)
    for key, value in [
        ("weight", whole["weight"]),
        ("weight", spread(whole["weight"], Shard(1))),
        ("weight", spread(whole["weight"], R)),
        ("bias", whole["bias"]),
        ("bias", spread(whole["bias"], R)),
        ("x", DTensor.from_local(whole["x"], mesh(), [Partial()])),
        ("x", spread(whole["x"], R, R, over=mesh((2, 1)))),
        ("target", spread(whole["target"], Shard(0))),
    ]:
        with pytest.raises(TypeError, match=f"llm.{name}: `{key}` is a"):
            op(**given | {key: value})
    with pytest.raises(IndexError, match="`target` holds 8 at position 0; expected classes from 0 to 7"):
        op(**given | {"target": torch.full((6,), 8)})
    with pytest.raises(ValueError, match=re.escape("`bias` has shape [7]; expected [8]")):
        op(**given | {"bias": spread(whole["bias"][:7], Shard(0))})
    with pytest.raises(NotImplementedError, match="`create_graph`"):
        torch.autograd.grad(as_tuple(op(**given))[0].sum(), given["x"], create_graph=True)
    for option in ("label_smoothing", "z_loss") if name == "fused_linear_cross_entropy" else ():
        with pytest.raises(ValueError, match=f"`{option}` is 0.1; expected 0 with"):
            op(**given, **{option: 0.1})


def ties_masks_and_certainty_across_shards():
    """On the simt kernels too, in fp32. x picks each row's logits from the weight, and the bias masks a shard."""
    logits = torch.tensor([[1.0, 2, 2, 0], [1, 2, 2, 0], [0, 1, 40, 2], [40, 0, 1, 2]], dtype=torch.float64)
    whole = {"x": torch.eye(4).double(), "weight": logits.T.contiguous(), "target": torch.tensor([1, 2, 2, 0])}
    masked = whole | {"bias": torch.tensor([-torch.inf, -torch.inf, 0, 0]).double(), "target": torch.tensor([2, 3] * 2)}
    compare_heads("fused_linear_log_probs", masked | {"weight": whole["weight"].clone().requires_grad_()})
    exact = whole | {"weight": whole["weight"].clone().requires_grad_()}
    expected = llm.fused_linear_log_probs(**exact)
    (expected.log_probs + expected.entropy).sum().backward()
    backends.install_interpreter()
    for plugin in ("reference", "interpreter"):
        given = shard_head(exact | {"x": torch.eye(4), "weight": exact["weight"].float()}, plain=True)
        with opdock.use(plugin, strict=True):
            found = llm.fused_linear_log_probs(**given)
        (found.log_probs + found.entropy).sum().backward()
        assert found.is_top1.tolist() == [True, False, True, True]
        pairs = (*found[:2], given["weight"].grad.full_tensor()), (*expected[:2], exact["weight"].grad)
        torch.testing.assert_close(*pairs, rtol=2e-5, atol=0, check_dtype=False)


OF_HEADS = (
    a_sharded_head_matches_one_process,
    a_sharded_head_compiles,
    a_sharded_head_exchanges_only_statistics_and_the_inputs_gradient,
    a_sharded_head_refuses_by_name,
)
BY_OP = dict.fromkeys(ROW_WISE, (matches_one_process, compiles)) | dict.fromkeys(HEADS, OF_HEADS)
SCENARIOS = {
    f"{name} {scenario.__name__}": functools.partial(scenario, name)
    for name in llm.__all__
    for scenario in BY_OP.get(name, (every_argument_is_refused,))
} | {
    scenario.__name__: scenario
    for scenario in (
        inductor_keeps_the_fused_gradients_apart,
        compiles_for_new_sizes,
        rope_keeps_the_dimension_order,
        a_rank_outside_the_mesh_takes_part,
        sequence_parallel,
        the_kernel_runs_between_asynchronous_collectives,
        other_layouts_are_refused,
        the_queries_compile,
        global_shapes_are_validated,
        compiled_code_refuses_it,
        its_full_tensor_works_and_passes_the_gradient_on,
        ties_masks_and_certainty_across_shards,
    )
}


SLOW = "(gated_rms_norm|geglu|swiglu|fused_add_rms_norm|log_probs) (a_sharded_head_)?compiles|inductor_keeps"


@pytest.fixture(scope="module")
def assert_passed(tmp_path_factory, pytestconfig):
    left_out = "^$" if pytestconfig.getoption("--thorough") else SLOW
    return run_ranks(__file__, 2, tmp_path_factory.mktemp("ranks"), TRITON_INTERPRET="1", LEFT_OUT=left_out)


@pytest.mark.thorough(only=SLOW)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_over_gloo(assert_passed, scenario):
    if torch.__version__ < "2.8" and re.search("sharded_head_matches|^rope (matches|compiles)|^compile", scenario):
        pytest.skip("torch 2.7's DTensor places some gradients otherwise or cannot, and its compiler traces less")
    assert_passed(scenario)


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        (["x"], "`sharding` is ['x']; expected one such as"),
        (opdock.plugin.Sharding(["x"], 1), "expected one such as"),
        (opdock.plugin.Sharding(["bias"], slice(-1)), "`sharding` has an unknown required tensor 'bias'"),
    ],
)
def test_a_bad_declaration_is_refused(sharding, message):
    def shift(x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return x + bias

    with pytest.raises(ValueError, match=re.escape(message)):
        opdock.define_op("sharded.shift", sharding=sharding)(shift)


if __name__ == "__main__":
    serve({name: each for name, each in SCENARIOS.items() if not re.search(os.environ["LEFT_OUT"], name)})
