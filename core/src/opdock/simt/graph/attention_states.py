"""How the attention kernels split a node's edges, and the partial results that high-degree nodes leave.

As in `node_kernels`, the sorted edges are cut into chunks of CHUNK, and those into bundles. A kernel runs twice: with
CHUNKS it leaves a state for each chunk that lies within one node, and after `merge_bundles` it finishes each node.

A tile is [DEPTH, PARTS, ROWS * HEADS, BLOCK]. A lane is one head of a node or chunk. It takes DEPTH edges at a time,
and its whole width as PARTS blocks. Threads divide the last two dimensions, so the first two lie in each thread's
registers. More parts mean fewer threads in a lane, which repeat its ids and exponentials and exchange its dot products.

A state is two numbers and two rows, `a` of A columns and `b` of B. With SOFTMAX the first number is a maximum, to whose
exponential the rest is relative. Otherwise all are sums. A width of 0 stands for a row that is not needed.
"""

import triton
import triton.language as tl

from opdock.simt.common.exponential import exp
from opdock.simt.graph.node_kernels import BUNDLE, whole_pieces

SIZES = ["tiles", "count", "owners", "others"]
_STATE_DEPTH = tl.constexpr(2)  # states that are loaded together
# Triton hands the threads that a row leaves over to the innermost other dimension, but before 3.7 to the outermost.
# The lanes must get them, so there they trade places with the steps. Only speed depends on it.
_STEP_AXIS = tl.constexpr(0 if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7) else 2)
_LANE_AXIS = tl.constexpr(2 - _STEP_AXIS.value)


def state_size(a: int, b: int) -> int:
    """In elements. Each part starts on a multiple of four, so that it is loaded as vectors."""
    return 4 + (a + 3) // 4 * 4 + (b + 3) // 4 * 4


@triton.jit
def _along(SIZE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE)[:, None, None, None] if AXIS == 0 else tl.arange(0, SIZE)[None, None, :, None]


@triton.jit
def own_lanes(tiles: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's row and head. All rows of some heads come before the next heads, so that those stay in the cache."""
    lane = _along(ROWS * HEADS, _LANE_AXIS)
    return tl.program_id(0) % tiles * ROWS + lane // HEADS, tl.program_id(0) // tiles * HEADS + lane % HEADS


@triton.jit
def _span(
    OFFSETS: tl.tensor, owner: tl.tensor, live: tl.tensor, count: tl.tensor, owners: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first and last node also take the edges whose owner is bad, so that every edge's results are written."""
    start = tl.minimum(tl.maximum(tl.load(OFFSETS + owner, live & (owner > 0), other=0), 0), count)
    end = tl.where(owner == owners - 1, count, tl.load(OFFSETS + 1 + owner, live, other=0))
    return start, tl.where(live, tl.minimum(tl.maximum(end, start), count), start)


@triton.jit
def _piece(
    TABLE: tl.tensor, OFFSETS: tl.tensor, piece: tl.tensor, live: tl.tensor, count: tl.tensor, owners: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The owner of the first of a piece's SIZE positions, whether it owns them all, and that position."""
    live = live & (piece < count // SIZE)
    start = tl.where(live, piece, 0) * SIZE
    owner = tl.minimum(tl.maximum(tl.load(TABLE + start, live, other=0), 0), owners - 1)
    return owner, live & (_span(OFFSETS, owner, live, count, owners)[1] >= start + SIZE), start


@triton.jit
def own_edges(
    TABLE: tl.tensor, OFFSETS: tl.tensor, row: tl.tensor, live: tl.tensor, count: tl.tensor, owners: tl.tensor,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each lane's owner, whether it is live, its first position, its edges, and the whole chunks among them."""
    if CHUNKS:
        owner, live, start = _piece(TABLE, OFFSETS, row, live, count, owners, CHUNK)
        degree, chunk, chunks = tl.where(live, CHUNK, 0), tl.zeros_like(row), tl.zeros_like(row)
    else:
        owner, live = row, live & (row < owners)
        start, end = _span(OFFSETS, owner, live, count, owners)
        chunk, chunks = whole_pieces(start, end, CHUNK)
        degree = end - start
    return owner, live, start, degree, chunk, chunks


@triton.jit
def skipping(place: tl.tensor, piece: tl.tensor, pieces: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`place`, or from the start of the whole pieces on, as far past their end."""
    return tl.where(place >= piece * SIZE, place + pieces * SIZE, place)


@triton.jit
def steps(DEPTH: tl.constexpr) -> tl.tensor:
    return _along(DEPTH, _STEP_AXIS)


@triton.jit
def columns(PARTS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PARTS)[None, :, None, None] * BLOCK + tl.arange(0, BLOCK)[None, None, None, :]


@triton.jit
def zero_rows(WIDTH: tl.constexpr, LANES: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A row of one column is a number for each lane, however wide the others are."""
    places = _along(LANES, _LANE_AXIS) + columns(PARTS if WIDTH > 1 else 1, BLOCK if WIDTH > 1 else 1)
    return tl.zeros(places.shape, tl.float32)


@triton.jit
def empty_state(
    SOFTMAX: tl.constexpr, A: tl.constexpr, B: tl.constexpr, LANES: tl.constexpr, PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    total = zero_rows(1, LANES, 1, 1)
    first = total - float("inf") if SOFTMAX else total
    return first, total, zero_rows(A, LANES, PARTS, BLOCK), zero_rows(B, LANES, PARTS, BLOCK)


@triton.jit
def over_steps(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms, _STEP_AXIS, keep_dims=True)


@triton.jit
def rescaling(top: tl.tensor, others: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest of some maxima, and the factor for the sums that were relative to each. A NaN spoils its factor."""
    largest = tl.maximum(top, tl.max(others, _STEP_AXIS, keep_dims=True))
    shift = tl.where(largest == float("-inf"), 0.0, largest)
    return largest, exp(top - shift), exp(others - shift)


@triton.jit
def _addresses(
    STATES: tl.tensor, slot: tl.tensor, head: tl.tensor, H: tl.constexpr, A: tl.constexpr, B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    state = STATES + (slot.to(tl.int64) * H + head) * (4 + (A + 3) // 4 * 4 + (B + 3) // 4 * 4)
    return state, state + 4, state + 4 + (A + 3) // 4 * 4


@triton.jit
def store_state(
    STATES: tl.tensor, first: tl.tensor, total: tl.tensor, a: tl.tensor, b: tl.tensor, slot: tl.tensor, head: tl.tensor,
    live: tl.tensor, H: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
) -> None:  # fmt: skip
    numbers, a_at, b_at = _addresses(STATES, slot, head, H, A, B)
    a_column, b_column = columns(a.shape[1], a.shape[3]), columns(b.shape[1], b.shape[3])
    tl.store(numbers, first, live)
    tl.store(numbers + 1, total, live)
    if A > 0:
        tl.store(a_at + a_column, a, live & (a_column < A))
    if B > 0:
        tl.store(b_at + b_column, b, live & (b_column < B))


@triton.jit
def _merged(
    first: tl.tensor, total: tl.tensor, a: tl.tensor, b: tl.tensor,
    firsts: tl.tensor, totals: tl.tensor, a_rows: tl.tensor, b_rows: tl.tensor, SOFTMAX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A state with others taken in, which lie along the steps."""
    if SOFTMAX:
        first, old, new = rescaling(first, firsts)
    else:
        first, old, new = first + over_steps(firsts), 1.0, 1.0
    total = total * old + over_steps(totals * new)
    return first, total, a * old + over_steps(a_rows * new), b * old + over_steps(b_rows * new)


@triton.jit
def with_states(
    STATES: tl.tensor, first: tl.tensor, total: tl.tensor, a: tl.tensor, b: tl.tensor, head: tl.tensor,
    chunk: tl.tensor, chunks: tl.tensor, count: tl.tensor,
    SOFTMAX: tl.constexpr, H: tl.constexpr, A: tl.constexpr, B: tl.constexpr, CHUNK: tl.constexpr,
    BUNDLED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A state with `chunks` chunks taken in: if BUNDLED, by way of the whole bundles among them.

    They are added up BUNDLE at a time, so that no sum is long enough to lose its later terms.
    """
    bundle, bundles = whole_pieces(chunk, chunk + chunks, BUNDLE)
    if not BUNDLED:
        bundles = tl.zeros_like(bundles)
    loose = chunks - bundles * BUNDLE
    a_column, b_column = columns(a.shape[1], a.shape[3]), columns(b.shape[1], b.shape[3])
    most, nothing = tl.max(loose + bundles), float("-inf") if SOFTMAX else 0.0
    for begun in range(0, most, BUNDLE):
        w, x, y, z = tl.zeros_like(first) + nothing, tl.zeros_like(total), tl.zeros_like(a), tl.zeros_like(b)
        for done in range(begun, tl.minimum(begun + BUNDLE, most), _STATE_DEPTH):
            step = done + steps(_STATE_DEPTH)
            slot, live = skipping(chunk + step, bundle, bundles, BUNDLE), step < loose + bundles
            slot = tl.where(step < loose, slot, count // CHUNK + bundle + step - loose)
            numbers, a_at, b_at = _addresses(STATES, slot, head, H, A, B)
            firsts, totals = tl.load(numbers, live, other=nothing), tl.load(numbers + 1, live, other=0.0)
            a_rows = tl.load(a_at + a_column, live & (a_column < A), other=0.0) if A > 0 else tl.zeros_like(a)
            b_rows = tl.load(b_at + b_column, live & (b_column < B), other=0.0) if B > 0 else tl.zeros_like(b)
            w, x, y, z = _merged(w, x, y, z, firsts, totals, a_rows, b_rows, SOFTMAX)
        first, total, a, b = _merged(first, total, a, b, w, x, y, z, SOFTMAX)
    return first, total, a, b


@triton.jit(do_not_specialize=SIZES)
def merge_bundles(
    TABLE: tl.tensor, OFFSETS: tl.tensor, STATES: tl.tensor,
    tiles: tl.tensor, count: tl.tensor, owners: tl.tensor, others: tl.tensor,
    SOFTMAX: tl.constexpr, H: tl.constexpr, A: tl.constexpr, B: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The bundles' states follow those of all the chunks."""
    bundle, head = own_lanes(tiles, ROWS, HEADS)
    _, live, _ = _piece(TABLE, OFFSETS, bundle, head < H, count, owners, CHUNK * BUNDLE)
    first, total, a, b = empty_state(SOFTMAX, A, B, ROWS * HEADS, PARTS, BLOCK)
    chunk, chunks = bundle * BUNDLE, tl.where(live, BUNDLE, 0)
    first, total, a, b = with_states(
        STATES, first, total, a, b, head, chunk, chunks, count, SOFTMAX, H, A, B, CHUNK, False
    )
    store_state(STATES, first, total, a, b, count // CHUNK + bundle, head, live, H, A, B)
