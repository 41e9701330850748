import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prefixflow.engine import Engine, EngineError, Sampling
from prefixflow.engine.models.loading import choose_device, choose_dtype, load_config
from tests.engine.devices import DEVICES
from tests.engine.oracle import generated


@pytest.fixture
def edited(tiny_model, tmp_path):
    """A copy of the tiny model with changes to its config."""

    def edit(**changes):
        folder = shutil.copytree(tiny_model, tmp_path / "model")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder

    return edit


@pytest.mark.parametrize("device", DEVICES)
def test_a_folder_loads_with_its_end_token(tiny_model, device):
    engine = Engine(tiny_model, device=device, dtype="float32", kv_memory=2**20)
    (done,) = engine.generate([[5, 6, 7]], Sampling(max_tokens=5))
    assert done.tokens == generated(AutoModelForCausalLM.from_pretrained(tiny_model), [5, 6, 7], 5)
    assert engine.end_tokens == {2}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lower_precisions_share_too(tiny_model, dtype, device):
    engine = Engine(tiny_model, device=device, dtype=dtype, kv_memory=2**20)
    completions = engine.generate([[5, 6, 7], [5, 6, 8]], Sampling(max_tokens=2))
    assert [(done.error, done.cached_tokens) for done in completions] == [(None, 0), (None, 2)]


@pytest.mark.parametrize(
    ("quantization", "named"), [({"quant_method": "homebrew"}, "homebrew"), ({"bits": 4}, "an unnamed method")]
)
def test_an_unknown_quantization_is_refused_from_the_config_alone(edited, quantization, named):
    with pytest.raises(EngineError, match=f"quantized with {named}"):
        load_config(edited(quantization_config=quantization), None)


@pytest.mark.skipif(find_spec("gptqmodel") is not None, reason="needs a machine without the GPTQ library")
def test_a_quantization_whose_library_is_missing_is_refused_by_name(edited):
    with pytest.raises(EngineError, match="quantized with gptq"):
        Engine(edited(quantization_config={"quant_method": "gptq", "bits": 4}))


def test_missing_tensors_are_never_filled_at_random(edited):
    with pytest.raises(EngineError, match=r"no weights for model\.layers\.2"):
        Engine(edited(num_hidden_layers=3))


def test_tensors_of_another_shape_are_refused(edited):
    with pytest.raises(EngineError, match="cannot load model"):
        Engine(edited(intermediate_size=64))


def test_a_name_that_is_found_nowhere_may_be_misspelled(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(EngineError, match=r"no such folder.*check its spelling"):
        load_config("owner/mispelled", None)


def test_a_config_with_a_value_of_the_wrong_type_is_refused(edited):
    with pytest.raises(EngineError, match="cannot load model"):
        load_config(edited(hidden_size="wide"), None)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("damage", ["removed", "cut off"])
def test_a_damaged_folder_is_refused(edited, name, damage):
    file = edited() / name
    if damage == "removed":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(EngineError, match="cannot load model"):
        Engine(file.parent)


@pytest.mark.parametrize("model_type", ["t5", "bart", "bert", "vit"])
def test_a_model_that_is_no_decoder_is_refused_from_the_config_alone(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(EngineError, match=f"{model_type}, which is not a decoder-only"):
        load_config(tmp_path, None)


@pytest.mark.parametrize(
    ("option", "value"),
    [("device", "tpu"), ("device", "cuda:first"), ("device", f"cuda:{torch.cuda.device_count()}"), ("dtype", "int3")],
)
def test_a_wrong_device_or_dtype_is_refused_by_name(tiny_model, option, value):
    with pytest.raises(EngineError, match=value):
        Engine(tiny_model, **{option: value})


@pytest.mark.parametrize(
    ("capability", "model_type", "asked", "dtype"),
    [
        ((7, 5), "llama", None, torch.float16),
        ((7, 5), "gemma2", None, torch.bfloat16),
        ((7, 5), "gemma3", "auto", torch.bfloat16),
        ((7, 0), "glm4", None, torch.bfloat16),
        ((7, 5), "gemma2", "float16", torch.float16),
        ((8, 0), "llama", None, torch.bfloat16),
    ],
)
def test_an_old_card_gets_float16_unless_the_model_overflows_in_it(capability, model_type, asked, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_dtype(asked, torch.device("cuda", 0), AutoConfig.for_model(model_type)) == dtype


def test_a_model_that_overflows_in_float16_is_refused_with_the_remedy(llama):
    llama.model.layers[0].mlp.down_proj.weight.data *= 5e4
    with pytest.raises(EngineError, match="overflows in float16: use --dtype bfloat16"):
        Engine(llama.half(), kv_memory=2**20)


def test_mps_is_accepted_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(EngineError, match="no such Apple GPU"):
        choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (device := choose_device("mps")) == torch.device("mps")
    assert choose_dtype(None, device) == torch.bfloat16


@pytest.mark.gpu
def test_choosing_the_device_and_dtype_takes_no_context_on_the_card():
    program = (
        "import benchmarks, torch; from prefixflow.engine.models.loading import choose_device, choose_dtype;"
        "choose_dtype(None, choose_device(None)); assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_folder_that_is_not_there_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(EngineError, match="there is no such folder"):
        load_config(tmp_path / "absent", None)
