"""Tiny transformers models with random weights."""

import copy

import torch
import transformers

from opdock.integrations.transformers import patch

DENSE = {
    "Llama": {},
    "Mistral": {},
    "Qwen2": {},
    "Qwen3": {"head_dim": 16},
    "Gemma2": {"head_dim": 16, "final_logit_softcapping": 1.5},  # low enough to matter
    "Phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}},
}
_OTHERS = {
    "Mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "Llama4": {
        "head_dim": 16,
        "intermediate_size_mlp": 72,
        "num_local_experts": 3,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
    },
    "Qwen2VL": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [2, 3, 3]}},
}


def _qwen2_vl(text):
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    tokens = {"image_token_id": 50, "vision_start_token_id": 51, "vision_end_token_id": 52, "video_token_id": 53}
    config = transformers.Qwen2VLConfig(text_config=text | {"vocab_size": 54}, vision_config=vision, **tokens)
    return transformers.Qwen2VLForConditionalGeneration(config)


def tiny(family="Llama", device="cpu", **overrides):
    sizes = {"hidden_size": 64, "intermediate_size": 88, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options = sizes | tokens | {"num_hidden_layers": 2, "initializer_range": 0.1}
    options |= copy.deepcopy((DENSE | _OTHERS).get(family, {})) | overrides
    if family == "Qwen2VL":
        model = _qwen2_vl(options)
    else:
        kind = getattr(transformers, f"{family}ForCausalLM")
        model = kind(kind.config_class(**options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:  # at their initial values, a norm that ignored its weight would pass
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device)


def stock_and_patched(family="Llama", device="cpu", *, fused_loss="auto", **overrides):
    stock = tiny(family, device, **overrides)
    patched = copy.deepcopy(stock)
    assert {entry.kind for entry in patch(patched, fused_loss=fused_loss).skipped} <= {"embedding"}
    return stock, patched


def some_ids(device="cpu"):
    return torch.randint(3, 50, (2, 11), generator=torch.Generator().manual_seed(1)).to(device)


def unfused(calls, gate="llm.swiglu"):
    """The recorded ops, with each that stands for several modules as the ops of those."""
    parts = {
        "llm.fused_add_rms_norm": ["llm.rms_norm"],
        "llm.qk_norm_rope": ["llm.rms_norm", "llm.rms_norm", "llm.rope"],
        "llm.gated_mlp": [gate],
        "llm.multi_linear": [],
        "moe.topk_softmax": [],
    }
    return [op for call in calls for op in parts.get(call.op, [call.op])]


def reported(report):
    """The op of each replaced module. Residual adds and routers are fused only where the kernels allow."""
    return [entry.op for entry in report.replaced if entry.kind not in ("residual add", "router")]
