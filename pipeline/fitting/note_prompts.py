"""What the model is asked of each chunk, and of the notes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.prompts.layout import Parts, paragraphs
from prefixflow.pipeline.prompts.template import Template

# The fixed words come before the task's prompt, so that all questions about a chunk share them.
_MAP = {
    "all": "Using only the text above, respond briefly to this: {{ prompt }}",
    "best": "Answer in a few words from the text above. {{ prompt }}",
}
_REDUCE = "These are notes on the parts of one long document, in order. Combine them to respond to this: {{ prompt }}"
_NOTE_TOKENS = {"all": 128, "best": 24}


class NotePrompts:
    def __init__(self, settings: FittingSettings, answer: Decoding, sampling: Mapping[str, Any], place: str) -> None:
        self._map = Template(settings.map_prompt or _MAP[settings.reduce], f"{place}.map_prompt")
        self._reduce = Template(settings.reduce_prompt or _REDUCE, f"{place}.reduce_prompt")
        self.templates = {self._map: ("prompt",), self._reduce: ("prompt", "notes")}
        """Each, with the variables that it gets beside the row's."""
        self._settings = settings
        self._sampling = {name: value for name, value in sampling.items() if name not in ("stop", "max_tokens")}
        is_like_answer = settings.reduce == "all" and answer.labels is None and answer.json_schema is None
        self._usual_tokens = (is_like_answer and answer.max_tokens) or _NOTE_TOKENS[settings.reduce]
        self._decodings: dict[int, Decoding] = {}

    def decoding(self, window: int) -> Decoding:
        """A note is free text, by default short enough for several to share a request."""
        if window not in self._decodings:
            tokens = self._settings.note_tokens or max(1, min(self._usual_tokens, window // 8))
            self._decodings[window] = Decoding(max_tokens=tokens, **self._sampling)
        return self._decodings[window]

    def for_chunk(self, parts: Parts, values: Mapping[str, Any], chunk: str) -> Parts:
        prompt = self._map.render({**values, "prompt": parts.prompt})
        return self.as_note(replace(parts, document=chunk, prompt=prompt))

    def for_notes(self, parts: Parts, values: Mapping[str, Any], notes: str) -> Parts:
        """The notes stand where the document does, unless the template places them."""
        prompt = self._reduce.render({**values, "prompt": parts.prompt, "notes": notes})
        return replace(parts, document=None if "notes" in self._reduce.names else notes, prompt=prompt)

    def as_note(self, parts: Parts) -> Parts:
        """Without examples, and with the labels or schema last, so that nothing of the task precedes the chunk."""
        return replace(parts, guide=None, examples=(), prompt=paragraphs(parts.prompt, parts.guide))
