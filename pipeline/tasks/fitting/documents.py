"""One task's requests for one row, under its choice of `long_documents`."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.prompts.layout import Parts, paragraphs
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.tasks.finding.terms import is_english
from prefixflow.pipeline.tasks.fitting.evidence import Evidence
from prefixflow.pipeline.tasks.fitting.excerpts import retrieve, truncate, united
from prefixflow.pipeline.tasks.fitting.note_prompts import NotePrompts
from prefixflow.pipeline.tasks.fitting.notes import clipped, finished, joined, reduce_notes, span_of
from prefixflow.pipeline.tasks.fitting.questions import Question
from prefixflow.pipeline.tasks.fitting.window import JOIN_TOKENS, Claim, Window, key_of
from prefixflow.pipeline.tasks.prompt import Program, Prompt, Prompts


@dataclass(frozen=True, slots=True)
class DocumentFitter:
    parts: Parts
    values: Mapping[str, Any]
    """The row's template variables."""
    settings: FittingSettings
    prompts: NotePrompts
    window: Window
    final: Callable[[Parts], Prompt]
    """The prompt for the task's own kind of answer."""
    note: Callable[[Decoding, Parts], Prompt]

    def program(self) -> Program:
        strategy = self.settings.long_documents
        if strategy == "map_reduce" and not self.fits():
            yield from self._map_reduce()
        elif strategy == "retrieve" and not self.fits():
            yield self._retrieve
        # A document that is cut for one task is cut for all, so that it stays shared.
        elif strategy == "truncate" and (not self.fits() or self.window.is_cut(self._key)):
            yield self._truncate
        else:
            yield lambda: [self.final(self.parts)]

    def claims(self, reserved: int | None = None) -> Iterator[Claim]:
        """`reserved` is what earlier turns will be made to leave free, if they can be dropped."""
        if self.settings.long_documents == "error" or self.fits():
            return
        if reserved is None:
            yield self._key, self._own_room()
        elif self.window.count(self._document) > reserved - JOIN_TOKENS:
            freed = max(0, reserved - JOIN_TOKENS - self._room_in_answer())
            yield self._key, self._own_room() + freed

    @property
    def _document(self) -> str:
        return self.parts.document or ""

    @property
    def _key(self) -> bytes:
        return key_of(self.settings.long_documents, self._document)

    def fits(self) -> bool:
        whole, window = self.final(self.parts), self.window
        if window.surely_fits(whole):
            return True
        # A text that overflows by itself is counted once, not again inside each question's prompt.
        longest = max(window.count(text) for text in (self._document, self.parts.context or ""))
        return longest <= window.size + JOIN_TOKENS and window.fits(whole)

    def _own_room(self) -> int:
        if self.settings.long_documents == "map_reduce":
            return self.window.room(self._about_chunk(""))
        return self._room_in_answer()

    def _room_in_answer(self) -> int:
        context = None if self.settings.long_documents == "retrieve" else self.parts.context
        return self._room_in(replace(self.parts, context=context))

    def _room_in(self, parts: Parts) -> int:
        return self.window.room(self.final(replace(parts, document="")))

    def _shared_room(self) -> int:
        return self.window.shared_room(self._key, self._own_room())

    def _truncate(self) -> Iterator[Prompt]:
        text, dropped = truncate(self._document, self._shared_room(), self.settings.truncate_keep, self.window)
        yield self.final(replace(self.parts, document=text)).fitted("truncate", dropped)

    def _retrieve(self) -> Iterator[Prompt]:
        """If the context and the document are both long, each gets half of the room."""
        parts, window, dropped, queries = self.parts, self.window, 0, self.prompts.searches(self.parts.prompt)
        if parts.context:
            room = window.require(self._room_in(replace(parts, context="?")) - JOIN_TOKENS)
            room -= min(window.count(self._document), room // 2)
            if window.count(parts.context) > room:
                # Sized by the window alone, the context's chunks are the same for every row.
                context, dropped = retrieve(parts.context, queries, room, window.size // 2, self.settings, window)
                parts = replace(parts, context=context)
        if parts.document and window.count(parts.document) > (room := self._room_in(parts)):
            room, usual = window.require(room), self._shared_room()
            document, lost = retrieve(parts.document, queries, room, usual, self.settings, window)
            parts, dropped = replace(parts, document=document), dropped + lost
            for_fields = self.prompts.for_passage(parts, self.prompts.as_source(document))
            parts = for_fields if len(queries) > 1 and window.fits(self.final(for_fields)) else parts
        yield self.final(parts).fitted("retrieve", dropped)

    def _map_reduce(self) -> Program:
        last = yield from self._reduce(list(map(finished, (yield self._map))))
        while True:  # An answer ends the task. A run that an older release began may have more rounds of notes.
            yield last

    def _reduce(self, notes: list[Answer]) -> Generator[Prompts, list[Answer], Prompts]:
        """The request for the answer, or none if nothing was found."""
        question = self._question
        # The words of a question and its notes say nothing about a text in another language.
        if self.settings.reduce == "auto" and question.is_factual and not is_english(self._document):
            question = question._replace(kind="open")
        if question.kind == "lookup":
            return partial(self._answer_from_best, notes)
        passages = ""
        if question.queries:
            passages = self._passages(evidence := self._evidence(notes))
            if question.is_factual:
                texts = evidence.sound_notes(question.queries if question.kind == "facts" else ())
                notes = [replace(note, text=text) for note, text in zip(notes, texts, strict=True)]
                if not (passages or joined(notes)):
                    return lambda: ()
        is_done = partial(self._fit_the_answer, passages)
        notes = yield from reduce_notes(notes, self._combining, is_done, self.window)
        return partial(self._answer_from_all, notes, passages)

    @property
    def _question(self) -> Question:
        return self.prompts.question(self.parts.prompt)

    def _map(self) -> Iterator[Prompt]:
        # A row whose final request could not fit fails now, before its chunks are paid for.
        is_lookup = self._question.kind == "lookup"
        self.window.require(self.window.room(self._about_passage("") if is_lookup else self._about_notes("")))
        room = self._shared_room()
        budget = min(room, self.settings.chunk_tokens or room)
        for span in self.window.chunks(self._document, budget, self.settings.chunk_overlap):
            yield self._about_chunk(span.of(self._document)).about("map", span).fitted("map_reduce")

    def _evidence(self, notes: list[Answer]) -> Evidence:
        found = [(span_of(note), note.text or "") for note in notes]
        return Evidence(self._document, found, self.prompts.given(self.parts))

    def _answer_from_best(self, notes: list[Answer]) -> Iterator[Prompt]:
        """Nothing is asked if no passage concerns the question."""
        for passage in self._evidence(notes).passages(" ".join(self._question.queries))[:1]:
            text = self.prompts.as_source(passage.of(self._document).strip())
            text, lost = clipped(text, self.window.room(self._about_passage("")), self.window)
            yield self._about_passage(text).about("answer", passage).fitted("map_reduce", lost)

    def _passages(self, evidence: Evidence) -> str:
        """Each query's best, then each one's next, in up to half of the notes' room: small models miss facts."""
        ranks = zip_longest(*map(evidence.passages, self._question.queries))
        left, kept = self.window.room(self._about_notes("")) // 2, []
        for passage in dict.fromkeys(filter(None, chain.from_iterable(ranks))):
            if (tokens := self.window.count(passage.of(self._document)) + JOIN_TOKENS) <= left:
                left -= tokens
                kept.append(passage)
        return paragraphs(*(span.of(self._document).strip() for span in united(sorted(kept))))

    def _answer_from_all(self, notes: list[Answer], passages: str) -> Iterator[Prompt]:
        text, lost = self._material(notes, passages), 0
        if not self._fit_the_answer(passages, notes):
            text, lost = clipped(text, self.window.room(self._about_notes("")), self.window)
        yield self._about_notes(text).fitted("map_reduce", lost)

    def _fit_the_answer(self, passages: str, notes: list[Answer]) -> bool:
        return self.window.fits(self._about_notes(self._material(notes, passages)))

    def _material(self, notes: list[Answer], passages: str) -> str:
        return self.prompts.as_source(paragraphs(joined(notes), passages))

    def _about_chunk(self, chunk: str) -> Prompt:
        return self._for_note(self.prompts.for_chunk(self.parts, self.values, chunk))

    def _combining(self, notes: str) -> Prompt:
        return self._for_note(self.prompts.as_note(self._with_notes(notes), self._question))

    def _for_note(self, parts: Parts) -> Prompt:
        return self.note(self.prompts.decoding(self.window.size, self._question.kind), parts)

    def _about_passage(self, passage: str) -> Prompt:
        return self.final(self.prompts.for_passage(self.parts, passage))

    def _about_notes(self, notes: str) -> Prompt:
        return self.final(self._with_notes(notes))

    def _with_notes(self, notes: str) -> Parts:
        # A raw job's prompts are not escaped as a whole, and a note can copy a control token from its chunk.
        return self.prompts.for_notes(self.parts, self.values, self.window.chat.tokenizer.escape(notes))
