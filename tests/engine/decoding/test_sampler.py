import random

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from prefixflow.engine import Sampling
from prefixflow.engine.decoding.decoder import Read
from prefixflow.engine.decoding.sampler import read_logits
from tests.engine.devices import DEVICES

PROMPT, ANSWER = [0, 50, 100, 150], [100, 300, 300, 550]
SETTINGS = [
    Sampling(temperature=1.0),
    Sampling(temperature=0.4),
    Sampling(temperature=2.0, top_k=4),
    Sampling(temperature=1.0, top_k=10_000),
    Sampling(temperature=1.0, top_p=0.7),
    Sampling(temperature=1.0, top_p=1e-6),
    Sampling(temperature=1.5, min_p=0.3),
    Sampling(temperature=1.0, repetition_penalty=2.0),
    Sampling(temperature=1.0, presence_penalty=0.7, frequency_penalty=0.5),
    Sampling(temperature=1.3, top_k=8, top_p=0.8, min_p=0.1, repetition_penalty=1.3, frequency_penalty=-0.2),
]


def spread_logits():
    """Twelve likely tokens, far apart in a vocabulary of 600."""
    logits = torch.full((600,), -60.0)
    logits[::50] = torch.tensor([1.5, -0.4, 1.2, 0.1, -1.0, 0.8, 1.7, -0.2, 0.5, 0.3, -0.7, 1.0])
    return logits


def expected_probabilities(logits, sampling):
    seen = torch.tensor([PROMPT + ANSWER])
    scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, logits[None])
    for token in set(ANSWER):
        scores[0, token] -= sampling.presence_penalty + sampling.frequency_penalty * ANSWER.count(token)
    filters = [
        TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k or len(logits)),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ]
    return LogitsProcessorList(filters)(seen, scores)[0].softmax(-1)


def random_reads(settings):
    rng = random.Random(0)
    return [Read(sampling, rng.getrandbits(64), np.int32(PROMPT), ANSWER) for sampling in settings]


def picked(logits, reads):
    return [reading.token for reading in read_logits(logits.repeat(len(reads), 1), reads)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling", SETTINGS)
def test_draws_follow_the_distribution_of_transformers_processors(sampling, device):
    draws, logits = 4000, spread_logits()
    expected = expected_probabilities(logits, sampling)
    counts = torch.tensor(picked(logits.to(device), random_reads([sampling] * draws))).bincount(minlength=600)
    deviation = (draws * expected * (1 - expected)).sqrt()
    assert ((counts - draws * expected).abs() <= 4.5 * deviation + 0.5).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_pick_does_not_depend_on_the_other_rows(device):
    logits = spread_logits().to(device)
    reads = random_reads([*SETTINGS, Sampling(), Sampling(repetition_penalty=3.0)] * 10)
    assert picked(logits, reads) == [picked(logits, [read])[0] for read in reads]


def test_ties_at_the_top_k_cut_do_not_make_a_pick_depend_on_the_other_rows():
    logits = torch.tensor([1.0, 0.0, 0.0, 0.0, 0.0, 0.0, -3.0])
    reads = random_reads([Sampling(temperature=1.0, top_k=2, top_p=0.6)] * 50)
    neighbor = Read(Sampling(temperature=1.0))
    assert picked(logits, reads) == picked(logits, [*reads, neighbor])[:-1]


def test_penalties_apply_to_greedy_picks_too():
    settings = [Sampling(), Sampling(frequency_penalty=0.2), Sampling(repetition_penalty=4.0)]
    assert picked(spread_logits(), random_reads(settings)) == [300, 0, 250]


def test_a_tiny_temperature_is_greedy():
    assert set(picked(spread_logits(), random_reads([Sampling(temperature=1e-45)] * 20))) == {300}


def test_scores_are_the_models_own_whatever_the_settings():
    logits = torch.randn(3, 600, generator=torch.Generator().manual_seed(0))
    expected = logits.log_softmax(-1)
    reads = [Read(SETTINGS[-1], 1, np.int32(PROMPT), ANSWER, scored=[300, 7]), Read(), Read(scored=[599])]
    first, second, third = (reading.logprobs for reading in read_logits(logits, reads))
    assert [*first, *third] == pytest.approx(expected[[0, 0, 2], [300, 7, 599]].tolist(), abs=1e-5)
    assert not second


@pytest.mark.parametrize("sampling", [Sampling(), SETTINGS[-1]])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_only_the_row_with_broken_logits_is_flagged(sampling, value):
    logits = spread_logits().repeat(3, 1)
    logits[1, 7] = value
    assert [reading.token < 0 for reading in read_logits(logits, random_reads([sampling] * 3))] == [False, True, False]
