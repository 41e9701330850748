import random

import pytest
import torch

from prefixflow.engine.attention import portable
from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.attention.portable import PortableAttention
from prefixflow.engine.attention.reference import ReferenceAttention
from prefixflow.engine.kv import LayerShape
from tests.engine.attention.trees import TOLERANCE, random_layer, random_step
from tests.engine.devices import DEVICES

SINKS = torch.tensor([-1.0, 0.5, 2.0, 4.0])
LAYERS = {
    "grouped heads": (LayerShape(2, 8, 8), Scoring(0.4)),
    "one KV head": (LayerShape(1, 8, 8), Scoring(0.4)),
    "a KV head each": (LayerShape(4, 8, 8), Scoring(0.4)),
    "window of one": (LayerShape(2, 8, 8), Scoring(0.4, window=1)),
    "window": (LayerShape(2, 8, 8), Scoring(0.4, window=37)),
    "chunks": (LayerShape(2, 8, 8), Scoring(0.4, window=37, is_chunked=True)),
    "soft cap": (LayerShape(2, 8, 8), Scoring(0.4, softcap=1.5)),
    "sinks": (LayerShape(2, 8, 8), Scoring(0.4, sinks=SINKS)),
    "narrow values": (LayerShape(2, 8, 4), Scoring(0.4)),
    "everything": (LayerShape(2, 8, 4), Scoring(0.4, window=9, softcap=1.5, sinks=SINKS)),
}


def assert_equals_reference(seed, layers, dtype, device):
    step, filled = random_step(random.Random(seed))
    attend = PortableAttention(step)
    for shape, scoring in layers:
        queries, kv = random_layer(step, filled, shape, dtype, device)
        sinks = None if scoring.sinks is None else scoring.sinks.to(device)
        on_device = Scoring(scoring.scale, scoring.window, scoring.softcap, sinks, scoring.is_chunked)
        expected = ReferenceAttention(step)(queries, kv, on_device)
        torch.testing.assert_close(attend(queries, kv, on_device), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_equals_the_reference_on_random_trees(layer, dtype, device):
    for trial in range(8 if dtype == torch.float32 else 2):
        assert_equals_reference(f"{layer} {dtype} {trial}", [LAYERS[layer]], dtype, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("flash", [{"cpu"}, set()], ids=["flash", "as on a card"])
def test_large_keys_lose_nothing_to_rounded_scores(flash, dtype, device, monkeypatch):
    monkeypatch.setattr(portable, "FLASH_DEVICES", flash)
    for seed in range(3):
        step, filled = random_step(random.Random(seed))
        queries, kv = random_layer(step, filled, LayerShape(2, 8, 8), dtype, device)
        kv.keys[..., 0] = 400
        queries[..., 0] *= 1 if dtype == torch.float32 else 100  # Scores beyond float16's largest number.
        expected = ReferenceAttention(step)(queries, kv, Scoring(0.4))
        outputs = PortableAttention(step)(queries, kv, Scoring(0.4))
        torch.testing.assert_close(outputs, expected, atol=max(2 * TOLERANCE[dtype], 1e-3), rtol=0)


def test_one_step_serves_layers_of_different_kinds():
    assert_equals_reference(0, LAYERS.values(), torch.float32, "cpu")


def test_blocks_too_large_for_one_call_are_tiled(monkeypatch):
    monkeypatch.setattr(portable, "_MAX_PAIRS", 200)
    for seed in range(5):
        assert_equals_reference(seed, [LAYERS["grouped heads"], LAYERS["window"]], torch.float32, "cpu")
