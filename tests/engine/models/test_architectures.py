"""Every causal architecture of transformers shares, runs alone with a warning, or is refused by name.

It takes minutes, so it runs only if `ARCHITECTURES` is `all`, or model types with commas between. `-s` shows counts.
"""

import os
import random
import re
from collections import Counter
from contextlib import suppress

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from prefixflow.engine import Engine, EngineError
from prefixflow.engine.models.config import kv_elements_per_token
from prefixflow.engine.models.loading import auto_class, load_config
from tests.engine.oracle import assert_matches_transformers, own_logprobs
from tests.engine.workloads import least_computed
from tests.families import FAMILIES, WITH_TOWER, with_tower
from tests.tiny import SIZES, random_model

ASKED = os.environ.get("ARCHITECTURES", "")
MOST_WEIGHTS = 5_000_000
LAYERS = 4
SMALL = {
    r"vocab_size(_per_layer_input)?": 96,
    r"hidden_size|d_model|n_embd|embed_dim|embedding_size|word_embed_proj_dim|lru_width": 32,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|n_inner|dff|d_ff|dim_ff": 16,
    r"num_(hidden_)?layers|n_layers?|(de|en)coder_layers": LAYERS,
    r"(swa_)?num_(attention_|key_value_)?heads|n_heads?|(de|en)coder_attention_heads|linear_num.*heads": 4,
    r"(swa_|v_|swa_v_|qk_rope_|qk_nope_|linear_.*)?head_dim|rotary_dim|kv_channels|.*lora_rank": 8,
    r"hidden_size_per_layer_input|mamba_(n_heads|num_heads|d_head|head_dim)": 8,
    r"mamba_d_ssm": 64,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|mamba_d_state|(ssm_)?state_size": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace": 1,
    r"(num|n)_shared_experts|depth": 1,
    r"num_kv_shared_layers|pad_token_id": 0,
    r"sliding_window(_size)?|attention_chunk_size|(keep_|attention_)?window_size|local_attention": 6,
    r"index(er)?_topk|floor_scale": 8,
    r"use_sliding_window|is_decoder": True,
    r"use_mamba_kernels": False,
}
"""By the names that configs give them. Whatever depends on length is shorter than the prompts."""
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": 2 * ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
}


def shrunk(config, keeps_kinds):
    """Settings for a tiny twin. `keeps_kinds` gives it a layer of each kind, instead of the first few."""
    own = config.to_dict()
    settings = {key: small for key in own for names, small in SMALL.items() if re.fullmatch(names, key)}
    layers = own.get("num_hidden_layers")
    lists = {key: each for key, each in own.items() if isinstance(each, list) and len(each) == layers}
    if keeps_kinds and lists:
        kinds = [str([each[layer] for each in lists.values()]) for layer in range(layers)]
        kept = sorted(sorted(range(layers), key=lambda layer: kinds[layer] in kinds[:layer])[:LAYERS])
        settings |= {key: [each[layer] for layer in kept] for key, each in lists.items()}
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            settings[name] = shrunk(part, keeps_kinds) | ({"model_type": part.model_type} if part.model_type else {})
    return settings


def tiny_model_of(model_type):
    """None if no settings give a small model that transformers itself can run."""
    tries = [SIZES | FAMILIES[model_type]] if model_type in FAMILIES else []
    tries += [with_tower(model_type)] if model_type in WITH_TOWER else []
    with suppress(Exception):
        default, special = AutoConfig.for_model(model_type), SPECIAL.get(model_type, {})
        tries += [shrunk(default, keeps_kinds) | special for keeps_kinds in (True, False)]
        # Some families split a head between several rotary sections, or need it wider for another reason.
        tries += [each | {"head_dim": size} for size in (32, 128, 256) for each in tries[:1]]
    has_tower = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    for settings in tries:
        with suppress(Exception):
            config = AutoConfig.for_model(model_type, **settings)
            auto = AutoModelForImageTextToText if has_tower else auto_class(config)
            with torch.device("meta"):
                outline = auto.from_config(config)
            if sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers())) <= MOST_WEIGHTS:
                model = random_model(config, auto=auto)
                if (padding := getattr(model.get_input_embeddings(), "padding_idx", None)) is not None:
                    model.get_input_embeddings().weight.data[padding] = 0  # As some families set it when they load.
                if own_logprobs(model, range(3, 40)).isfinite().all():
                    return model
    return None


def outcome(model_type, folder, caplog):
    model = tiny_model_of(model_type)
    if model is None:
        return "not built tiny", ""
    model.save_pretrained(folder)
    try:
        engine = Engine(folder, device="cpu", kv_memory=2**22, step_tokens=32)
    except EngineError as error:
        assert model_type in str(error) or type(model).__name__ in str(error)
        return "refused", str(error)
    assert kv_elements_per_token(load_config(folder, None)) >= 0
    said = " ".join(record.getMessage() for record in caplog.records if record.name.startswith("prefixflow"))
    stem = random.Random(0).choices(range(3, 90), k=44)
    prompts = [stem[:30], [*stem[:19], *stem[30:]], [*stem[:3], 90]]
    completions = assert_matches_transformers(engine, model, prompts, max_tokens=3, tolerance=2e-3)
    computed = sum(done.computed_tokens for done in completions)
    if engine.attention == "transformers":
        assert "cannot share prefixes" in said
        assert computed == sum(map(len, prompts))
        return "runs alone", said
    assert computed == least_computed(prompts)
    return "shares", said


@pytest.mark.skipif(not ASKED, reason="set ARCHITECTURES=all")
def test_no_architecture_ends_in_a_traceback_or_a_wrong_answer(tmp_path, caplog):
    counts = Counter()
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if ASKED == "all" else ASKED.split(","):
        caplog.clear()
        try:
            verdict, reason = outcome(model_type, tmp_path / model_type, caplog)
        except Exception as error:
            verdict, reason = "FAILS", repr(error)
        counts[verdict] += 1
        print(f"{model_type}: {verdict}: {reason[:400]}", flush=True)
    print(dict(counts))
    assert not counts["FAILS"]
