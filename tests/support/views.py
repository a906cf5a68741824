"""A Hypothesis strategy for fp32 tensors in awkward layouts."""

import torch
from hypothesis import strategies as st


@st.composite
def views(draw, shape, device, broadcast=True, whole=False):
    """Permuted, stepped, offset and broadcast along any dimension but the last. `whole` numbers sum exactly."""
    order = draw(st.permutations(range(len(shape))))
    steps = [
        draw(st.sampled_from([1, 1, 1, 2] + [0] * (broadcast and dim < len(shape) - 1))) for dim in range(len(shape))
    ]
    strides, span = [0] * len(shape), 1
    for dim in order:
        strides[dim] = span * steps[dim]
        span *= max(1, shape[dim] * steps[dim])
    offset, seed = draw(st.sampled_from([0, 0, 1, 4])), draw(st.integers(0, 99))
    memory = torch.randn(offset + span, generator=torch.Generator().manual_seed(seed)).to(device)
    return ((4 * memory).round() if whole else memory).as_strided(tuple(shape), strides, offset)
