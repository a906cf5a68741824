"""Triton kernels for any warp-based GPU. Plugins register them; core never imports this package.

The kernels keep to the language of Triton 3.2. Their plans read `warp_size`, `cores` and `shared_memory` from the chip,
and `mixed_products` if it has that.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from opdock.plugin import Call, Chip, Kernel
from opdock.simt import distance, embedding, entropy, glu, graph, linear_entropy, moe, norm, rotary
from opdock.simt.launch import Launch, Profile
from opdock.simt.moe import experts, grouped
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
        "llm.rms_norm": Kernel(on_chip(norm.plan), norm.rms_norm, norm.rms_norm_backward),
        "llm.fused_add_rms_norm": Kernel(on_chip(norm.plan), norm.fused_add_rms_norm, norm.fused_add_rms_norm_backward),
        "llm.swiglu": Kernel(on_chip(glu.plan), glu.glu, glu.glu_backward),
        "llm.geglu": Kernel(on_chip(glu.plan), glu.glu, glu.glu_backward),
        "llm.rope": Kernel(on_chip(rotary.plan), rotary.rope, rotary.rope_backward),
        "llm.llama4_rope": Kernel(on_chip(rotary.plan), rotary.llama4_rope, rotary.llama4_rope_backward),
        "llm.qwen2vl_mrope": Kernel(on_chip(rotary.plan), rotary.qwen2vl_mrope, rotary.rope_backward),
        "llm.embedding": Kernel(on_chip(embedding.plan), embedding.embedding, embedding.embedding_backward),
        "llm.tvd": Kernel(on_chip(distance.plan), distance.tvd, distance.tvd_backward),
        "llm.cross_entropy": Kernel(on_chip(entropy.plan), entropy.cross_entropy, entropy.cross_entropy_backward),
        "llm.fused_linear_cross_entropy": Kernel(
            on_chip(linear_entropy.plan),
            linear_entropy.fused_linear_cross_entropy,
            linear_entropy.fused_linear_cross_entropy_backward,
        ),
        "moe.grouped_mm": Kernel(with_products(grouped.plan), grouped.grouped_mm, grouped.grouped_mm_backward),
        "moe.experts": Kernel(with_products(experts.plan), experts.experts, experts.experts_backward),
        **{op: Kernel(on_chip(plan), forward, backward) for op, (plan, forward, backward) in plain.items()},
    }
    return {op: dataclasses.replace(kernel, checks_indices=device_asserts) for op, kernel in table.items()}
