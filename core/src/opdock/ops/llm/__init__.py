"""Transformer ops."""

from opdock.ops.llm.cross_entropy import cross_entropy
from opdock.ops.llm.embedding import embedding
from opdock.ops.llm.fused_linear_cross_entropy import fused_linear_cross_entropy
from opdock.ops.llm.fused_linear_distillation import fused_linear_distillation
from opdock.ops.llm.fused_linear_log_probs import fused_linear_log_probs
from opdock.ops.llm.gated_mlp import gated_mlp
from opdock.ops.llm.gated_rms_norm import gated_rms_norm
from opdock.ops.llm.glu import geglu, swiglu
from opdock.ops.llm.lora_linear import lora_linear
from opdock.ops.llm.multi_linear import multi_linear
from opdock.ops.llm.qk_norm_rope import qk_norm_rope
from opdock.ops.llm.rms_norm import fused_add_rms_norm, rms_norm
from opdock.ops.llm.rope import rope
from opdock.ops.llm.rope_variants import llama4_rope, qwen2vl_mrope
from opdock.ops.llm.tvd import tvd

__all__ = [
    "cross_entropy",
    "embedding",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "fused_linear_distillation",
    "fused_linear_log_probs",
    "gated_mlp",
    "gated_rms_norm",
    "geglu",
    "llama4_rope",
    "lora_linear",
    "multi_linear",
    "qk_norm_rope",
    "qwen2vl_mrope",
    "rms_norm",
    "rope",
    "swiglu",
    "tvd",
]
