"""Drafts to tokenized requests, a batch at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from prefixflow.engine.tree import Tokens, common_length, tree_order
from prefixflow.pipeline.answers.decoding import Decoding, Limits
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.job.sampling import hashed_seed
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.prompts.encoding import encode_shared
from prefixflow.pipeline.records import Entry, Planned
from prefixflow.pipeline.tables.rows import Row
from prefixflow.pipeline.tasks.task import Ask, RowTask, StandaloneTask
from prefixflow.pipeline.run.checked_job import Workload

_BATCH_REQUESTS = 16_384
_BATCH_CHARACTERS = 16 << 20
_COUNT_FIRST = 1 << 20
"""A prompt of more characters is counted, which takes little memory, before it is encoded."""
_WAYS_TO_FIT = (
    "For a job's document, set long_documents to map_reduce, retrieve or truncate; "
    "for messages, set long_conversations to recent or summarize."
)
_LOWER_THE_LIMIT = "Lower max_tokens, or pass --max-tokens."


def plan_batches(workload: Workload, drafts: Iterable[Draft]) -> Iterator[list[Planned | Entry]]:
    """Each draft as a request that is ready to run, or as the entry that refuses it."""
    batch: list[Draft] = []
    size, seeds = 0, _Seeds(workload)
    for draft in drafts:
        if isinstance(draft.ask, Ask) and len(draft.ask.text) > _COUNT_FIRST:
            draft = _counted(workload, draft, draft.ask)
        batch.append(draft)
        size += len(draft.ask.text) if isinstance(draft.ask, Ask) else 0
        if len(batch) == _BATCH_REQUESTS or size >= _BATCH_CHARACTERS:
            yield _plan(workload, batch, seeds)
            batch, size = [], 0
    if batch:
        yield _plan(workload, batch, seeds)


def encode_prompts(workload: Workload, texts: list[str]) -> list[Tokens]:
    prompts = encode_shared(workload.chat.tokenizer, texts)
    return prompts if workload.chat.has_template else [_started(prompt, workload) for prompt in prompts]


def _started(prompt: Tokens, workload: Workload) -> Tokens:
    start = workload.chat.tokenizer.start_tokens
    return prompt if prompt[: len(start)].tolist() == start else np.concatenate([np.array(start, np.int32), prompt])


def fixed_openings(workload: Workload) -> dict[RowTask, Tokens]:
    texts = [task.opening(workload.chat) for task in workload.tasks]
    return dict(zip(workload.tasks, encode_prompts(workload, texts), strict=True))


def _counted(workload: Workload, draft: Draft, ask: Ask) -> Draft:
    try:
        _limits(ask.decoding, workload.chat.tokenizer.count(ask.text), workload.window.size)
    except RowError as error:
        return draft._replace(ask=error)
    return draft


def _plan(workload: Workload, drafts: list[Draft], seeds: "_Seeds") -> list[Planned | Entry]:
    prompts = iter(encode_prompts(workload, [draft.ask.text for draft in drafts if isinstance(draft.ask, Ask)]))
    records: list[Planned | Entry] = []
    fixed = fixed_openings(workload) if workload.privacy.is_needed else None
    for origin, task, row, ask, hold in drafts:
        if isinstance(ask, Waiting):
            records.append(Entry(**origin.origin()))
            continue
        try:
            if isinstance(ask, RowError):
                raise ask
            prompt, decoding = _started(next(prompts), workload) if ask.is_raw else next(prompts), ask.decoding
            limits = None
            if decoding.thinking:
                decoding, limits = workload.window.thoughts.fit(decoding, len(prompt))
            elif decoding.labels:
                prompt, decoding = workload.label_fitter.fit(ask.text, prompt, decoding)
            elif (ask.is_raw or workload.chat.raw) and decoding.json_schema is None:
                decoding = decoding.continuing
            max_tokens, typical_tokens = limits or _limits(decoding, len(prompt), workload.window.size)
            records.append(
                Planned(
                    **origin.origin(),
                    decoding=decoding.stored,
                    max_tokens=max_tokens,
                    typical_tokens=typical_tokens,
                    seed=seeds.of(task, row, ask),
                    prompt=tree_order(prompt),
                    fixed_tokens=common_length(prompt, fixed[task]) if fixed else 0,
                    hold=hold,
                )
            )
        except RowError as error:
            refused = Entry(**origin.origin(), error_code=error.code, error=origin.blame(row.place, error))
            refused.truncated_tokens = 0
            records.append(refused)
    return records


def _limits(decoding: Decoding, prompt_tokens: int, window: int) -> Limits:
    if prompt_tokens == 0:
        raise RowError("empty_prompt", "the prompt is empty")
    asked = decoding.max_tokens
    if prompt_tokens + (asked or 1) > window:
        answer = f"{'a label' if decoding.labels else 'max_tokens'} of {asked:,}" if asked else "an answer"
        raise RowError(
            "too_long",
            f"the prompt has {prompt_tokens:,} tokens; with {answer} that exceeds the window of {window:,}. "
            + (_WAYS_TO_FIT if decoding.labels or 2 * prompt_tokens > window else _LOWER_THE_LIMIT),
        )
    return decoding.limits(window - prompt_tokens)


class _Seeds:
    """A request's own seed keeps its meaning. Any other request draws by itself, even beside an equal one."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._row = workload, -1
        self._repeats = Counter[tuple[int, int]]()

    def of(self, task: RowTask, row: Row, ask: Ask) -> int:
        """A row's requests must come one after the other."""
        given = ask.decoding.seed
        if not ask.decoding.temperature or (given is not None and isinstance(task, StandaloneTask)):
            return (given or 0) ^ ask.choice
        if row.index != self._row:
            self._row, self._repeats = row.index, Counter()
        seed = self._workload.seeds.of(row, task.columns, self._workload.job.seed if given is None else given)
        repeats = self._repeats[draw := (seed ^ ask.choice, hash(ask.text))]
        self._repeats[draw] += 1
        return hashed_seed((draw[0], repeats)) if repeats else draw[0]
