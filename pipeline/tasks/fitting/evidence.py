"""Finds the passages of a document to answer from, with the help of the notes on its chunks.

Small models answer for every chunk, whether it has the answer or not, and their own confidence does not tell which. An
invented note has words that its chunk lacks, or words from a place that has nothing to do with the question.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prefixflow.pipeline.tasks.finding.terms import terms
from prefixflow.pipeline.tasks.fitting.chunks import Span, sentences
from prefixflow.pipeline.tasks.fitting.support import bears_out, is_refusal, subject_of

_RELEVANT = 0.35
"""The share of the question's weight that a passage must have, if a note points to it."""
_RELEVANT_ALONE = 0.6
"""And if none does."""
_NOTE_WEIGHT = 0.5
_NEARLY_BEST = 0.8
_PASSAGE_SENTENCES = 2


class Evidence:
    def __init__(self, document: str, notes: Sequence[tuple[Span, str]], prompt: str) -> None:
        """`notes` has each chunk and its note."""
        self._chunks = [chunk for chunk, _ in notes]
        self._held = [_borne_out(note, chunk.of(document), prompt) for chunk, note in notes]
        self._claims = [subject_of("".join(held)) - subject_of(prompt) for held in self._held]
        self._refusals = [is_refusal(note, chunk.of(document)) for chunk, note in notes]
        self._sentences = [
            [(sentence, set(terms(sentence.of(document)))) for sentence in sentences(document, chunk)]
            for chunk, _ in notes
        ]
        self._with_term = Counter(term for own in self._sentences for _, found in own for term in found)
        self._count = sum(map(len, self._sentences))

    def passages(self, question: str) -> list[Span]:
        """The sentences that concern the question and bear out their chunk's note: the best, then any nearly as good.

        A note such as a bare yes quotes nothing, so only the question can place it.
        """
        asked, scored = subject_of(question), []
        # A model that says where the answer is not can be believed about where it is, in whatever words.
        least = 0 if not asked or 2 * sum(self._refusals) >= len(self._refusals) else _RELEVANT
        for chunk, claim in enumerate(self._claims):
            own = []
            for passage, here in () if self._refusals[chunk] and not claim else self._runs(chunk):
                relevance, support = self._share(asked, here), self._share(claim, here)
                if relevance >= (least if support else _RELEVANT_ALONE):
                    own.append((relevance + _NOTE_WEIGHT * support, passage))
            scored += sorted(own, key=lambda each: -each[0])[:1]
        scored.sort(key=lambda each: -each[0])
        return [passage for score, passage in scored if score >= _NEARLY_BEST * scored[0][0]]

    def sound_notes(self, questions: Sequence[str]) -> list[str]:
        """Each note's sentences that its chunk bears out, less those on a question that another chunk answers.

        Those stay if the model ever says that an answer is missing, for then it does not answer blindly.
        """
        found = [] if any(self._refusals) else [(subject_of(each), self.passages(each)) for each in questions]
        notes = []
        for chunk, held in zip(self._chunks, self._held, strict=True):
            elsewhere = [asked for asked, at in found if at and not any(chunk.start <= p.start < chunk.end for p in at)]
            notes.append(
                "".join(each for each in held if all(len(subject_of(each) & asked) < 2 for asked in elsewhere))
            )
        return notes

    def _runs(self, chunk: int) -> Iterator[tuple[Span, set[str]]]:
        """Each run of sentences and its terms, the shortest first."""
        own = self._sentences[chunk]
        for count in range(1, _PASSAGE_SENTENCES + 1):
            for first in range(len(own) - count + 1):
                spans, found = zip(*own[first : first + count], strict=True)
                yield Span(spans[0].start, spans[-1].end), set().union(*found)

    def _share(self, words: set[str], here: set[str]) -> float:
        return self._weight(common) / self._weight(words) if (common := words & here) else 0.0

    def _weight(self, words: Iterable[str]) -> float:
        """Rare words count most. One that the document lacks counts like its rarest."""
        return sum(math.log(1 + self._count / max(1, self._with_term[word])) for word in sorted(words))


def _borne_out(note: str, chunk: str, prompt: str) -> list[str]:
    own = [span.of(note) for span in sentences(note, Span(0, len(note)))]
    return [sentence for sentence in own if sentence.isspace() or bears_out(chunk, sentence, prompt)]
