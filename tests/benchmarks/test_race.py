import json
from dataclasses import dataclass

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.contenders.contender import Run
from benchmarks.race import Race, run_race
from benchmarks.report import Report
from benchmarks.shapes import make_workload
from benchmarks.workload import Workload
from prefixflow.engine.measure.ceiling import Ceiling


@dataclass(eq=False)
class Scripted:
    """Reports the given times, the first for its warm-up, and answers with each prompt's last token."""

    name: str
    times: list[float]
    shares_prefixes: bool = True
    wrong_answers: int = 0

    def run(self, workload: Workload) -> Run:
        answers = [[-1] if i < self.wrong_answers else row.prompt[-1:] for i, row in enumerate(workload.rows)]
        return Run(self.times.pop(0), workload.prompt_tokens, answers)


@pytest.fixture(scope="module")
def race() -> Race:
    config = LlamaConfig(vocab_size=50, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    contenders = [
        Scripted("prefixflow", [99, 1, 2, 9]),
        Scripted("cache-off", [99, 5, 5, 5], shares_prefixes=False),
        Scripted("vllm-eager", [99, 8, 8, 8], wrong_answers=2),
        Scripted("vllm-compiled", [99, 3, 3, 3]),
    ]
    return run_race(LlamaForCausalLM(config), make_workload("8x1,2x8", 1, 50), contenders, repeats=3, sample_tokens=20)


def test_times_are_medians_without_the_warm_up(race: Race) -> None:
    assert (race.standings[0].seconds, race.standings[0].timed_seconds) == (2, [1, 2, 9])


def test_only_a_contender_that_shares_nothing_is_extrapolated(race: Race) -> None:
    assert [standing.extrapolated for standing in race.standings] == [False, True, False, False]
    sampled = race.standings[1]
    assert (sampled.timed_rows, sampled.seconds, sampled.ratio, sampled.computed_tokens) == (2, 20, 10, 80)


def test_answers_are_compared_row_for_row(race: Race) -> None:
    assert [standing.same_answers for standing in race.standings] == [1, 1, 0.75, 1]


def test_the_report_compares_with_the_better_vllm_and_labels_extrapolation(race: Race) -> None:
    report = Report("model", "hardware", {}, 3, Ceiling(race.flops, "kernel"), [race])
    assert "1.50 times the speed of vllm-compiled" in report.as_text()
    assert report.as_text().count("extrapolated from 2 of the rows") == 1
    (figures,) = json.loads(report.as_json())["races"]
    assert (figures["ratio_to_best_vllm"], figures["standings"][0]["share_of_ceiling"]) == (1.5, 0.5)
