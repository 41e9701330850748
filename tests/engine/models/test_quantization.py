"""Tiny quantized checkpoints give transformers' logits on the tree. A method without its library is skipped."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from prefixflow.engine import Engine, EngineError
from prefixflow.engine.models import quantization
from prefixflow.engine.models.loading import load_config
from prefixflow.engine.models.options import ModelOptions
from prefixflow.engine.models.weightless import find_footprint
from tests.engine.oracle import assert_matches_transformers
from tests.engine.workloads import least_computed, random_prompts
from tests.tiny import build_model

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
GROUP = 32


def rewrite(folder, settings, pack, ending="_proj.weight", family="llama", **sizes):
    """Save a model in which `pack` has replaced each weight with this ending, by tensors under their own endings."""
    build_model(family, **SIZES | sizes).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(ending)]:
        parts = pack(tensors.pop(name))
        tensors |= {name.removesuffix(".weight") + key: part.contiguous() for key, part in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def nibbles(*shape):
    """Random numbers of four bits, eight to a word. In any order they are a valid weight."""
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def scales(*shape):
    return 0.02 + 0.01 * torch.rand(shape)


def fp8(folder):
    def pack(weight):
        scale = scales(*(size // GROUP for size in weight.shape))
        return {".weight": (40 * weight).to(torch.float8_e4m3fn), ".weight_scale_inv": scale}

    rewrite(folder, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}, pack)


def mxfp4(folder):
    def pack(weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)}

    settings = {"quant_method": "mxfp4", "dequantize": True}
    rewrite(folder, settings, pack, "_proj", "gpt_oss", num_local_experts=4, num_experts_per_tok=2)


def compressed(folder, format, pack, **scheme):
    pytest.importorskip("compressed_tensors")
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    rewrite(folder, settings | {"format": format, "config_groups": {"all": {"targets": ["Linear"], **scheme}}}, pack)


def compressed_w4a16(folder):
    def pack(weight):
        rows, columns = weight.shape
        parts = {".weight_packed": nibbles(rows, columns // 8), ".weight_scale": scales(rows, columns // GROUP)}
        return parts | {".weight_shape": torch.tensor(weight.shape)}

    compressed(folder, "pack-quantized", pack, weights={"num_bits": 4, "strategy": "group", "group_size": GROUP})


def compressed_w8a8(folder):
    def pack(weight):
        scale = weight.abs().amax(1, keepdim=True) / 127
        return {".weight": (weight / scale).round().to(torch.int8), ".weight_scale": scale}

    inputs = {"num_bits": 8, "strategy": "token", "dynamic": True}
    compressed(folder, "int-quantized", pack, weights={"num_bits": 8, "strategy": "channel"}, input_activations=inputs)


def bitsandbytes(folder, **settings):
    pytest.importorskip("bitsandbytes")
    build_model(**SIZES).save_pretrained(plain := folder / "plain")
    asked = BitsAndBytesConfig(**settings)
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=asked, device_map="cpu").save_pretrained(folder)


def bitsandbytes_nf4(folder):
    bitsandbytes(folder, load_in_4bit=True, bnb_4bit_quant_type="nf4")


def bitsandbytes_int8(folder):
    bitsandbytes(folder, load_in_8bit=True)


def gptq(folder):
    def pack(weight):
        rows, columns = weight.shape
        zeros = torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32)
        parts = {".qweight": nibbles(columns // 8, rows), ".scales": scales(columns // GROUP, rows).half()}
        return parts | {".qzeros": zeros, ".g_idx": torch.arange(columns, dtype=torch.int32) // GROUP}

    pytest.importorskip("gptqmodel")
    rewrite(folder, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}, pack)


def awq(folder):
    def pack(weight):
        rows, columns = weight.shape
        zeros = torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32)
        parts = {".qweight": nibbles(columns, rows // 8), ".scales": scales(columns // GROUP, rows).half()}
        return parts | {".qzeros": zeros}

    pytest.importorskip("gptqmodel")
    rewrite(folder, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, pack)


EXACT, ROUNDED = 1e-4, 0.25
"""Where a layer rounds its inputs, a difference in their last bit can become a whole step."""
METHODS = {
    fp8: EXACT,
    mxfp4: EXACT,
    compressed_w4a16: EXACT,
    compressed_w8a8: ROUNDED,
    bitsandbytes_nf4: EXACT,
    bitsandbytes_int8: ROUNDED,
    gptq: ROUNDED,
    awq: ROUNDED,
}


@pytest.mark.parametrize("save", METHODS)
def test_a_quantized_checkpoint_shares_and_gives_transformers_logits(save, tmp_path):
    torch.manual_seed(0)
    save(tmp_path)
    own = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu")
    engine = Engine(tmp_path, device="cpu", kv_memory=2**22)
    prompts = random_prompts(random.Random(0), 6, vocabulary=96, longest_run=12)
    completions = assert_matches_transformers(engine, own, prompts, tolerance=METHODS[save])
    assert sum(done.computed_tokens for done in completions) == least_computed(prompts)
    found = find_footprint(load_config(tmp_path, None), ModelOptions(), own.device, torch.float32, None)
    assert (found.shares, found.forward) == (True, engine.forward)


@pytest.mark.parametrize(
    ("method", "packages"),
    [("gptq", "gptqmodel optimum"), ("awq", "gptqmodel"), ("compressed-tensors", "compressed-tensors")],
)
def test_missing_packages_are_named_in_one_command(method, packages, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "find_spec", {"accelerate": object()}.get)
    rewrite(tmp_path, {"quant_method": method, "bits": 4}, lambda weight: {".weight": weight})
    with pytest.raises(EngineError, match=f"quantized with {method}, which needs: pip install {packages}$"):
        Engine(tmp_path)
