import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from prefixflow.engine import Request, Sampling, running
from prefixflow.engine.decoding.decoder import Read, Reading
from prefixflow.engine.decoding.labels import LabelScores, LabelSearch, LabelTrie
from prefixflow.engine.decoding.text import TextDecoder
from prefixflow.engine.scheduler import Scheduler
from tests.engine.workloads import RandomFeeds, least_computed, random_labels, random_prompts
from tests.trials import trials

SEEDS = range(trials(20, 60))
END = 4


def pick_after(context):
    return (sum(context) + len(context)) % 5


def answer_to(prompt, decoder):
    answer = []
    while len(answer) < decoder.max_tokens and answer[-1:] != [END]:
        answer.append(pick_after(prompt + answer))
    return answer


def logprob_after(context, token):
    return -random.Random(repr((context, token))).expovariate(1)


def label_logprobs(prompt, labels):
    paths = [[*label, END] for label in labels]
    return [sum(logprob_after(prompt + path[:at], token) for at, token in enumerate(path)) for path in paths]


class EchoModel:
    """Stands in for a model: its "logits" are the tokens that a query attended to."""

    def __init__(self):
        self.forward_tokens = self.guesses = 0
        self._tokens, self._contexts = {}, {}

    def forward(self, batch, unseen):
        """`unseen` are the last step's readings, if the scheduler has not been given them."""
        step = batch.step
        self.guesses += (step.tokens < 0).sum()
        step = replace(step, tokens=np.array([unseen[~token].token if token < 0 else token for token in step.tokens]))
        self.forward_tokens += len(step.tokens)
        assert len(set(step.slots)) == len(step.slots)
        self._tokens.update(zip(step.slots.tolist(), step.tokens.tolist(), strict=True))
        paths = [self._visible_slots(step, row) for row in range(len(step.tokens))]
        for slot, path in zip(step.slots.tolist(), paths, strict=True):
            assert path[-1] == slot
            self._contexts[slot] = [self._tokens[seen] for seen in path]
        for path in paths:
            context = self._contexts[path[-1]]
            assert all(self._contexts[slot] == context[: at + 1] for at, slot in enumerate(path))
        contexts = [self._contexts[step.slots[row]] for row in step.logit_rows]
        scored = zip(*(column.tolist() for column in batch.scored or ()), strict=True)
        logprobs = np.array([logprob_after(contexts[row], token) for row, token in scored])
        return [Reading(pick_after(context), context) for context in contexts[: len(batch.reads)]], logprobs

    def _visible_slots(self, step, row):
        blocks, newest = step.blocks, step.positions[row]
        keys = sorted(
            (int(blocks.position[block]) + offset, int(blocks.slot[block]) + offset)
            for block in np.flatnonzero((blocks.first_query <= row) & (row < blocks.end_query))
            for offset in range(min(blocks.length[block], newest + 1 - blocks.position[block]))
        )
        assert [position for position, _ in keys] == list(range(newest + 1))
        return [slot for _, slot in keys]


def random_decoder(rng):
    if (kind := rng.random()) < 0.3:
        return RandomFeeds(rng, vocabulary=3, read=Read())
    if kind < 0.7:
        return rng.choice([LabelSearch, LabelScores])(LabelTrie(random_labels(rng, range(3)), [END]))
    return TextDecoder(Sampling(max_tokens=rng.randint(1, 8)), {END})


class Run:
    """Random decoders below a random tree, in a pool and with budgets that range from the least to plenty."""

    def __init__(self, seed, *, share=True, in_order=True, failure_rate=0.0, ahead=False, spare=(0, 30, 2000)):
        self._failure_rate, self.decode_tokens = failure_rate, 0
        self._rng = rng = random.Random(seed)
        self.prompts = random_prompts(rng, rng.randint(1, 16), vocabulary=3, longest_run=8)
        if in_order:
            self.prompts.sort()
        self.decoders = [random_decoder(rng) for _ in self.prompts]
        requests = [Request(id, np.int32(prompt), self.decoders[id]) for id, prompt in enumerate(self.prompts)]
        self.scheduler = scheduler = Scheduler(
            max(len(request.prompt) + request.decoder.room for request in requests) + rng.choice(spare),
            itertools.count(),
            share=share,
            max_tokens=rng.choice([1, 3, 10, 500]),
            max_reads=rng.choice([1, 3, 100]),
            depth=1 + ahead,
        )
        self.model, completions, in_flight = EchoModel(), [], None
        while requests or scheduler.waiting or scheduler.running:
            arrived = rng.randint(1, 16)
            scheduler.waiting += requests[:arrived]
            del requests[:arrived]
            current, in_flight = in_flight or self._launch(), None
            if current:
                batch, (readings, logprobs) = current
                if ahead:
                    in_flight = self._launch(readings)
                # Copied, so that a count that changes after its request has ended is noticed.
                completions += map(replace, scheduler.deliver(batch, readings, logprobs))
        self.completions = sorted(completions, key=lambda completion: completion.id)
        assert [completion.id for completion in self.completions] == list(range(len(self.prompts)))

    def _launch(self, unseen=None):
        scheduler = self.scheduler
        if (batch := scheduler.schedule()) is None:
            assert unseen is not None
            return None
        assert 0 < len(batch.step.tokens) <= scheduler.max_tokens
        assert len(batch.reads) <= len(batch.step.logit_rows) <= scheduler.max_reads
        if self._rng.random() < self._failure_rate:
            scheduler.max_tokens = max(1, len(batch.step.tokens) // 2)
            return None
        scheduler.commit(batch)
        self.decode_tokens += batch.decode_tokens
        return batch, self.model.forward(batch, unseen)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("options", [{}, {"share": False}, {"in_order": False}, {"failure_rate": 0.2}], ids=str)
def test_every_query_sees_exactly_its_own_path_and_every_token_is_counted_once(options, ahead):
    guesses = 0
    for seed in SEEDS:
        run = Run(seed, ahead=ahead, **options)
        guesses += run.model.guesses
        for prompt, decoder, completion in zip(run.prompts, run.decoders, run.completions, strict=True):
            assert completion.computed_tokens + completion.cached_tokens == len(prompt)
            if isinstance(decoder, TextDecoder):
                assert completion.tokens == answer_to(prompt, decoder)
                spare = ahead and len(completion.tokens) < decoder.max_tokens
                assert 0 <= completion.decode_tokens - (len(completion.tokens) - 1) <= spare
                continue
            if isinstance(decoder, LabelSearch):
                expected = dict(enumerate(label_logprobs(prompt, decoder._trie.labels)))
                best = max(expected, key=expected.get)
                scored = expected if isinstance(decoder, LabelScores) else {best: expected[best]}
                assert completion.label_logprobs == pytest.approx(scored)
                assert completion.tokens == [*decoder._trie.labels[best], END]
                assert completion.decode_tokens <= decoder.room
                continue
            assert decoder.readings
            assert all(reading.logprobs == path for path, reading in decoder.readings)
            assert 0 <= completion.decode_tokens - decoder.room <= ahead * decoder.broken_promises
            assert completion.decode_steps == len(decoder.rounds) - 1
        assert run.model.forward_tokens == sum(done.computed_tokens + done.decode_tokens for done in run.completions)
        assert run.decode_tokens == sum(done.decode_tokens for done in run.completions)
    assert bool(guesses) == ahead


@pytest.mark.parametrize(("options", "ahead"), [({}, True), ({"share": False}, False), ({"failure_rate": 0.05}, True)])
def test_answers_that_grow_wait_or_are_preempted_stay_the_same(options, ahead, monkeypatch):
    monkeypatch.setattr(running, "FIRST_ROOM", 1)
    preempted, unseat = [], running.Running.unseat
    monkeypatch.setattr(running.Running, "unseat", lambda row: (preempted.append(row), unseat(row)))
    for seed in range(trials(40, 150)):
        run = Run(seed, ahead=ahead, spare=(3, 10), **options)
        for prompt, decoder, completion in zip(run.prompts, run.decoders, run.completions, strict=True):
            assert completion.error is None
            assert completion.computed_tokens + sum(use.length for use in completion.uses) == len(prompt)
            if isinstance(decoder, TextDecoder):
                assert completion.tokens == answer_to(prompt, decoder)
            elif isinstance(decoder, LabelSearch):
                best = np.argmax(label_logprobs(prompt, decoder._trie.labels))
                assert completion.tokens == [*decoder._trie.labels[best], END]
            else:
                assert decoder.readings and all(reading.logprobs == path for path, reading in decoder.readings)
        assert run.model.forward_tokens == sum(done.computed_tokens + done.decode_tokens for done in run.completions)
        assert run.decode_tokens == sum(done.decode_tokens for done in run.completions)
        assert run.scheduler.tree.slots.capacity - run.scheduler.tree.slots.available <= max(map(len, run.prompts))
    assert len(preempted) > 10


def answer_lengths(lengths, limit, capacity):
    """Runs answers of these lengths. Gives their completions and each step's rows."""
    scheduler = Scheduler(capacity, itertools.count(), share=True, max_tokens=8192, max_reads=1000)
    for id, length in enumerate(lengths):
        decoder = TextDecoder(Sampling(max_tokens=limit), (), lambda answer, length=length: len(answer) == length)
        scheduler.waiting.append(Request(id, np.int32([id] * 40), decoder))
    completions, rows = [], []
    while batch := scheduler.schedule():
        scheduler.commit(batch)
        rows.append(len(batch.work.rows))
        completions += scheduler.deliver(batch, [Reading(7)] * len(batch.reads), np.empty(0))
    return sorted(completions, key=lambda done: done.id), rows


def search_all(labels, rows, capacity, logprob):
    """Gives the completions, and the most rows that ran at once."""
    scheduler = Scheduler(capacity, itertools.count(), share=True, max_tokens=8192, max_reads=1000)
    decoder = LabelSearch(LabelTrie(labels, [END]))
    scheduler.waiting += [Request(id, np.int32([id] * 10), decoder) for id in range(rows)]
    completions, most = [], 0
    while batch := scheduler.schedule():
        scheduler.commit(batch)
        most = max(most, len(scheduler.running))
        completions += scheduler.deliver(batch, [Reading(7)] * len(batch.reads), logprob(batch.scored.tokens))
    assert len(completions) == rows
    return completions, most


def test_ten_thousand_labels_do_not_shrink_the_batch():
    labels = list(itertools.product(range(10, 110), repeat=2))
    completions, most = search_all(labels, 100, 30_000, lambda tokens: np.where(np.isin(tokens, [42, END]), -0.1, -9))
    assert most == 100 and all(done.tokens == [42, 42, END] for done in completions)


@pytest.mark.parametrize(("capacity", "fits"), [(5000, True), (700, True), (500, False)])
def test_a_search_that_tries_every_label_grows_or_starts_over_and_fails_only_past_the_pool(capacity, fits):
    labels = [(token,) for token in range(10, 610)]
    completions, _ = search_all(
        labels, 3, capacity, lambda tokens: np.where(tokens == END, -50, -abs(tokens - 42.0) / 99)
    )
    for done in completions:
        assert done.tokens == [42, END] if fits else done.error.code == "kv_memory"


def test_a_high_limit_does_not_shrink_the_batch():
    lengths = [5 + id % 30 for id in range(100)]
    assert answer_lengths(lengths, 4096, 9000)[1] == answer_lengths(lengths, 257, 9000)[1]


def test_long_answers_in_a_full_pool_run_little_twice_and_only_what_cannot_fit_fails():
    lengths = [random.Random(id).choice([30, 100, 300, 900]) for id in range(60)]
    *fitting, endless = answer_lengths([*lengths, 4000], 4096, 3000)[0]
    assert [len(done.tokens) for done in fitting] == lengths
    assert sum(done.decode_tokens for done in fitting) < 1.5 * sum(lengths)
    assert (endless.error.code, endless.error.needed) == ("kv_memory", 3001)


def test_each_token_of_the_tree_is_computed_once_however_small_the_pool():
    for seed in range(trials(40, 150)):
        run = Run(seed, ahead=seed % 2)
        assert sum(done.computed_tokens for done in run.completions) == least_computed(run.prompts), seed


def test_nothing_is_reused_with_sharing_off():
    for seed in SEEDS:
        assert not any(done.cached_tokens or done.uses for done in Run(seed, share=False).completions)


@pytest.mark.parametrize("in_order", [True, False])
def test_uses_spell_out_the_cached_tokens(in_order):
    for seed in SEEDS:
        run = Run(seed, in_order=in_order)
        computed = {done.span: run.prompts[done.id][done.cached_tokens :] for done in run.completions}
        for done in run.completions:
            assert sum(use.length for use in done.uses) == done.cached_tokens
            read = [token for span, length in done.uses for token in computed[span][:length]]
            assert read == run.prompts[done.id][: done.cached_tokens]


def test_no_slot_leaks():
    for seed in SEEDS:
        scheduler = Run(seed, in_order=False, ahead=seed % 2).scheduler
        whole_pool = np.full(scheduler.tree.slots.capacity, 9, np.int32)
        scheduler.waiting.append(Request(0, whole_pool, TextDecoder(Sampling(max_tokens=1), ())))
        assert len(scheduler.schedule().step.tokens) > 0
        assert scheduler.tree.slots.available == 0


def test_a_waiting_request_starts_as_soon_as_another_ends():
    scheduler = Scheduler(100, itertools.count(), share=True, max_tokens=100, max_reads=2)
    for id, length in enumerate([1, 5, 1]):
        scheduler.waiting.append(Request(id, np.int32([id + 1] * 3), TextDecoder(Sampling(max_tokens=length), ())))
    batch = scheduler.schedule()
    scheduler.commit(batch)
    scheduler.deliver(batch, [Reading(7), Reading(8)], np.empty(0))
    assert scheduler.schedule().step.tokens.tolist() == [8, 3, 3, 3]


def test_a_decoding_row_shares_its_prefix_with_one_admitted_later():
    scheduler = Scheduler(100, itertools.count(), share=True, max_tokens=100, max_reads=2)
    for id in range(2):
        scheduler.waiting.append(Request(id, np.int32([1] * 20 + [id + 2]), TextDecoder(Sampling(max_tokens=9), ())))
        scheduler.commit(batch := scheduler.schedule())
        scheduler.deliver(batch, [Reading(7)] * len(batch.reads), np.empty(0))
    blocks = scheduler.schedule().step.blocks
    assert sorted(zip(blocks.end_query - blocks.first_query, blocks.length, strict=True)) == [(1, 2), (1, 3), (2, 20)]


def follow_through(seed, capacity, hold):
    """Documents with a question each, and some longer follow-ups that come a few steps after its answer."""
    rng, model, decoder = random.Random(seed), EchoModel(), TextDecoder(Sampling(max_tokens=3), {END})
    scheduler = Scheduler(capacity, itertools.count(), share=True, max_tokens=rng.choice([7, 500]), max_reads=100)
    prompts = {id: [0, 0, 10 + id, *rng.choices(range(3), k=17), 5] for id in range(12)}
    scheduler.waiting += [Request(id, np.int32(prompt), decoder, hold=hold) for id, prompt in prompts.items()]
    done, unanswered = {}, []
    while scheduler.waiting or scheduler.running or unanswered:
        if batch := scheduler.schedule():
            scheduler.commit(batch)
            ended = scheduler.deliver(batch, *model.forward(batch, None))
            done |= {completion.id: completion for completion in ended}
            unanswered += [completion.id for completion in ended if completion.id >= 0]
        assert batch or (unanswered and scheduler.is_stalled == bool(scheduler.waiting))
        while unanswered and (not batch or rng.random() < 0.2):
            parent, first = unanswered.pop(), -len(prompts)
            own = {first - index: prompts[parent][:-1] + [6 + index] * 12 for index in range(rng.randint(0, 3))}
            prompts |= own
            scheduler.admission.follow([Request(id, np.int32(prompt), decoder) for id, prompt in own.items()], [parent])
    assert {id: each.tokens for id, each in done.items()} == {id: answer_to(p, decoder) for id, p in prompts.items()}
    return [completion for completion in done.values() if completion.id < 0]


@pytest.mark.parametrize("capacity", [34, 60, 75, 2000])
def test_follow_ups_find_their_document_however_small_the_pool(capacity):
    for seed in SEEDS:
        assert {completion.cached_tokens for completion in follow_through(seed, capacity, hold=14)} == {20}, seed


def test_follow_ups_that_were_left_too_little_room_still_run():
    cached = [completion.cached_tokens for seed in SEEDS for completion in follow_through(seed, 45, hold=1)]
    assert min(cached) < 20 == max(cached)
