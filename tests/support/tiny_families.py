"""Any family of transformers, built tiny from its default config, with other scales and epsilons than that has."""

import contextlib
import copy
import logging
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 3_000_000
IMAGE_TOKEN = 91
# By a pattern of the field's name. The first that fits has it, and only a field that holds a number is changed.
_FIELDS = {
    "num_hidden_layers|n_layers?|num_layers|depth|(en|de)coder_layers": 2,
    "vocab_size.*|.*_vocab_size": 96,
    "hidden_size|d_model|n_embd|embed_dim|embedding_size|word_embed_proj_dim|lru_width|out_hidden_size": 32,
    "hidden_size_per_layer_input|ssm_state_size|state_size|mamba_d_state|(q|kv|o)_lora_rank|laurel_rank": 8,
    ".*intermediate_size.*|.*ffn_(hidden_size|dim)|n_inner|d_ff|dff": 48,
    "num_attention_heads|n_heads?|num_heads|.*coder_attention_heads|attention_heads": 2,
    ".*num_key_value_heads|linear_num_.*heads|index_n_heads|num_kv_heads|num_global_key_value_heads": 2,
    "qk_(rope|nope)_head_dim|rotary_dim": 8,
    "mamba_(d_head|head_dim|headdim)": 16,
    "mamba_(n|num)_heads|n_mamba_heads": 4,
    "mamba_d_ssm": 64,
    ".*head_dim|head_size|kv_channels": 16,
    "(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    "num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    "(mamba_)?n_groups?|topk_group|first_k_dense_replace|o_groups": 1,
    "num_kv_shared_layers": 0,
    "(mamba_)?chunk_size": 4,
    "max_position_embeddings|n_positions|max_seq_len": 64,
    "(pad|bos|eos|sep|decoder_start)_token_id": 1,
    ".*(dropout|pdrop|layerdrop|jitter_noise).*": 0.0,
    "initializer_range|init_std": 0.15,
    ".*(norm|layer_norm)_eps(ilon)?": 0.02,
    "logit_scale|logits_scaling|lm_head_multiplier|output_multiplier": 0.6,
    "final_logit_softcapping|logits_soft_cap|output_logit_soft_cap": 1.5,
    "swiglu_limit": 0.7,
    "image_token_(id|index)": IMAGE_TOKEN,
    "(video|audio|bo[ia]|eo[ia]|(vision|image|video)_(start|end))_token_(id|index)": 93,
    "image_size": 8,
    "patch_size|num_global_layers": 2,
    "mm_tokens_per_image": 4,
    "projection_dim|projector_(in|out)put_dim|projector_hidden_size": 32,
}
# What the fields above would leave inconsistent, or would leave without a kind of layer that the family has.
_EXTRAS = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "nemotron": {"num_key_value_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"use_mem_rope": True},
    "gemma3n_text": {"intermediate_size": 48},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "mamba2": {"num_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}


def _shrunken(config, extras):
    """The fields that differ from the default config's."""
    fields, defaults, extras = {}, vars(config), _EXTRAS.get(config.model_type, {}) | extras
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig) and "model_type" not in extras.get(name, {}):
            fields[name] = type(value)(**_shrunken(value, extras.pop(name, {})))
        elif type(value) in (int, float):
            new = next((new for pattern, new in _FIELDS.items() if re.fullmatch(pattern, name)), None)
            fields |= {} if new is None or new == value else {name: float(new) if type(value) is float else new}
        elif name == "eos_token_id" and value:
            fields[name] = 1
        elif isinstance(value, list) and layers and len(value) == layers and not name.startswith("_"):
            kinds = list(dict.fromkeys(value))  # one layer of each of its first two kinds
            fields[name] = [kinds[0], kinds[min(1, len(kinds) - 1)]]
    if defaults.get("qk_rope_head_dim") and defaults.get("head_dim") == defaults["qk_rope_head_dim"]:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    fields.pop("qk_head_dim", None)  # the sum of two others
    return fields | copy.deepcopy(extras)


@contextlib.contextmanager
def quietly():
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def build(class_name, **extras):
    kind = getattr(transformers, class_name)
    default = kind.config_class()
    config = type(default)(**_shrunken(default, extras))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in kind(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # at its initial value, ignoring it would pass
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model
