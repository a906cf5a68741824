"""Transformer ops."""

from opdock.ops.llm.glu import geglu, swiglu
from opdock.ops.llm.norm import fused_add_rms_norm, rms_norm
from opdock.ops.llm.rotary import rope

__all__ = ["fused_add_rms_norm", "geglu", "rms_norm", "rope", "swiglu"]
