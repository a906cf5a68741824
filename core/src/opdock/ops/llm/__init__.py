"""Transformer ops."""

from opdock.ops.llm.distance import tvd
from opdock.ops.llm.entropy import cross_entropy
from opdock.ops.llm.glu import geglu, swiglu
from opdock.ops.llm.linear_entropy import fused_linear_cross_entropy
from opdock.ops.llm.lookup import embedding
from opdock.ops.llm.norm import fused_add_rms_norm, rms_norm
from opdock.ops.llm.rotary import rope
from opdock.ops.llm.rotary_variants import llama4_rope, qwen2vl_mrope

__all__ = [
    "cross_entropy",
    "embedding",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "geglu",
    "llama4_rope",
    "qwen2vl_mrope",
    "rms_norm",
    "rope",
    "swiglu",
    "tvd",
]
