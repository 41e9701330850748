import os
import re
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.estimate import Estimate, Trace, estimate
from benchmarks.gpu.isolation import Failure, Worker
from benchmarks.gpu.kernel import decode_step
from benchmarks.gpu.labelling import Labelling, covered
from benchmarks.gpu.report import Report
from benchmarks.gpu.row_flash import RowFlash
from benchmarks.gpu.suite import FULL, LONG_PREFIX, SHORT_PREFIX, Case
from benchmarks.gpu.trials import BASELINE, CONTENDERS, OURS
from benchmarks.shapes import make_workload
from prefixflow.engine.attention.backend import Scoring
from prefixflow.engine.attention.reference import ReferenceAttention
from prefixflow.engine.kv import LayerKV, LayerShape
from prefixflow.engine.measure.limits import Limits, Need
from prefixflow.engine.measure.llamas import LLAMA_8B


def test_the_tiny_mode_runs_every_contender(monkeypatch, capsys) -> None:
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    main(["--tiny"])
    text = capsys.readouterr().out
    assert "failed" not in text and "out of time" not in text
    assert all(f"  {name} " in text for name in CONTENDERS)
    assert text.count("extrapolated from") == len(CONTENDERS) - 1
    assert text.count("not measured") == 4
    assert 0 < float(re.search(r"busy ([\d.]+)%, ", text)[1]) < 100


def test_a_child_process_too_finds_the_engine_in_a_bare_clone() -> None:
    root = Path(__file__).parents[2]
    inner = "import importlib.util as i, os; print(os.path.realpath(i.find_spec('prefixflow.engine').origin))"
    code = f"import benchmarks, subprocess, sys; {inner}; subprocess.run([sys.executable, '-S', '-c', {inner!r}])"
    found = subprocess.check_output([sys.executable, "-S", "-E", "-c", code], cwd=root, text=True)
    assert found.splitlines() == [str((root / "engine" / "__init__.py").resolve())] * 2


def test_a_trial_that_raises_dies_or_hangs_costs_only_itself() -> None:
    with closing(Worker()) as worker:
        trials = [(partial(int, "x"), 30), (partial(os._exit, 1), 30), (partial(time.sleep, 30), 0.2), (int, 30)]
        raised, died, hung, last = [worker.attempt(trial, time.monotonic() + limit) for trial, limit in trials]
    assert "ValueError" in raised.cause and "exit status 1" in died.cause and "out of time" in hung.cause
    assert last == 0


@pytest.mark.parametrize("shape", ["3x4", "9x1,5x2,3x3"])
def test_flash_for_each_row_equals_the_reference(shape: str) -> None:
    (step, slots), cpu = decode_step(shape, 2), torch.device("cpu")
    kv, queries = LayerKV(LayerShape(2, 8, 8), slots, torch.float32, cpu), torch.randn(len(step.tokens), 6, 8)
    kv.keys.normal_()
    kv.values.normal_()
    expected = ReferenceAttention(step)(queries, kv, Scoring(0.3))
    torch.testing.assert_close(RowFlash(step, 3, cpu)(queries, kv, Scoring(0.3)), expected)


def test_the_call_for_a_card_fits_the_flash_operators_signature_and_shapes() -> None:
    (step, slots), meta = decode_step("9x1,3x5", 2), torch.device("meta")
    kv = LayerKV(LayerShape(2, 8, 8), slots, torch.bfloat16, meta)
    assert RowFlash(step, 3, meta)(kv.keys.new_empty(5, 6, 8), kv, Scoring(0.3)).shape == (5, 6, 8)


@pytest.mark.parametrize(
    ("rows", "shares_prefixes", "expected"), [(8, True, (14, 14)), (2, False, (26, 56)), (2, True, (18, 56))]
)
def test_extrapolation_brackets_the_whole(rows: int, shares_prefixes: bool, expected: tuple[int, int]) -> None:
    # 4 s of prefill and 2 steps of 1 s. The whole has 10 steps, and 24 tokens in its tree where two rows have 12.
    sample, whole = make_workload("8x1,2x8", 3, 50).take(list(range(rows))), make_workload("8x1,2x8", 11, 50)
    assert estimate(Trace(6, 1, ""), sample, whole, shares_prefixes=shares_prefixes)[:2] == expected


def test_work_that_overlaps_counts_once_and_gaps_do_not_count() -> None:
    assert covered([(8, 9), (0, 4), (1, 2), (3, 5), (8, 9)]) == 6


def test_targets_are_met_missed_or_not_measured() -> None:
    short, long = (Case(FULL, LLAMA_8B, shape) for shape in (SHORT_PREFIX, LONG_PREFIX))
    times = {
        (short, OURS): Estimate(2, 2, ""),
        (short, BASELINE): Estimate(3, 3, ""),
        (long, OURS): Estimate(4, 4, ""),
        (long, BASELINE): Failure("failed: out of memory"),
    }
    labelling = {Case(FULL, LLAMA_8B, FULL.labelled): Labelling(10, 8.5, 100, 300, "triton, graphs")}
    text = Report("card", Limits(10, 10), {}, {short: Need(16, 1), long: Need(16, 1)}, times, {}, labelling).as_text()
    verdicts = [line.split(": ")[1] for line in text.splitlines()[-4:]]
    assert verdicts == ["met (1.500)", "not measured", "missed (0.400)", "missed (0.850)"]
    assert "out of memory" in text
