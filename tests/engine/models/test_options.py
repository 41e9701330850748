from importlib.util import find_spec

import pytest
from transformers import AutoModelForCausalLM

from prefixflow.engine import Engine, EngineError
from prefixflow.engine.models.config import context_window
from prefixflow.engine.models.loading import load_config
from prefixflow.engine.models.options import ModelOptions
from tests.engine.oracle import assert_matches_transformers
from tests.tiny import build_model, save_model

YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({"max_position_embeddings": 700}, 700),
        ({"rope_parameters": YARN}, 2048),
        ({"rope_parameters": YARN | {"original_max_position_embeddings": 256}}, 1024),
        ({"rope_parameters": YARN, "max_position_embeddings": 1500}, 1500),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 1024),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 1024),
        ({"rope_theta": 1e6}, 512),
    ],
)
def test_the_window_follows(tiny_model, options, window):
    assert context_window(load_config(tiny_model, None, ModelOptions(options))) == window


def test_scaling_keeps_the_models_own_base_frequency(tmp_path):
    save_model(tmp_path, window=32, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    whole = YARN | {"rope_theta": 77.0, "original_max_position_embeddings": 32}
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, rope_parameters=whole, max_position_embeddings=128)
    engine = Engine(tmp_path, model_options={"rope_parameters": YARN}, device="cpu", kv_memory=2**20)
    assert_matches_transformers(engine, expected, [list(range(100))])
    assert engine.forward == "fused"


def test_each_kind_of_layer_has_its_own_scaling(tmp_path):
    (own := build_model("gemma3_text").config).save_pretrained(tmp_path)
    config = load_config(tmp_path, None, ModelOptions({"rope_parameters": {"sliding_attention": YARN}}))
    assert (
        config.rope_parameters["sliding_attention"].items() >= (own.rope_parameters["sliding_attention"] | YARN).items()
    )
    assert context_window(config) == 2048


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"max_position_embedings": 9}, "Did you mean 'max_position_embeddings'"),
        ({"trust_remote": True}, "Did you mean 'trust_remote_code'"),
        ({"trust_remote_code": "false"}, "true or false"),
        ({"weights_only": False}, "unknown key 'weights_only'"),
        ({"max_position_embeddings": "long"}, "max_position_embeddings"),
        ({"rope_parameters": "yarn"}, "expected keys with values"),
        ({"rope_parameters": YARN | {"beta_fst": 8}}, "Did you mean 'beta_fast'"),
        ({"rope_parameters": {"rope_type": "yarm"}}, "unknown rope_type 'yarm'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ({"rope_parameters": {"factor": 2.0}}, "needs a 'rope_type'"),
        ({"rope_parameters": YARN | {"factor": "2x"}}, "a number from 1 up"),
        ({"quantization_config": {"quant_method": "homebrew"}}, "homebrew"),
        ({"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_typ": "nf4"}}, "mean 'bnb_4bit_quant_type'"),
        *(({key: "x"}, f"'{key}' cannot be") for key in ("dtype", "device_map", "revision", "attn_implementation")),
    ],
)
def test_a_wrong_option_is_refused_from_the_config_alone(tiny_model, options, fault):
    with pytest.raises(EngineError, match=f"model_options.*{fault}"):
        load_config(tiny_model, None, ModelOptions(options))


@pytest.mark.skipif(find_spec("bitsandbytes") is not None, reason="needs a machine without bitsandbytes")
def test_a_quantization_whose_library_is_missing_is_refused_by_name(tiny_model):
    with pytest.raises(EngineError, match=r"quantized with bitsandbytes.*install"):
        Engine(tiny_model, model_options={"quantization_config": {"load_in_4bit": True}})


@pytest.mark.parametrize(("stated", "window"), [(512, 2048), (3000, 3000)])
def test_a_yarn_factor_in_the_checkpoint_lengthens_the_window_too(tiny_model, tmp_path, stated, window):
    config = load_config(tiny_model, None)
    config.rope_parameters |= YARN | {"original_max_position_embeddings": 512}
    config.max_position_embeddings = stated
    config.save_pretrained(tmp_path)
    assert context_window(load_config(tmp_path, None)) == window
