"""Settings that make a tiny model of each family, for `tests.tiny.build_model`."""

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
