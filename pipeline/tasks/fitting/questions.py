"""What a task wants of a long document, as far as its wording and its schema tell."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.subschemas import JsonSchema, subschemas, types_of
from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.tasks.fitting.chunks import Span, sentences
from prefixflow.pipeline.tasks.fitting.support import subject_of

_OVERVIEW = re.compile(r"\b(summar(y|ies|i[sz]\w+)|synopsis|overview|gist|tl;?dr)\b", re.IGNORECASE)
_ASKS_FOR_FACT = re.compile(
    r"\b(who|whom|whose|when|where|which|what|how (many|much|long|old|often|far|large|big|high|heavy))\b.*\?"
    r"|^\s*(who|which|what|how (many|much)|find|extract|quote|name|list|look up)\b",
    re.IGNORECASE,
)
_ASKS_FOR_SEVERAL = re.compile(r"^\s*list\b|\b(all (the|of)|(what|who|which) (are|were))\b", re.IGNORECASE)
_ASKS_FOR_JUDGMENT = re.compile(
    r"\b(main|overall|most important|how many times|key (\w+s|information)|you|should|would|happens|language"
    r"|(topic|theme|tone|mood|sentiment|genre|title|label|categor|takeaway|conclusion|argument|lesson)(s|y|ies)?"
    r"|(this|it|about)\W*$|(?<!\bto )(?<!\bin )(?<!\bfrom )(the|this) (text|document|passage|article))\b",
    re.IGNORECASE,
)
"""Words of a question whose answer no place in the document spells out."""


class Question(NamedTuple):
    kind: Literal["lookup", "facts", "list", "overview", "open"]
    """A lookup wants one value that the text spells out, `facts` several, a list any number. In doubt it is open."""
    queries: tuple[str, ...] = ()
    """What to find passages for."""

    @property
    def is_factual(self) -> bool:
        return self.kind in ("lookup", "facts", "list")


def question_of(prompt: str, answer: Decoding) -> Question:
    """Only English wording is understood, so a prompt in another language is open."""
    fields, own = fields_of(answer), [span.of(prompt) for span in sentences(prompt, Span(0, len(prompt)))]
    asking = [sentence for sentence in own if _ASKS_FOR_FACT.search(sentence) and subject_of(sentence)]
    if _OVERVIEW.search(prompt) and len(fields) <= 1:
        return Question("overview", tuple(asking))
    queries = (*(asking or [prompt]), *(fields if len(fields) > 1 or not asking else []))
    takes_judgment = any(map(_ASKS_FOR_JUDGMENT.search, queries)) or any(map(_OVERVIEW.search, [prompt, *fields]))
    if takes_judgment or _is_choice(answer) or not (asking or fields):
        return Question("open", queries)
    if "array" in _types(answer) or any(map(_ASKS_FOR_SEVERAL.search, asking)):
        return Question("list", queries)
    return Question("lookup" if len(asking) == len(queries) == 1 else "facts", queries)


def may_find_nothing(settings: FittingSettings, template: str, answer: Decoding) -> bool:
    """Whether a task with this prompt can end on no answer, whatever a row puts into it."""
    if settings.long_documents != "map_reduce" or settings.combines_all:
        return False
    varies = "{{" in template or "{%" in template
    return settings.reduce == "best" or (not _is_choice(answer) if varies else question_of(template, answer).is_factual)


def fields_of(answer: Decoding) -> list[str]:
    """The values that a schema asks for, in words."""
    return list(dict.fromkeys(field for part in subschemas(answer.json_schema or {}) for field in _own_fields(part)))


def wants_number(answer: Decoding) -> bool:
    return bool(_types(answer) & {"number", "integer"})


def _is_choice(answer: Decoding) -> bool:
    """A choice among given answers has one even where the text is silent."""
    has_values = answer.json_schema is None or _types(answer) & {"string", "number", "integer"}
    return bool(answer.labels) or not has_values


def _types(answer: Decoding) -> set[str]:
    return {kind for part in subschemas(answer.json_schema or {}) if "enum" not in part for kind in types_of(part)}


def _own_fields(part: JsonSchema) -> Iterator[str]:
    for name, inner in part.get("properties", {}).items():
        if isinstance(inner, dict) and "properties" not in inner:
            words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name)
            about = inner.get("description") or " or ".join(map(str, inner.get("enum", ())))
            yield f"{words} ({about})" if about else words
