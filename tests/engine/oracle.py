"""Holds an engine to transformers' own forward pass, run alone and without a cache."""

import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from prefixflow.engine import Completion, Engine, Request
from prefixflow.engine.decoding.decoder import Answer, Feed, Read
from prefixflow.engine.kv import slot_bytes
from prefixflow.engine.models.stock import StockModel
from tests.engine.workloads import RandomFeeds, random_prompts

TOLERANCE = 1e-4


class Recorder:
    """A greedy decoder that keeps every row of logits, as log-probabilities."""

    def __init__(self, max_tokens: int, vocabulary: int) -> None:
        self.max_tokens, self.room = max_tokens, max_tokens - 1
        self.logprobs = []
        self._read = Read(scored=range(vocabulary))

    def decode(self, prompt):
        answer = []
        for _ in range(self.max_tokens):
            (reading,) = yield Feed(answer[-1:], [self._read])
            answer.append(reading.token)
            self.logprobs.append(reading.logprobs)
        return Answer(answer, "length")


def drain(engine: Engine, requests: Iterable[Request] = ()) -> list[Completion]:
    """Submit `requests` and step until the engine is idle. Completions come in the order of their ids."""
    engine.submit(requests)
    completions = []
    while engine.busy:
        completions += engine.step()
    return sorted(completions, key=lambda completion: completion.id)


@torch.inference_mode()
def own_logprobs(model, tokens: Sequence[int], last: int = 1) -> torch.Tensor:
    """The model's log-probabilities [last, vocabulary] after each of the last tokens."""
    ids = torch.tensor([tokens], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits[0, -last:].float().log_softmax(-1).cpu()


def generated(model, prompt: Sequence[int], max_tokens: int, **settings: object) -> list[int]:
    """The greedy answer of transformers' `generate`."""
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, **settings)
    return output[0, len(prompt) :].tolist()


def assert_matches_transformers(
    engine: Engine, model, prompts, max_tokens: int = 4, tolerance: float = TOLERANCE
) -> list[Completion]:
    """Decode all prompts together, and compare each row of logits and each greedy token."""
    recorders = [Recorder(max_tokens, model.config.get_text_config().vocab_size) for _ in prompts]
    completions = drain(engine, (Request(id, np.int32(prompt), recorders[id]) for id, prompt in enumerate(prompts)))
    for prompt, recorder, completion in zip(prompts, recorders, completions, strict=True):
        assert completion.error is None
        expected = own_logprobs(model, [*prompt, *completion.tokens[:-1]], max_tokens)
        torch.testing.assert_close(torch.tensor(recorder.logprobs), expected, atol=tolerance, rtol=0)
        assert (expected.amax(-1) - expected[range(max_tokens), completion.tokens] <= tolerance).all()
        assert completion.computed_tokens + completion.cached_tokens == len(prompt)
    return completions


@torch.inference_mode()
def kv_memory_for(model, slots: int) -> int:
    return slots * slot_bytes(StockModel(model).kv_shapes, model.dtype)


@contextmanager
def forward_counter(model) -> Iterator[list[int]]:
    """The number of tokens in each forward pass that reaches the model's embeddings, or that a graph replays."""
    counts = []
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    with hook, pytest.MonkeyPatch.context() as patch:
        if graphs := sys.modules.get("prefixflow.engine.runners.graphs"):
            patch.setattr(graphs.GraphRunner, "__call__", _counting_replays(graphs.GraphRunner.__call__, counts))
        yield counts


def _counting_replays(run, counts: list[int]):
    """A replay runs no Python, so no hook sees it."""

    def counted(runner, step, *arguments):
        passes, logits = len(counts), run(runner, step, *arguments)
        if len(counts) == passes:
            counts.append(len(step.tokens))
        return logits

    return counted


def assert_feeds_match_transformers(engine: Engine, model, seed: int, tolerance: float = TOLERANCE) -> None:
    """Run decoders that force tokens and break promises at random, and compare each row of logits that they read."""
    rng, vocabulary = random.Random(seed), model.config.vocab_size
    prompts = random_prompts(rng, 5, vocabulary=vocabulary, longest_run=10)
    decoders = [RandomFeeds(rng, vocabulary=vocabulary, read=Read(scored=range(vocabulary))) for _ in prompts]
    drain(engine, (Request(id, np.int32(prompt), decoders[id]) for id, prompt in enumerate(prompts)))
    for decoder in decoders:
        logprobs = torch.tensor([reading.logprobs for _, reading in decoder.readings])
        expected = torch.cat([own_logprobs(model, path) for path, _ in decoder.readings])
        torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)
