"""Picks and scores on the device, against arithmetic on the host."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from prefixflow.engine.decoding.choices import Picker
from prefixflow.engine.decoding.decoder import History, Masks, Read, Reading
from prefixflow.engine.decoding.native import pick_natively
from prefixflow.engine.decoding.picking import pick
from prefixflow.engine.decoding.sampler import Sampler
from prefixflow.engine.decoding.settings import Sampling
from prefixflow.engine.doctor.findings import Finding, Status, Subject
from prefixflow.engine.doctor.models import chosen
from prefixflow.engine.native.library import kernels

_VOCABULARY, _LIKELY, _DRAWS, _BATCH = 32_000, 12, 2048, 256
_DEVIATIONS = 5
_SCORE_TOLERANCE = 1e-4
_SAMPLED = {
    "temperature": Sampling(temperature=0.7),
    "top_k": Sampling(temperature=1, top_k=5),
    "top_p": Sampling(temperature=1, top_p=0.7),
}


class _OneOf:
    """A grammar of one token."""

    def __init__(self, *tokens: int) -> None:
        self._allowed = np.isin(np.arange(_VOCABULARY), tokens)

    def masks(self, matchers: Sequence[Self]) -> Masks:
        return np.packbits([each._allowed for each in matchers], axis=1, bitorder="little").view(np.int32)


def _picker(device: torch.device) -> Picker:
    """Another check says so if the CPU kernels cannot be built."""
    with suppress(OSError):
        if device.type == "cpu" and kernels():
            return pick_natively
    return pick


@torch.inference_mode()
def check_sampling(subject: Subject) -> Finding:
    (device, dtype), rng = chosen(subject), random.Random(0)
    likely = rng.sample(range(_VOCABULARY), _LIKELY)
    """From the likeliest down. Their logits are exact in 16 bits."""
    logits = torch.full((_VOCABULARY,), -20.0)
    logits[likely] = 3 - torch.arange(_LIKELY) / 4

    sampler = Sampler(_picker(device))

    def read(reads: list[Read]) -> list[Reading]:
        return sampler.read(logits.to(device, dtype).repeat(len(reads), 1), reads).wait()[0]

    penalized = Read(Sampling(presence_penalty=1), history=History(np.zeros(1, np.int32), likely[:1]))
    greedy, masked, second = read([Read(scored=likely), Read(matcher=_OneOf(likely[2], likely[-1])), penalized])
    score_error = (torch.tensor(greedy.logprobs) - logits.log_softmax(-1)[likely]).abs().max()
    holds = {
        "greedy picks": greedy.token == likely[0],
        "log-probabilities": bool(score_error <= _SCORE_TOLERANCE),
        "masks": masked.token == likely[2],
        "penalties": second.token == likely[1],
    }
    for name, sampling in _SAMPLED.items():
        batches = ([Read(sampling, rng.getrandbits(64)) for _ in range(_BATCH)] for _ in range(_DRAWS // _BATCH))
        holds[name] = _follow([reading.token for reads in batches for reading in read(reads)], logits, sampling)
    if wrong := [name for name, is_right in holds.items() if not is_right]:
        return Finding(Status.FAILED, [f"wrong: {', '.join(wrong)}"])
    return Finding(Status.OK, [", ".join(holds)])


def _follow(tokens: list[int], logits: torch.Tensor, sampling: Sampling) -> bool:
    """Whether each token was drawn about as often as transformers' filters would have it."""
    scores, unused = logits[None] / sampling.temperature, torch.LongTensor()
    for keep in (TopKLogitsWarper(sampling.top_k or _VOCABULARY), TopPLogitsWarper(sampling.top_p)):
        scores = keep(unused, scores)
    expected, counts = scores[0].softmax(-1), torch.tensor(tokens).bincount(minlength=_VOCABULARY)
    deviation = (len(tokens) * expected * (1 - expected)).sqrt()
    return bool(((counts - len(tokens) * expected).abs() <= _DEVIATIONS * deviation + 0.5).all())
