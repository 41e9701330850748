"""Quality against expected answers. A row that failed counts as wrong; one with nothing expected does not count."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.prompts.messages import without_nulls
from prefixflow.pipeline.records import Answer
from prefixflow.pipeline.results.trust import Trust, interval
from prefixflow.pipeline.tasks.expected import Expected, read_expected
from prefixflow.pipeline.templates.template import to_json

_CONFUSIONS = 10
_ARTICLES = {"a", "an", "the"}
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_OF_A_NUMBER = re.compile(r"((?<=\d)[-.,/:](?=\d)|(?<=\de)-(?=\d)|(?<![\w.-])-(?=[$€£]?\.?\d)|(?<![\w.])\.(?=\d))")
_SIGNS = str.maketrans("\u2212\u2013\u2044", "--/")

_Name = Callable[[str], str]
"""Gives what the summary and the log call a row's label, field or expected value."""


class Outcome(NamedTuple):
    """What a task made of one row."""

    answer: Answer | None
    first: Answer | None = None
    is_escalated: bool = False
    """If so, `first` is the first model's answer."""
    nearest: str | None = None
    """The answer of its nearest example."""
    left_out: str | None = None
    """If the row served as an example or for calibration: the name under which it is counted, and not scored."""


class Verdict(NamedTuple):
    expected: str
    is_right: bool | None
    """None for a row that is not scored."""


def verdict(decoding: Decoding, answer: str | None, cell: Any, classes: Sequence[str] = ()) -> Verdict | None:
    """None if nothing is expected."""
    if (found := read_expected(cell, decoding, classes)) is None:
        return None
    return Verdict(_shown(found), _KINDS[found.kind]().add(answer, found.value, str))


def _shown(expected: Expected) -> str:
    return expected.answer if isinstance(expected.answer, str) else to_json(expected.answer)


class Quality:
    """One task's metrics."""

    def __init__(self, classes: Sequence[str] = ()) -> None:
        """`classes` has the names for which expected integers stand."""
        self._classes = classes
        self._left_out: Counter[str] = Counter()
        self._trust, self.escalation = Trust(), Counter[str]()
        """The second counts the scored rows that were escalated, and those that each model got right."""
        self._metrics: dict[str, _LabelLists | _Json | _Text] = {}
        self._rows: Counter[str] = Counter()
        self.unreachable_rows = 0
        """Rows that expect what the task cannot answer. They count as wrong."""
        self.unreachable_example = ""

    def add(self, decoding: Decoding, outcome: Outcome, cell: Any, name: _Name = str) -> Verdict | None:
        if (found := read_expected(cell, decoding, self._classes)) is None:
            return None
        if outcome.left_out:
            self._left_out[outcome.left_out] += 1
            return Verdict(_shown(found), None)
        kind, expected, is_reachable = found
        if not is_reachable:
            self.unreachable_rows += 1
            shown = to_json(sorted(expected) if isinstance(expected, set) else expected)[:80]
            self.unreachable_example = self.unreachable_example or name(shown)
        if kind not in self._metrics:
            self._metrics[kind] = _KINDS[kind]()
        answer = outcome.answer.text if outcome.answer else None
        is_right = self._metrics[kind].add(answer, expected, name)
        self._rows[kind] += 1
        if kind == "labels":
            has_confidence = outcome.answer and (decoding.scores or decoding.confidence)
            confidence = outcome.answer.confidence if outcome.answer and has_confidence else None
            self._trust.add(expected, answer, confidence, outcome.nearest)
            first_is_right = bool(outcome.first and outcome.first.text == expected)
            self.escalation.update(first=first_is_right)
            if outcome.is_escalated:
                self.escalation.update(rows=1, first_there=first_is_right, second=answer == expected)
        return Verdict(_shown(found), is_right)

    def result(self) -> dict[str, Any]:
        """By kind, if a request table mixes kinds of answer."""
        results = {k: {"rows": self._rows[k], **metric.result(self._rows[k])} for k, metric in self._metrics.items()}
        for kind, own in results.items():
            own |= {"accuracy_interval": interval(own["accuracy"], own["rows"])} if "accuracy" in own else {}
            own |= self._trust.result() if kind == "labels" else {}
        return results if len(results) > 1 else next(iter(results.values()), {"rows": 0}) | self._left_out


class _LabelLists:
    def __init__(self) -> None:
        self._exact = 0
        self._hits, self._mentions = Counter[str](), Counter[str]()

    def add(self, answer: str | None, expected: Any, name: _Name) -> bool:
        return self._count(None if answer is None else set(json.loads(answer)), expected)

    def result(self, rows: int) -> dict[str, Any]:
        """The macro average is over the labels that were expected or given."""
        f1 = [2 * self._hits[label] / mentions for label, mentions in self._mentions.items()]
        return {"accuracy": self._exact / rows, "macro_f1": sum(f1) / len(f1) if f1 else self._exact / rows}

    def _count(self, given: set[str] | None, wanted: set[str]) -> bool:
        self._exact += given == wanted
        self._hits.update(wanted & (given or set()))
        self._mentions.update([*wanted, *(given or ())])
        return given == wanted


class _Labels(_LabelLists):
    def __init__(self) -> None:
        super().__init__()
        self._confusions: Counter[tuple[str, str | None]] = Counter()

    def add(self, answer: str | None, expected: Any, name: _Name) -> bool:
        if answer != expected:
            self._confusions[name(expected), answer and name(answer)] += 1
        return self._count(None if answer is None else {answer}, {expected})

    def result(self, rows: int) -> dict[str, Any]:
        commonest = self._confusions.most_common(_CONFUSIONS)
        confusions = [{"expected": expected, "answer": answer, "rows": n} for (expected, answer), n in commonest]
        return super().result(rows) | {"confusions": confusions}


class _Json:
    """A missing key and a null are the same. `accuracy` is of whole answers."""

    def __init__(self) -> None:
        self._exact = 0
        self._right, self._seen = Counter[str](), Counter[str]()

    def add(self, answer: str | None, expected: Any, name: _Name) -> bool:
        given, wanted = json.loads(answer or "null"), expected
        is_exact = answer is not None and without_nulls(given) == without_nulls(wanted)
        self._exact += is_exact
        given, wanted = (value if isinstance(value, dict) else {} for value in (given, wanted))
        for key in given | wanted:
            is_right = answer is not None and without_nulls(given.get(key)) == without_nulls(wanted.get(key))
            self._seen[name(key)] += 1
            self._right[name(key)] += is_right
        return is_exact

    def result(self, rows: int) -> dict[str, Any]:
        """Each field is judged over the rows whose schema, answer or expected value names it."""
        return {"accuracy": self._exact / rows, "fields": {key: self._right[key] / n for key, n in self._seen.items()}}


class _Text:
    """As SQuAD scores: without case, punctuation or articles, and against the best of several expected answers."""

    def __init__(self) -> None:
        self._exact = self._f1 = 0.0

    def add(self, answer: str | None, expected: Any, name: _Name) -> bool:
        if answer is None:
            return False
        given, choices = _words(answer), list(map(_words, expected))
        self._exact += given in choices
        self._f1 += max((_overlap(given, wanted) for wanted in choices), default=0)
        return given in choices

    def result(self, rows: int) -> dict[str, Any]:
        return {"exact_match": self._exact / rows, "token_f1": self._f1 / rows}


_KINDS: dict[str, Any] = {"labels": _Labels, "label_lists": _LabelLists, "json": _Json, "text": _Text}


def _words(text: str) -> list[str]:
    """A number keeps its point, sign and slash. Each Chinese or Japanese character counts as a word."""
    pieces = _OF_A_NUMBER.split(_THOUSANDS.sub("", text.casefold().translate(_SIGNS)))
    pieces[::2] = ["".join(c for c in piece if unicodedata.category(c)[0] not in "PS") for piece in pieces[::2]]
    words = re.sub("([\u3040-\u30ff\u4e00-\u9fff])", r" \1 ", "".join(pieces)).split()
    # An answer may be no more than an article or a sign, as `A` and `+` are.
    return [word for word in words if word not in _ARTICLES] or words or text.split()


def _overlap(given: list[str], wanted: list[str]) -> float:
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))
