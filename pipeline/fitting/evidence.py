"""Finds the one note to believe.

Small models answer for every chunk, whether it has the answer or not, and their own confidence does not tell which. An
invented note has words that its chunk lacks, or words from a place that has nothing to do with the question.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from prefixflow.pipeline.fitting.chunks import SENTENCE_END, Span
from prefixflow.pipeline.fitting.terms import terms

_SUPPORTED = 0.6
"""The share of a note's own words, beyond the question's, that its chunk must have."""
_RELEVANT = 0.25
"""The share of the question's weight that a passage must have."""
_NOTE_WEIGHT = 0.5
_PASSAGE_SENTENCES = 2
_FRAMING = frozenset(
    terms("according answer based text document passage question mentioned mentions states stated provided says yes")
)
"""Words with which a model wraps an answer, and a prompt asks for one."""
_REFUSAL = re.compile(
    r"(\bnot|n't|\bno|\bcannot)\s+(\w+\s+){0,2}(mention|information|stated|specif|provided? in|say\b|found in|know\b)",
    re.IGNORECASE,
)


def best_passage(
    document: str, question: str, notes: Sequence[tuple[Span, str]], labels: Sequence[str] = ()
) -> Span | None:
    """The sentences that best bear out a note and concern the question. `notes` has each chunk and its note.

    A bare verdict, which is a yes, a no or one of `labels`, quotes nothing, so only the question can place it.
    """
    chunk_terms = [set(terms(chunk.of(document))) for chunk, _ in notes]
    chunks_with = Counter(term for found in chunk_terms for term in found)

    def weight(words: Iterable[str]) -> float:
        """Rare words count most. One that the document lacks counts like its rarest."""
        return sum(math.log(1 + len(notes) / max(1, chunks_with[word])) for word in sorted(words))

    asked = set(terms(question)) - _FRAMING
    verdicts = _FRAMING.union(*map(terms, labels))
    best, best_score = None, 0.0
    for (chunk, note), in_chunk in zip(notes, chunk_terms, strict=True):
        said = set(terms(note)) - verdicts
        claim = said - asked or said
        numbers = {word for word in claim if word.isdecimal()}
        is_empty = not claim and not (asked and re.search(r"\w", note))
        if is_empty or _REFUSAL.search(note) or len(claim & in_chunk) < _SUPPORTED * len(claim) or numbers - in_chunk:
            continue
        for passage in _passages(document, chunk):
            here = set(terms(passage.of(document)))
            relevance = weight(asked & here) / weight(asked) if asked else 1.0
            support = weight(claim & here) / weight(claim) if claim else 0.0
            holds = support > 0 and relevance >= _RELEVANT if claim else relevance >= _SUPPORTED
            if holds and (score := relevance + _NOTE_WEIGHT * support) > best_score:
                best, best_score = passage, score
    return best


def _passages(document: str, chunk: Span) -> Iterator[Span]:
    """Each run of sentences, the shortest first."""
    ends = sorted({*chunk, *(found.end() for found in SENTENCE_END.finditer(document, *chunk))})
    sentences = [Span(*pair) for pair in pairwise(ends)]
    for count in range(_PASSAGE_SENTENCES):
        yield from (Span(first.start, last.end) for first, last in zip(sentences, sentences[count:], strict=False))
