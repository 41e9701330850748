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
from prefixflow.engine.decoding import native
from prefixflow.engine.decoding.decoder import History, Read
from prefixflow.engine.decoding.native import checked_native_picker, pick_natively
from prefixflow.engine.decoding.picking import pick
from prefixflow.engine.decoding.sampler import Sampler
from tests.engine.devices import ON_CARD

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
    histories = [History(np.int32(PROMPT), ANSWER) if sampling.penalizes else None for sampling in settings]
    return [Read(own, rng.getrandbits(64), history) for own, history in zip(settings, histories, strict=True)]


@pytest.fixture(params=["native", "cpu", ON_CARD])
def sampler(request):
    """Reads a copy of some logits, on its device and with its picker."""
    own = Sampler(pick_natively if request.param == "native" else pick)
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda logits, reads: own.read(logits.to(device, copy=True), reads).wait()[0]


@pytest.fixture
def picked(sampler):
    return lambda logits, reads: [reading.token for reading in sampler(logits.expand(len(reads), -1), reads)]


@pytest.mark.parametrize("sampling", SETTINGS)
def test_draws_follow_the_distribution_of_transformers_processors(sampling, picked):
    draws, logits = 4000, spread_logits()
    expected = expected_probabilities(logits, sampling)
    counts = torch.tensor(picked(logits, random_reads([sampling] * draws))).bincount(minlength=600)
    deviation = (draws * expected * (1 - expected)).sqrt()
    assert ((counts - draws * expected).abs() <= 4.5 * deviation + 0.5).all()


def test_a_pick_does_not_depend_on_the_other_rows(picked):
    logits, settings = spread_logits(), [*SETTINGS, Sampling(), Sampling(repetition_penalty=3.0)] * 10
    assert picked(logits, random_reads(settings)) == [picked(logits, [read])[0] for read in random_reads(settings)]


def test_ties_at_the_top_k_cut_do_not_make_a_pick_depend_on_the_other_rows(picked):
    logits = torch.tensor([1.0, 0.0, 0.0, 0.0, 0.0, 0.0, -3.0])
    reads = random_reads([Sampling(temperature=1.0, top_k=2, top_p=0.6)] * 50)
    neighbor = Read(Sampling(temperature=1.0))
    assert picked(logits, reads) == picked(logits, [*reads, neighbor])[:-1]


def test_penalties_apply_to_greedy_picks_too(picked):
    settings = [Sampling(), Sampling(frequency_penalty=0.2), Sampling(repetition_penalty=4.0)]
    assert picked(spread_logits(), random_reads(settings)) == [300, 0, 250]


def test_a_tiny_temperature_is_greedy(picked):
    assert set(picked(spread_logits(), random_reads([Sampling(temperature=1e-45)] * 20))) == {300}


def test_settings_beyond_float32_act_as_their_limits(picked):
    flat = Sampling(temperature=float("inf"), top_k=2, top_p=0.999)
    assert set(picked(spread_logits(), random_reads([flat] * 40))) == {0, 300}
    narrow, rewarding = Sampling(temperature=1.0, top_p=1e-60), Sampling(repetition_penalty=1e-40)
    assert picked(-spread_logits().abs() + 1.4, random_reads([narrow, rewarding])) == [150, 150]


def test_the_strongest_penalties_leave_the_logits_finite(picked):
    rewards = [{"repetition_penalty": 1e-40}, {"frequency_penalty": -1e300, "presence_penalty": -1e300}]
    settings = [Sampling(temperature=temperature, **reward) for reward in rewards for temperature in (0, 1e-45, 1)]
    assert set(picked(spread_logits().abs() + 100, random_reads(settings))) <= {*PROMPT, *ANSWER}


def test_scores_are_the_models_own_whatever_the_settings(sampler):
    logits = torch.randn(3, 600, generator=torch.Generator().manual_seed(0))
    expected = logits.log_softmax(-1)
    reads = [Read(SETTINGS[-1], 1, History(np.int32(PROMPT), ANSWER), scored=[300, 7]), Read(), Read(scored=[599])]
    first, second, third = (reading.logprobs for reading in sampler(logits, reads))
    assert [*first, *third] == pytest.approx(expected[[0, 0, 2], [300, 7, 599]].tolist(), abs=1e-5)
    assert not second


@pytest.mark.parametrize("sampling", [Sampling(), SETTINGS[-1]])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_only_the_row_with_broken_logits_is_flagged(sampling, value, sampler):
    logits = spread_logits().repeat(3, 1)
    logits[1, 7] = value
    assert [reading.token < 0 for reading in sampler(logits, random_reads([sampling] * 3))] == [False, True, False]


class Allowing:
    def __init__(self, tokens):
        self.tokens = tokens

    def masks(self, matchers):
        bits = np.zeros((len(matchers), 1024), bool)
        for row, matcher in enumerate(matchers):
            bits[row, matcher.tokens] = True
        return np.packbits(bits, axis=1, bitorder="little").view(np.int32)


def by_sorting(logits, read):
    """The pick after transformers' filters, which sort."""
    if read.matcher:
        allowed = [token for token in read.matcher.tokens if token < len(logits)]
        logits = torch.full_like(logits, -torch.inf).index_copy(0, torch.tensor(allowed), logits[allowed])
    probabilities = expected_probabilities(logits.double(), read.sampling).float()
    unfiltered = Read(Sampling(temperature=1.0), read.draw)
    return Sampler().read(probabilities.log()[None], [unfiltered]).wait()[0][0].token


@pytest.mark.parametrize("vocabulary", [551, 1024, 40_003])
@pytest.mark.parametrize("spread", [0.2, 1, 4])
def test_flat_and_peaked_rows_get_the_picks_that_sorting_gives(sampler, vocabulary, spread):
    rng, reads = random.Random(vocabulary), random_reads(SETTINGS * 3)
    logits = spread * torch.randn(len(reads), vocabulary, generator=torch.Generator().manual_seed(0))
    for read in reads[::4]:
        read.matcher = Allowing([0, *rng.sample(range(1024), rng.choice([3, 600]))])
    expected = [by_sorting(row, read) for row, read in zip(logits, reads, strict=True)]
    assert [reading.token for reading in sampler(logits, reads)] == expected


def test_picks_and_forced_tokens_are_counted_once_however_late_the_host_sees_them(sampler):
    sampling, logits = Sampling(frequency_penalty=1.0), torch.tensor([[2.6, 2.3, 1.0, 0.1]])
    for lag in (0, 1):
        answer, seen = [], []
        read = Read(sampling, history=History(np.int32([3]), seen))
        for step in range(9):
            if step == 4:
                seen[:] = answer = [*answer, 1, 1]
            expected = (logits[0] - torch.tensor(answer, dtype=torch.int64).bincount(minlength=4)).argmax()
            answer.append(sampler(logits, [read])[0].token)
            assert answer[-1] == expected
            seen[:] = answer[: len(answer) - lag]


def test_the_counts_of_answers_that_ended_make_room_for_others():
    own = Sampler()
    for _ in range(20):
        own.read(torch.zeros(3, 600), random_reads([Sampling(presence_penalty=1.0)] * 3))
    assert len(own._histories.counts) == 3


def test_a_kernel_that_picks_wrongly_is_given_up(monkeypatch, caplog):
    assert checked_native_picker() is pick_natively and not caplog.text
    monkeypatch.setattr(native, "pick_natively", lambda logits, choices: pick(-logits, choices))
    assert checked_native_picker() is pick and "differs" in caplog.text
