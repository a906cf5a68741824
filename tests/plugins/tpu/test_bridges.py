"""The DLPack bridge to Pallas' interpreter, and that the interpreter's checks see a fault."""

import gc

import pytest
import torch

from opdock_tpu import bridge, plans, steps
from plugins.tpu import helpers

pytestmark = helpers.needs_jax
PLAN = plans.Planned("TPU v6 lite")


def copy_row(x, row=0, waits=True):
    """A kernel that copies one row of [8, 128] to vector memory, and from there to its result."""
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def kernel(x, out, staged, done):
        copy = pltpu.make_async_copy(x.at[pl.ds(row + pl.program_id(0), 1)], staged, done)
        copy.start()
        if waits:
            copy.wait()
        out[...] = staged[...]
        if not waits:
            copy.wait()

    scratch = pltpu.VMEM((1, 128), x.dtype), pltpu.SemaphoreType.DMA(())
    out, anywhere = jax.ShapeDtypeStruct((1, 128), x.dtype), pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(kernel, out, grid=(1,), in_specs=[anywhere], scratch_shapes=scratch)(x)


def test_a_race_in_any_kernel_of_a_program_raises():
    with pytest.raises(RuntimeError, match="found a race"):
        bridge.run(lambda plan, x: (copy_row(copy_row(x, waits=False)),), PLAN, torch.ones(8, 128))


def test_a_read_out_of_bounds_raises_and_the_next_call_runs():
    x = torch.randn(8, 128)
    with pytest.raises(Exception, match=r"Out-of-bounds read"):
        bridge.run(lambda plan, x: (copy_row(x, 8),), PLAN, x)
    assert torch.equal(bridge.run(lambda plan, x: (copy_row(x, 7),), PLAN, x)[0], x[7:])


def test_64_bits_are_checked_before_they_narrow():
    def same(plan, x):
        return (x,)

    assert bridge.run(same, PLAN, torch.tensor([-(2**31), 2**31 - 1]))[0].tolist() == [-(2**31), 2**31 - 1]
    with pytest.raises(OverflowError, match="holds 4294967299; expected values that fit int32"):
        bridge.run(same, PLAN, torch.tensor([1, 2**32 + 3]))
    with pytest.raises(TypeError, match=r"has dtype torch\.float64"):
        bridge.run(same, PLAN, torch.ones(1, dtype=torch.float64))


def test_any_layout_crosses_and_the_result_is_fresh():
    x = torch.randn(3, 1, 4, requires_grad=True)[1:].expand(2, 5, 4).transpose(0, 2)
    same, nothing = bridge.run(lambda plan, absent, x: (x, absent), PLAN, None, x, wanted=(True, False))
    assert torch.equal(same, x) and nothing is None
    dense = torch.ones(64)
    assert bridge.run(lambda plan, x: (x,), PLAN, torch._neg_view(dense))[0].tolist() == [-1] * 64
    bridge.run(lambda plan, x: (x,), PLAN, dense)[0].zero_()
    assert dense.all()


def test_compiled_code_does_not_pile_up():
    """A process that kept every shape's would run out of memory mappings within one `opdock check`."""
    import jax

    def doubled(plan, x):
        return (2 * x,)

    def alive_after(sizes):
        for size in sizes:
            bridge.run(doubled, PLAN, torch.ones(size))
        gc.collect()
        return len(jax.devices("cpu")[0].client.live_executables())

    assert alive_after(range(1, 20)) >= alive_after(range(20, 30))


def test_the_sparse_cores_share_out_every_row(monkeypatch):
    """No interpreter runs this kernel. Its arithmetic runs here, one subcore after another, with stand-in copies."""
    import jax
    import jax.numpy as jnp

    from opdock_tpu.pallas import chunks, gathers, over_torch_tpu

    place = {}

    def kernel(body, out_type, mesh, scratch_types, name):
        def run(*arrays):
            out = jax.new_ref(jnp.full(out_type.shape, -7.0))
            for place["core"] in range(mesh.num_cores):
                for place["subcore"] in range(mesh.num_subcores):
                    scratch = (jax.new_ref(jnp.zeros(kind.shape, kind.dtype)) for kind in scratch_types)
                    body(*map(jax.new_ref, arrays), out, *scratch)
            return out[...]

        return run

    def sync_copy(source, target):
        ids = source.transforms[0].indices[0] if hasattr(source, "transforms") else None
        target[...] = source.ref[ids[...]] if isinstance(ids, jax.Ref) else source[...]

    monkeypatch.setattr(gathers.pl, "kernel", kernel)
    monkeypatch.setattr(gathers.pltpu, "sync_copy", sync_copy)
    monkeypatch.setattr(gathers.lax, "axis_index", place.get)
    table, ids = torch.randn(9, 5), torch.cat([torch.randint(9, (51,)), torch.tensor([chunks.NONE, chunks.BAD])])
    with over_torch_tpu.on_chip(PLAN.device_kind):
        step = steps.SparseCoreGather(window=8, cores=2, subcores=3)
        (out,) = bridge.run(lambda plan, *arrays: (gathers.gather(step, *arrays),), PLAN, table, ids)
    assert torch.equal(out[:-2], table[ids[:-2]]) and not out[-2].any() and out[-1].isnan().all()
