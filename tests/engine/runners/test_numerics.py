"""16 bits lose no more than they do in transformers, and logits leave every runner in float32."""

import numpy as np
import pytest
import torch

from benchmarks.numerics import Sample, biased_qwen2, errors, narrowed, started
from prefixflow.engine import Engine, Sampling, precision
from prefixflow.engine.attention import portable
from prefixflow.engine.decoding.sampler import Sampler
from prefixflow.engine.runners.probe import TOLERANCE, Probe
from prefixflow.engine.runners.startup import Startup
from tests.engine.devices import DEVICES, KERNEL_DEVICES
from tests.engine.oracle import drain
from tests.tiny import build_model

TOKENS = np.random.default_rng(0).integers(96, size=160)
PATHS = [("cpu", "native"), ("cpu", "portable"), pytest.param("cuda", "portable", marks=pytest.mark.gpu)]
# Settings, and the path that each takes.
HEADS = {
    "llama": ({}, "fused"),
    "gemma2": ({"final_logit_softcapping": 2.0}, "stock"),
    "granite": ({"logits_scaling": 3.0}, "stock"),
    "phi": ({}, "stock"),
}


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(portable, "FLASH_DEVICES", set())
    with torch.no_grad():
        yield


def assert_never_rounded(logits):
    assert logits.dtype == torch.float32
    assert (logits.bfloat16().float() == logits).float().mean() < 0.05


def assert_as_near_as_transformers(attention, device, sample):
    exact = biased_qwen2(torch.device(device))
    model, expected = narrowed(exact, torch.bfloat16), sample.own_logits(exact)
    logits = sample.logits(started(model, attention).runner)
    assert_never_rounded(logits)
    assert errors(logits, expected).mean() <= 1.1 * errors(sample.own_logits(model), expected).mean()


@pytest.mark.parametrize(("device", "attention"), PATHS)
def test_large_key_biases_cost_no_more_than_in_transformers(device, attention):
    assert_as_near_as_transformers(attention, device, Sample(TOKENS, 64, 4, 24))


@pytest.mark.usefixtures("short_probe")
@pytest.mark.parametrize("device", KERNEL_DEVICES)
def test_nor_do_they_through_the_kernels(device):
    pytest.importorskip("triton")
    assert_as_near_as_transformers("triton", device, Sample(TOKENS, 16, 2, 9))


@pytest.mark.parametrize(("device", "attention"), PATHS)
@pytest.mark.parametrize("fuse", [True, False])
def test_a_model_whose_rounding_passes_the_tolerance_still_shares(fuse, device, attention, caplog):
    model = narrowed(biased_qwen2(torch.device(device)), torch.bfloat16)
    model.set_attn_implementation("eager")  # It rounds its scores.
    setup, probe = Startup(model, attention).set_up(fuse, 2**20, 64, 64), Probe(512, model.dtype)
    assert probe.error(setup.runner, probe.own_logits(model)) > TOLERANCE[model.dtype]
    assert setup.forward == ("fused" if fuse else "stock") and not caplog.text


@pytest.mark.parametrize(("device", "attention"), PATHS)
def test_a_fault_is_not_taken_for_rounding(device, attention, caplog):
    model = narrowed(biased_qwen2(torch.device(device)), torch.bfloat16)
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output / 2)
    assert Engine(model, kv_memory=2**20, attention=attention).forward == "stock"
    assert "The fused forward cannot run" in caplog.text


@pytest.mark.parametrize(("device", "attention"), PATHS)
@pytest.mark.parametrize("architecture", HEADS)
def test_logits_keep_their_bias_cap_and_scale_and_are_never_rounded(architecture, device, attention, monkeypatch):
    monkeypatch.setattr(precision, "_WIDENED_NUMBERS", 1000)
    settings, forward = HEADS[architecture]
    model, sample = narrowed(build_model(architecture, **settings), torch.bfloat16).to(device), Sample(TOKENS, 5, 2, 3)
    setup = Startup(model, attention).set_up(True, 2**20, 64, 64)
    assert setup.forward == forward
    assert_never_rounded(logits := sample.logits(setup.runner))
    expected = sample.own_logits(narrowed(model, torch.float32))
    assert (logits - expected).norm() < 0.03 * expected.norm()
    assert model(torch.tensor([[1]], device=device)).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("device", DEVICES)
def test_nor_are_those_of_a_model_that_cannot_share(device, monkeypatch):
    seen, read = [], Sampler.read

    def record(sampler, logits, reads):
        seen.append(logits.clone())
        return read(sampler, logits, reads)

    monkeypatch.setattr(Sampler, "read", record)
    engine = Engine(build_model("bloom").to(device, torch.bfloat16))
    drain(engine, [engine.request(0, [3, 4], Sampling(max_tokens=2))])
    assert engine.attention == "transformers"
    assert_never_rounded(torch.cat(seen))
