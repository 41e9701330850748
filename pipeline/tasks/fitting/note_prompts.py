"""What the model is asked of each chunk, and of the notes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.subschemas import subschemas
from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.prompts.layout import Parts, paragraphs
from prefixflow.pipeline.tasks.finding.dates import with_iso_dates
from prefixflow.pipeline.tasks.finding.numbers import without_separators
from prefixflow.pipeline.tasks.fitting.questions import Question, fields_of, question_of, wants_number
from prefixflow.pipeline.templates.template import Template, to_json

# The fixed words come before the task's prompt, so that all questions about a chunk share them.
_MAP = "Using only the text above, respond briefly to this: {{ prompt }}"
_OPENINGS = {"lookup": "Answer in a few words from the text above. ", "overview": ""}
"""In place of that. Told to use only the text, a small model copies it instead of summarizing it."""
_REDUCE = "These are notes on the parts of one long document, in order. Combine them to respond to this: {{ prompt }}"
_SUM_UP = "These are notes on one long document. Be brief, and use your own words. "
"""In place of that for a summary, for which a small model would string the notes together."""
_KEYS = "Answer with JSON that has these keys: "
_SHORT_NOTE, _NOTE = 64, 128


class NotePrompts:
    def __init__(self, settings: FittingSettings, answer: Decoding, sampling: Mapping[str, Any], place: str) -> None:
        self._map = Template(settings.map_prompt or _MAP, f"{place}.map_prompt")
        self._reduce = Template(settings.reduce_prompt or _REDUCE, f"{place}.reduce_prompt")
        self.templates = {self._map: ("prompt",), self._reduce: ("prompt", "notes")}
        """Each, with the variables that it gets beside the row's."""
        self._settings, self._answer = settings, answer
        self._sampling = {name: value for name, value in sampling.items() if name not in ("stop", "max_tokens")}
        self._is_text = answer.labels is None and answer.json_schema is None
        has_schema = answer.json_schema is not None and not answer.is_label_list
        self._schema = to_json(answer.json_schema) if has_schema else None
        self._fields, self._wants_number = ", ".join(fields_of(answer)), wants_number(answer)
        self._wants_date = any(part.get("format") == "date" for part in subschemas(answer.json_schema or {}))
        self.question = lru_cache(maxsize=256)(self._question)
        self.decoding = lru_cache(self._decoding)

    def for_chunk(self, parts: Parts, values: Mapping[str, Any], chunk: str) -> Parts:
        question = self.question(parts.prompt)
        if self._settings.map_prompt or question.kind not in _OPENINGS:
            prompt = self._map.render({**values, "prompt": parts.prompt})
        else:
            prompt = _OPENINGS[question.kind] + parts.prompt
        return self.as_note(replace(parts, document=chunk, prompt=prompt), question)

    def for_passage(self, parts: Parts, passage: str) -> Parts:
        """Asked as it stands, a small model copies the passage until its tokens run out, or a schema's `null`."""
        parts = replace(parts, document=passage)
        if parts.examples:
            return parts
        if self._fields and parts.guide:
            return replace(parts, guide=None, prompt=paragraphs(parts.prompt, _KEYS + self._fields))
        return replace(parts, prompt=_OPENINGS["lookup"] + parts.prompt) if self._is_text else parts

    def for_notes(self, parts: Parts, values: Mapping[str, Any], notes: str) -> Parts:
        """The notes stand where the document does, unless the template places them."""
        if self.question(parts.prompt).kind == "overview" and not self._settings.reduce_prompt:
            return replace(parts, document=notes, prompt=_SUM_UP + parts.prompt)
        prompt = self._reduce.render({**values, "prompt": parts.prompt, "notes": notes})
        return replace(parts, document=None if "notes" in self._reduce.names else notes, prompt=prompt)

    def as_note(self, parts: Parts, question: Question) -> Parts:
        """Without examples, and with the labels last, so that nothing of the task precedes the chunk.

        A model that is free to write and is shown a schema copies it, so a note's prompt has only its fields' names.
        """
        guide = parts.guide
        if self._schema:
            guide = f"Give: {self._fields}" if self._fields and len(question.queries) != 1 else None
        prompt, system = paragraphs(self._in_words(parts.prompt), guide), parts.system and self._in_words(parts.system)
        return replace(parts, system=system, guide=None, examples=(), prompt=prompt)

    def as_source(self, text: str) -> str:
        """What the answer is made from, with its numbers and dates spelled as the answer must spell them."""
        text = with_iso_dates(text) if self._wants_date else text
        return without_separators(text) if self._wants_number else text

    def searches(self, prompt: str) -> list[str]:
        """What to retrieve chunks for: the prompt, and each of several fields by itself."""
        fields = fields_of(self._answer)
        return [*fields, self._in_words(prompt)] if len(fields) > 1 else [prompt]

    def given(self, parts: Parts) -> str:
        """The task's own words, which a note may repeat."""
        return paragraphs(parts.prompt, self._fields if self._schema else parts.guide)

    def _in_words(self, text: str) -> str:
        return text.replace(self._schema, self._fields) if self._schema else text

    def _question(self, prompt: str) -> Question:
        question = question_of(self._in_words(prompt), self._answer)
        if self._settings.combines_all:
            return Question("overview" if question.kind == "overview" else "open")
        return Question("lookup", question.queries or (prompt,)) if self._settings.reduce == "best" else question

    def _decoding(self, window: int, kind: str) -> Decoding:
        """A note is free text, by default short enough for several to share a request."""
        like_answer = max(_SHORT_NOTE, (self._is_text and self._answer.max_tokens) or _NOTE)
        usual = _SHORT_NOTE if kind == "lookup" else like_answer
        return Decoding(max_tokens=self._settings.note_tokens or max(1, min(usual, window // 8)), **self._sampling)
