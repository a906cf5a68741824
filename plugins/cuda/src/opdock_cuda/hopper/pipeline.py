"""The ring of shared-memory stages that all the Hopper products run on.

A program stays on its core and works through 128 x 256 output tiles. One warpgroup loads, and runs ahead into the next
tile while two others multiply and finish 64 rows each. Everything moves in boxes of 64 x 64 elements: a stage holds
one box of the left operand for each multiplier, and four of the right.

A box must not reach into another expert's rows when it is stored or summed over. So such a tensor is described to the
copy engine as [rows + 1, 64, columns], with one stride for the first two dimensions: the first coordinate moves the
box, and the second pushes its unwanted rows out of bounds. A load at (start, -n) gives n rows of zeros, then rows from
`start`. A store takes no negative coordinate, so its description begins 64 rows early, and (start + n, 64 - n) writes
the box's first n rows from `start`. A load would fault on that description, as it touches the base address.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from opdock_cuda import triton_compat

barrier, reinterpret, async_load, tma_load, tma_store, tma_add = triton_compat.gluon_builtins()

# A launch gives three warpgroups a core's 65536 registers in equal parts. The loader then hands most of its own over.
REGISTERS, MULTIPLIER_REGISTERS, LOADER_REGISTERS = 168, gl.constexpr(224), gl.constexpr(56)
BAND = gl.constexpr(8)  # row tiles that advance together; 4 and 16 are slower on wide experts
TOTAL = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 256, 16]))
_STAGES = gl.constexpr(4)  # of 48 KiB; with 32 KiB for results, that is all of a core's shared memory
_BOX_BYTES = gl.constexpr(64 * 64 * 2)
BOX = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3))
_MATRIX = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
FLOAT_BOX = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=3))
WORDS = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=2))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes to a thread


@gluon.jit
def allocate(dtype: gl.constexpr, GATHERS: gl.constexpr) -> Any:
    """The ring: the left boxes, the right ones, the results, and for each stage a `full` and an `empty` barrier."""
    left = gl.allocate_shared_memory(dtype, [2 * _STAGES, 64, 64], _MATRIX)
    right = gl.allocate_shared_memory(dtype, [_STAGES, 256, 64], _MATRIX)
    results = gl.allocate_shared_memory(dtype, [4, 64, 64], _MATRIX)
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), count=129 if GATHERS else 1)  # each gathering thread arrives too
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    return left, right, results, full, empty


@gluon.jit
def _slot(ring: gl.tuple, step: gl.tensor) -> Any:
    """The stage of a step, and the parity of the times that it has been used before."""
    return step & (_STAGES - 1), step // _STAGES & 1


@gluon.jit
def left_box(ring: gl.tuple, step: gl.tensor, half: gl.constexpr) -> Any:
    return ring[0].index(2 * _slot(ring, step)[0] + half)


@gluon.jit
def right_stage(ring: gl.tuple, step: gl.tensor) -> Any:
    return ring[1].index(_slot(ring, step)[0])


@gluon.jit
def right_box(ring: gl.tuple, step: gl.tensor, box: gl.constexpr) -> Any:
    return reinterpret(right_stage(ring, step), ring[1].dtype, [4, 64, 64], _MATRIX).index(box)


@gluon.jit
def clipped(start: gl.tensor, stop: gl.tensor, column: gl.tensor) -> Any:
    """Where to store a box so that it covers the rows from `start`, but none from `stop`."""
    count = gl.minimum(gl.maximum(stop - start, 0), 64)
    return start + count, 64 - count, column


@gluon.jit
def claim_stage(ring: gl.tuple, step: gl.tensor, BOXES: gl.constexpr) -> Any:
    """Wait until the stage is free, and return the barrier on which BOXES loads will report."""
    stage, parity = _slot(ring, step)
    mbarrier.wait(ring[4].index(stage), parity ^ 1)
    full = ring[3].index(stage)
    mbarrier.expect(full, BOXES * _BOX_BYTES)
    return full


@gluon.jit
def load_box(
    source: tma.tensor_descriptor, place: gl.tuple, full: gl.shared_memory_descriptor, box: gl.shared_memory_descriptor
) -> None:
    tma_load(source, place, full, reinterpret(box, box.dtype, [1, 64, 64], BOX))


@gluon.jit
def gather_box(
    rows: gl.tensor, inside: gl.tensor, first: gl.tensor, WIDTH: gl.constexpr, box: gl.shared_memory_descriptor
) -> None:
    """The copy engine cannot gather, so each thread copies 16 bytes at a time. `rows` points to each row's start."""
    column = gl.multiple_of(first, 64) + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :]
    async_load(box, rows[:, None] + column, inside[:, None] & (column < WIDTH))


@gluon.jit
def report_gathers(full: gl.shared_memory_descriptor) -> None:
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def await_stage(ring: gl.tuple, step: gl.tensor) -> None:
    stage, parity = _slot(ring, step)
    mbarrier.wait(ring[3].index(stage), parity)


@gluon.jit
def release_stage(ring: gl.tuple, step: gl.tensor, when: gl.tensor) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[4].index(_slot(ring, step)[0]), pred=when)


@gluon.jit
def multiply(
    ring: gl.tuple, first: gl.tensor, steps: gl.tensor, initial: gl.tensor, HALF: gl.constexpr,
    LEFT_ROWS_ARE_DEPTH: gl.constexpr, RIGHT_ROWS_ARE_DEPTH: gl.constexpr, GATHERED: gl.constexpr,
) -> Any:  # fmt: skip
    """The sum over `steps` stages, as four boxes. One stage is multiplied while the one before it is released."""
    total = gl.full([64, 256], initial, gl.float32, TOTAL)
    for step in range(first, first + steps):
        left, right = left_box(ring, step, HALF), right_stage(ring, step)
        if LEFT_ROWS_ARE_DEPTH:
            left = left.permute([1, 0])
        right = reinterpret(right, right.dtype, [64, 256], _MATRIX) if RIGHT_ROWS_ARE_DEPTH else right.permute([1, 0])
        await_stage(ring, step)
        if GATHERED:
            hopper.fence_async_shared()  # threads wrote the left box, and the tensor cores read it by another path
        total = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(left, right, total, is_async=True)])
        release_stage(ring, step - 1, step > first)
    sides = halves(hopper.warpgroup_mma_wait(0, [total]))
    release_stage(ring, first + steps - 1, steps > 0)
    return halves(sides[0]) + halves(sides[1])


@gluon.jit
def halves(tile: gl.tensor) -> Any:
    """The first and last half of the columns. Each thread already holds its part of both."""
    return gl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute([0, 2, 1]))


@gluon.jit
def store_box(
    ring: gl.tuple, target: tma.tensor_descriptor, place: gl.tuple, values: gl.tensor, stored: gl.tensor,
    HALF: gl.constexpr, TRANSPOSED: gl.constexpr = False,
) -> gl.tensor:  # fmt: skip
    """A multiplier alternates between two boxes of results. `stored` counts its stores, and is returned one higher."""
    box = ring[2].index(2 * HALF + (stored & 1))
    tma.store_wait(1)
    barrier()
    box.store(values.to(box.dtype).permute([1, 0]) if TRANSPOSED else values.to(box.dtype))
    hopper.fence_async_shared()
    barrier()
    tma_store(target, place, reinterpret(box, box.dtype, [1, 64, 64], BOX))
    return stored + 1


@gluon.jit
def store_floats(
    ring: gl.tuple, target: tma.tensor_descriptor, place: gl.tuple, values: gl.tensor, stored: gl.tensor,
    adds: gl.tensor, HALF: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """As `store_box`, in fp32 and so in two halves. If `adds`, the copy engine adds them to what is there."""
    sides = halves(values)
    for side in gl.static_range(2):
        box, own = ring[2].index(2 * HALF + ((stored + side) & 1)), (place[0], place[1], place[2] + 32 * side)
        tma.store_wait(1)
        barrier()
        reinterpret(box, gl.float32, [64, 32], WORDS).store(sides[side])
        hopper.fence_async_shared()
        barrier()
        if adds:
            tma_add(target, own, reinterpret(box, gl.float32, [1, 64, 32], FLOAT_BOX))
        else:
            tma_store(target, own, reinterpret(box, gl.float32, [1, 64, 32], FLOAT_BOX))
    return stored + 2
