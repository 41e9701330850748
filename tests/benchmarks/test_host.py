import os

import torch

from benchmarks import sampling
from benchmarks.host.__main__ import _line, _run
from prefixflow.engine.decoding.sampler import Sampler


def test_a_trial_answers_every_row_and_leaves_the_model_out(tiny_model):
    trial = _run([str(tiny_model), "7 labels", "2000"], os.environ)
    assert trial["seconds"] > 0 and trial["decode_tokens"] >= 20 and not trial["failed_rows"]


def test_the_verdict_names_a_miss_and_other_answers():
    before, fast, slow = ({"seconds": seconds, "answers": "a", "decode_tokens": 5} for seconds in (1.0, 0.3, 0.5))
    assert _line("JSON", [[before, fast]], 10).endswith("the same answers; at most 40%: met")
    assert _line("JSON", [[before, slow | {"answers": "b"}]], 10).endswith("OTHER ANSWERS; at most 40%: missed")


def test_each_way_of_sampling_is_timed():
    seconds = sampling.seconds_by_setting(torch.randn(3, 700), 20, Sampler(), steps=2)
    assert list(seconds) == ["greedy", "top_p", "penalties", "both"] and min(seconds.values()) > 0
