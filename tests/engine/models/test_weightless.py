import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from prefixflow.engine import Engine
from prefixflow.engine.models.adapter import Adapter
from prefixflow.engine.models.loading import load_config, load_model
from prefixflow.engine.models.options import ModelOptions
from prefixflow.engine.models.weightless import find_footprint
from tests.families import FAMILIES, WITH_TOWER
from tests.tiny import SIZES, build_model, random_model

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("family", "numbers"),
    # Gemma 4's last two layers read the KV of its first two, of which one has heads of twice the size.
    [("gemma4_text", 2 * 16 + 2 * 32), ("llama4_text", 2 * 2 * 16), ("gpt_oss", 2 * 2 * 16)],
)
def test_kv_has_each_layers_own_shape_once(family, numbers):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    found = find_footprint(config, ModelOptions(), CPU, torch.bfloat16, None)
    assert (found.shares, found.kv_bytes_per_token) == (True, 2 * numbers)


def test_a_vision_tower_takes_no_memory(tmp_path):
    family, tower = WITH_TOWER["mistral3"]
    text = SIZES | FAMILIES[family] | {"model_type": family}
    random_model(AutoConfig.for_model("mistral3", text_config=text, vision_config=tower)).save_pretrained(tmp_path)
    found = find_footprint(load_config(tmp_path, None), ModelOptions(), CPU, torch.float32, None)
    assert (found.shares, found.weight_bytes) == (True, 4 * load_model(tmp_path, None, CPU, None).num_parameters())


@pytest.mark.parametrize(("dtype", "forward"), [("float32", "fused"), ("bfloat16", "stock")])
def test_only_an_adapter_that_merges_keeps_the_fused_forward(tiny_model, tmp_path, dtype, forward):
    get_peft_model(build_model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    config, adapter = load_config(tiny_model, None), Adapter.find(tmp_path, None)
    found = find_footprint(config, ModelOptions(), CPU, getattr(torch, dtype), adapter)
    engine = Engine(tiny_model, adapter=tmp_path, device="cpu", dtype=dtype, kv_memory=2**20)
    assert (found.shares, found.forward, engine.forward) == (True, forward, forward)
