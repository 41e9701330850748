"""Settings that make a tiny model of each family, for `tests.tiny.build_model`."""

from tests.tiny import SIZES

_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_n_groups": 1}

RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "qwen3_5_text": _DELTA | {"head_dim": 32},
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "nemotron_h": {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2},
}

_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}

FAMILIES = RECURRENT | {
    "llama4_text": {"attention_chunk_size": 7, "no_rope_layers": [1, 0], "floor_scale": 5, "attn_scale": 0.5}
    | {"num_local_experts": 4, "intermediate_size_mlp": 48},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"head_dim": 32, "shared_expert_intermediate_size": 16},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 5},
    "gemma4_text": {"sliding_window": 6, "layer_types": 2 * _MIXED["layer_types"], "num_hidden_layers": 4}
    | {"global_head_dim": 16, "num_kv_shared_layers": 2, "pad_token_id": 0}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512},
    "gpt_oss": _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "phi3": {"partial_rotary_factor": 0.75},
    "glm4_moe": _ROUTED | {"use_qk_norm": True},
    "smollm3": {"no_rope_layers": [1, 0]},
    "deepseek_v3": _ROUTED
    | {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 6}
    | {"num_key_value_heads": 4},
}
"""Windows, chunks and the steps of scales are all far shorter than a test's prompts."""

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}

WITH_TOWER = {
    "llama4": (
        "llama4_text",
        _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "gemma3": ("gemma3_text", _TOWER),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "mistral3": ("ministral3", _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
}
"""For each kind of checkpoint: the family of its text model, and the settings of its vision tower."""


def with_tower(checkpoint, **text_settings):
    """The settings of a checkpoint's whole config."""
    text, tower = WITH_TOWER[checkpoint]
    settings = SIZES | FAMILIES[text] | {"model_type": text} | text_settings
    return {"text_config": settings, "vision_config": dict(tower), "tie_word_embeddings": False}
