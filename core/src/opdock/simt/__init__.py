"""Triton kernels for any warp-based GPU. Plugins register them; core never imports this package.

The kernels keep to the language of Triton 3.2. Their plans read `warp_size`, `cores` and `shared_memory` from the chip,
and `mixed_products` if it has that.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from opdock.plugin import Call, Chip, Kernel
from opdock.simt import graph, moe
from opdock.simt.common.launch import Launch, Profile
from opdock.simt.llm import cross_entropy, embedding, fused_linear_cross_entropy, glu, rms_norm, rope, tvd
from opdock.simt.moe import experts, grouped_mm
from opdock.simt.moe.products import OuterProduct, Products, RowProduct

__all__ = ["Launch", "OuterProduct", "Products", "RowProduct", "kernels"]


def kernels(
    launch: type[Launch] = Launch,
    products: Callable[[Chip], type[Products]] = lambda chip: Products,
    *,
    device_asserts: bool = False,
) -> dict[str, Kernel]:
    """Every kernel, by op name.

    `launch` is a subclass of Launch with a faster way to start kernels, and `products` gives for a chip a subclass of
    Products with faster matrix kernels. `device_asserts` says that a failed `tl.device_assert` stops the program. The
    kernels then check indices as they read them, which spares core's own launches for that.
    """

    def profile_of(chip: Chip) -> Profile:
        sizes = chip["warp_size"], chip["cores"], chip["shared_memory"]
        return Profile(*sizes, launch, bool(chip.get("mixed_products")), device_asserts)

    def on_chip(plan: Callable[[Call, Profile], Any]) -> Callable[[Call, Chip], Any]:
        return lambda call, chip: plan(call, profile_of(chip))

    def with_products(plan: Callable[[Call, Profile, type[Products]], Any]) -> Callable[[Call, Chip], Any]:
        return lambda call, chip: on_chip(lambda call, profile: plan(call, profile, products(chip)))(call, chip)

    plain = {**moe.KERNELS, **graph.KERNELS}
    table = {
        "llm.rms_norm": Kernel(on_chip(rms_norm.plan), rms_norm.rms_norm, rms_norm.rms_norm_backward),
        "llm.fused_add_rms_norm": Kernel(
            on_chip(rms_norm.plan), rms_norm.fused_add_rms_norm, rms_norm.fused_add_rms_norm_backward
        ),
        "llm.swiglu": Kernel(on_chip(glu.plan), glu.glu, glu.glu_backward),
        "llm.geglu": Kernel(on_chip(glu.plan), glu.glu, glu.glu_backward),
        "llm.rope": Kernel(on_chip(rope.plan), rope.rope, rope.rope_backward),
        "llm.llama4_rope": Kernel(on_chip(rope.plan), rope.llama4_rope, rope.llama4_rope_backward),
        "llm.qwen2vl_mrope": Kernel(on_chip(rope.plan), rope.qwen2vl_mrope, rope.rope_backward),
        "llm.embedding": Kernel(on_chip(embedding.plan), embedding.embedding, embedding.embedding_backward),
        "llm.tvd": Kernel(on_chip(tvd.plan), tvd.tvd, tvd.tvd_backward),
        "llm.cross_entropy": Kernel(
            on_chip(cross_entropy.plan), cross_entropy.cross_entropy, cross_entropy.cross_entropy_backward
        ),
        "llm.fused_linear_cross_entropy": Kernel(
            on_chip(fused_linear_cross_entropy.plan),
            fused_linear_cross_entropy.fused_linear_cross_entropy,
            fused_linear_cross_entropy.fused_linear_cross_entropy_backward,
        ),
        "moe.grouped_mm": Kernel(with_products(grouped_mm.plan), grouped_mm.grouped_mm, grouped_mm.grouped_mm_backward),
        "moe.experts": Kernel(with_products(experts.plan), experts.experts, experts.experts_backward),
        **{op: Kernel(on_chip(plan), forward, backward) for op, (plan, forward, backward) in plain.items()},
    }
    return {op: dataclasses.replace(kernel, checks_indices=device_asserts) for op, kernel in table.items()}
