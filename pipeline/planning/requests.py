"""Drafts to tokenized requests, a batch at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

from more_itertools import peekable

from prefixflow.pipeline.answers.decoding import Decoding, Limits
from prefixflow.pipeline.answers.labels import LabelFitter
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.job.sampling import hashed_seed
from prefixflow.pipeline.models.model import Model
from prefixflow.pipeline.planning.drafts import Draft
from prefixflow.pipeline.planning.row_state import Waiting
from prefixflow.pipeline.prompts.encoding import encode_shared, shared_tokens
from prefixflow.pipeline.records import TOKEN_BYTES, Answer, Packed, Request, packed
from prefixflow.pipeline.tables.rows import HELD_BYTES, Row
from prefixflow.pipeline.tasks.fitting.window import Window
from prefixflow.pipeline.tasks.prompt import Prompt
from prefixflow.pipeline.tasks.seeds import RowSeeds
from prefixflow.pipeline.tasks.task import RowTask, StandaloneTask
from prefixflow.pipeline.templates.template import to_json

_BATCH_REQUESTS = 16_384
_BATCH_CHARACTERS = 32 << 20
_COUNT_FIRST = 1 << 20
"""A prompt of more characters is counted, which takes little memory, before it is encoded."""
_MOST_COUNTED = 1_000_000
"""Tokens past the window at which counting stops."""
_WAYS_TO_FIT = (
    "For a job's document, set long_documents to map_reduce, retrieve or truncate; "
    "for messages, set long_conversations to recent or summarize."
)
_LOWER_THE_LIMIT = "Lower max_tokens, or pass --max-tokens."


class Encoder:
    def __init__(
        self, window: Window, tasks: Sequence[RowTask], seeds: RowSeeds, model: Model, *, fences: bool
    ) -> None:
        """`fences` counts each prompt's fixed tokens."""
        self._window, self._tasks, self._seeds = window, tasks, seeds
        self._model, self._fences = model, fences
        self._chat, self._labels = window.chat, LabelFitter(window.chat.tokenizer, window.chat.answer_ending)

    def batches(self, drafts: Iterable[Draft]) -> Iterator[list[Request | Answer]]:
        """Each draft as a request that is ready to run, or as the answer that refuses it or puts it off.

        The other cores tokenize a batch while this one hands on the last and drafts the next.
        """
        seeds = _Seeds(self._seeds)
        with ThreadPoolExecutor(1) as thread:
            begun = peekable((batch, thread.submit(self.tokens, _texts(batch))) for batch in self._batched(drafts))
            for batch, encoded in begun:
                begun.peek(None)
                yield list(self._records(batch, iter(encoded.result()), seeds))

    def _batched(self, drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
        batch: list[Draft] = []
        size = held = 0
        for draft in drafts:
            if isinstance(prompt := draft.prompt, Prompt):
                size += len(prompt.text)
                draft = self._counted(draft, prompt) if len(prompt.text) > _COUNT_FIRST else draft
            row = draft.row
            held += 0 if batch and batch[-1].row.index == row.index else row.size
            batch.append(draft)
            if len(batch) == _BATCH_REQUESTS or size >= _BATCH_CHARACTERS or held - row.size >= HELD_BYTES:
                yield batch
                batch, size, held = [], 0, 0
        if batch:
            yield batch

    def requests(self, drafts: Iterable[Draft]) -> Iterator[Request]:
        """Only those that can run."""
        return (record for batch in self.batches(drafts) for record in batch if isinstance(record, Request))

    def tokens(self, texts: list[str]) -> list[Packed]:
        prompts = encode_shared(self._chat.tokenizer, texts)
        return prompts if self._chat.has_template else list(map(self._started, prompts))

    @cached_property
    def openings(self) -> dict[RowTask, Packed]:
        """The job's own text with which each task's prompts begin."""
        return dict(zip(self._tasks, self.tokens([task.opening(self._chat) for task in self._tasks]), strict=True))

    def _started(self, tokens: Packed) -> Packed:
        start = packed(self._chat.tokenizer.start_tokens)
        return tokens if tokens.startswith(start) else start + tokens

    def _counted(self, draft: Draft, prompt: Prompt) -> Draft:
        window = self._window.size
        if (tokens := self._chat.tokenizer.count(prompt.text, most := window + _MOST_COUNTED)) > most:
            cause = f"the prompt has over {_MOST_COUNTED:,} tokens more than the window of {window:,}"
            return draft._replace(prompt=RowError("too_long", f"{cause}. {_WAYS_TO_FIT}"))
        try:
            _limits(prompt.decoding, tokens, window)
        except RowError as error:
            return draft._replace(prompt=error)
        return draft

    def _records(self, drafts: list[Draft], encoded: Iterator[Packed], seeds: "_Seeds") -> Iterator[Request | Answer]:
        for draft in drafts:
            origin, row, prompt = draft.origin, draft.row, draft.prompt
            try:
                if isinstance(prompt, RowError):
                    raise prompt
                if isinstance(prompt, Waiting):
                    yield Answer(*origin.origin(), is_waiting=True)
                else:
                    yield self._request(draft, prompt, next(encoded), seeds)
            except RowError as error:
                refused = Answer(*origin.origin(), error_code=error.code, error=origin.blame(row.place, error))
                yield replace(refused, truncated_tokens=0)

    def _request(self, draft: Draft, prompt: Prompt, tokens: Packed, seeds: "_Seeds") -> Request:
        tokens, decoding, limits = self._started(tokens) if prompt.is_raw else tokens, prompt.decoding, None
        if refusal := self._model.refusal(decoding, prompt.messages):
            raise RowError("unsupported_parameter", f"the model {self._model.name} {refusal}")
        if self._model.reads_messages:  # Its server makes the tokens of labels and thoughts.
            if decoding.labels:
                most = _limits(decoding, len(tokens) // TOKEN_BYTES, self._window.size).max_tokens
                limits = Limits(most, self._window.label_tokens(decoding.labels) + 1)
        elif decoding.thinking:
            decoding, limits = self._window.thoughts.fit(decoding, len(tokens) // TOKEN_BYTES)
        elif decoding.labels:
            tokens, decoding = self._labels.fit(prompt.text, tokens, decoding)
        elif (prompt.is_raw or self._chat.raw) and decoding.json_schema is None:
            decoding = decoding.continuing
        max_tokens, typical_tokens = limits or _limits(decoding, len(tokens) // TOKEN_BYTES, self._window.size)
        later = self.tokens(list(draft.followed_by)) if draft.followed_by and self._model.uses_branch_points else ()
        conversation = to_json([prompt.messages, prompt.tools]) if self._model.reads_messages else None
        return Request(
            *draft.origin.origin(),
            decoding=decoding.stored,
            max_tokens=max_tokens,
            typical_tokens=typical_tokens,
            seed=seeds.of(draft.task, draft.row, prompt),
            prompt=tokens,
            conversation=conversation,
            fixed_tokens=shared_tokens(tokens, self.openings[draft.task]) if self._fences else 0,
            hold=draft.hold,
            branch_points=[shared_tokens(tokens, each) for each in later] or None,
        )


def _texts(drafts: list[Draft]) -> list[str]:
    return [draft.prompt.text for draft in drafts if isinstance(draft.prompt, Prompt)]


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

    def __init__(self, rows: RowSeeds) -> None:
        self._rows, self._row = rows, -1
        self._repeats = Counter[tuple[int, int]]()

    def of(self, task: RowTask, row: Row, prompt: Prompt) -> int:
        """A row's requests must come one after the other."""
        given = prompt.decoding.seed
        if not prompt.decoding.temperature or (given is not None and isinstance(task, StandaloneTask)):
            return (given or 0) ^ prompt.choice
        if row.index != self._row:
            self._row, self._repeats = row.index, Counter()
        seed = self._rows.of(row, task.columns, given)
        repeats = self._repeats[draw := (seed ^ prompt.choice, hash(prompt.text))]
        self._repeats[draw] += 1
        return hashed_seed((draw[0], repeats)) if repeats else draw[0]
