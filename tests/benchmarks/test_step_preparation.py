from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import step_preparation
from prefixflow.engine.attention.tile_shapes import Kernel


def test_the_tiling_is_the_one_that_an_h100_gets(monkeypatch: pytest.MonkeyPatch) -> None:
    h100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: h100)
    # A device that no machine has, because the choice is cached.
    assert Kernel.choose(32, 8, 128, torch.bfloat16, torch.device("cuda", 99)).tiling == step_preparation.TILING


def test_every_phase_is_reported(monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> None:
    monkeypatch.setattr(step_preparation, "ROWS", 16)
    monkeypatch.setattr(step_preparation, "SHAPES", {"Small": "20x1,10x4,4x10"})
    monkeypatch.setattr(step_preparation, "TARGET_MS", 0)
    step_preparation.main()
    text = capsys.readouterr().out
    assert all(word in text for word in ("schedule", "plan", "pack", "commit", "deliver", ": missed"))
