"""A task's examples: read, checked against its labels or schema, and perhaps sampled."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from prefixflow.pipeline import limits
from prefixflow.pipeline.answers.labels import Labels, as_label
from prefixflow.pipeline.answers.schema import Schema
from prefixflow.pipeline.answers.subschemas import JsonSchema, resolve, types_of, with_pointers
from prefixflow.pipeline.errors import JobError, RowError, suggestion
from prefixflow.pipeline.job.caching import Sensitive
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.task import Example, ExampleTable, Task
from prefixflow.pipeline.prompts.layout import Shot
from prefixflow.pipeline.prompts.messages import without_nulls
from prefixflow.pipeline.tables.names import template_name
from prefixflow.pipeline.tables.rows import Row, describe, read_rows
from prefixflow.pipeline.tasks.expected import plain_text, read_expected
from prefixflow.pipeline.tasks.kinds import Kind
from prefixflow.pipeline.tasks.privacy import Privacy
from prefixflow.pipeline.templates.template import to_json

logger = logging.getLogger(__name__)


class AsInput(NamedTuple):
    """How a row with the input's columns becomes an example's `user`."""

    columns: Sequence[str]
    text: Callable[[Row], str]
    sensitive: Sensitive | None
    """The job's. Such a row is no example, since every prompt would show it."""


class Examples(NamedTuple):
    listed: list[Shot]
    """They are always shown."""
    picked: list[Shot]
    left_out: int


def examples_of(name: str, task: Task, kind: Kind, seed: int, files: JobFiles, as_input: AsInput) -> Examples:
    """Without any table, the pick is among those listed."""
    place, spell = f"tasks.{name}.examples", speller(kind)

    def shot(where: str, user: Any, assistant: Any) -> Shot:
        try:
            return Shot(_text(user, "user"), spell(assistant))
        except ValueError as error:
            raise JobError(f"{place}, {where}: {error}") from None
        except RecursionError:
            raise JobError(f"{place}, {where}: nests deeper than the limit of {limits.DEPTH} levels") from None

    own = enumerate(() if isinstance(task.examples, str) else task.examples)
    listed = [shot(f"example {index}", each.user, each.assistant) for index, each in own if isinstance(each, Example)]
    rows = [row for given in task.example_tables for row in _rows(given, task.expected, kind, files, place, as_input)]
    shots, total = [shot(*row) for row in rows if row], len(rows) + len(listed)
    if not task.example_tables:
        listed, shots = [], listed
    elif listed:
        texts = {plain_text(each.user) for each in listed}
        shots = [each for each in shots if plain_text(each.user) not in texts]
    if task.examples_per_label and kind.labels:
        shots = _balanced(shots, kind.labels, task.examples_per_label, seed, place)
    return Examples(listed, shots, total - len(listed) - len(shots))


def _rows(
    given: ExampleTable, expected: str | None, kind: Kind, files: JobFiles, place: str, as_input: AsInput
) -> Iterator[tuple[str, Any, Any] | None]:
    """Each with where it stands. None for a row that is sensitive, or that nobody has labelled."""
    table, name = files.open(given.table, place)
    user = given.user or ("user" if {"user", "assistant"} <= set(map(template_name, table.names)) else None)
    answer = given.assistant or ("assistant" if "assistant" in table or not expected else expected)
    columns = [*([user] if user else as_input.columns), answer]
    if len(columns) == 1 or not all(column in table for column in columns):
        needs = f"the columns {', '.join(columns)}" if given.user or given.assistant else "the columns user, assistant"
        others = f", or {', '.join(as_input.columns)} and the one in 'expected'" if as_input.columns else ""
        raise JobError(
            f"{place}: {name} needs {needs}{others}; it has: {', '.join(table.names)}. "
            "To name others, write {table: FILE, user: COLUMN, assistant: COLUMN}."
        )
    files.remember(table, place, columns)
    privacy = Privacy.of_examples(None if answer == "assistant" else as_input.sensitive, table, columns)
    columns = list(dict.fromkeys([*columns, *privacy.columns]))
    classes = table.class_names(answer)
    for row in read_rows(table.batches(columns), columns):
        try:
            row.check()
            cell = row[answer]
            if privacy.is_sensitive(row):
                yield None
                continue
            if answer != "assistant":
                if (found := read_expected(cell, kind.decoding, classes)) is None:
                    yield None
                    continue
                cell = found.answer
            yield f"example {row.index} of {name}", row[user] if user else as_input.text(row), cell
        except RowError as error:
            raise JobError(f"{place}: {row.place} of {name}: {error}") from None


def as_turns(shots: list[Shot], before: str, behind: str) -> list[Shot]:
    """Each with the text that a real turn has before and behind the row's own, unless it has that already."""

    def turn(user: str) -> str:
        has_start, has_end = user.lstrip().startswith(before.strip()), user.rstrip().endswith(behind.strip())
        return f"{'' if has_start else before}{user}{'' if has_end else behind}"

    return [shot._replace(user=turn(shot.user)) for shot in shots]


def speller(kind: Kind) -> Callable[[Any], str]:
    """Gives an example's answer in exactly the form that the model will be held to. It raises `ValueError`."""
    labels, decoding = kind.labels or {}, kind.decoding

    def label(value: Any) -> str:
        if (text := as_label(value, labels)) not in labels:
            raise ValueError(f"'{text}' is not one of the labels.{suggestion(text, labels)}")
        return text

    def label_list(value: Any) -> str:
        if isinstance(value, str) and value not in labels and value.startswith("["):
            value = json.loads(value)
        return to_json([label(item) for item in (value if isinstance(value, list) else [value])])

    if labels:
        return label_list if decoding.is_label_list else label
    if decoding.json_schema is None:
        return lambda value: _text(value, "assistant")
    root, schema = with_pointers(decoding.json_schema), Schema(decoding.json_schema)

    def json_text(value: Any) -> str:
        if isinstance(value, str) and schema.fault(value) and not schema.fault(to_json(value)):
            return to_json(value)
        text = value if isinstance(value, str) else to_json(value)
        if (fault := schema.fault(text)) and isinstance(value, str):
            raise ValueError(f"its answer {fault}")
        text = to_json(_as_written(json.loads(text), root, root, drop_nulls=bool(fault)))
        if fault := schema.fault(text):
            raise ValueError(f"its answer {fault}")
        return text

    return json_text


def _as_written(value: Any, part: Any, root: JsonSchema, drop_nulls: bool) -> Any:
    """`value` with its keys in the schema's order, as the grammar writes them.

    A table gives each object all the keys of the others, as nulls. `drop_nulls` removes those that are not required.
    """
    part = _choice_for(value, part, root)
    if isinstance(value, list):
        own = chain(part.get("prefixItems", ()), repeat(part.get("items")))
        return [_as_written(item, inner, root, drop_nulls) for item, inner in zip(value, own, strict=False)]
    if not isinstance(value, dict):
        return value
    listed, required = part.get("properties", {}), part.get("required", ())
    return {
        key: _as_written(value[key], listed.get(key), root, drop_nulls)
        for key in listed | value
        if key in value and not (drop_nulls and value[key] is None and key not in required)
    }


def _choice_for(value: Any, part: Any, root: JsonSchema) -> JsonSchema:
    """Of a schema and its alternatives, the one that says most about this list or object."""
    whole, _ = resolve(part, root, ())
    choices = [whole, *(resolve(choice, root, ())[0] for choice in whole.get("anyOf") or whole.get("oneOf", ()))]
    if isinstance(value, dict):
        given = without_nulls(value).keys()
        return max(choices, key=lambda choice: (len(given & choice.get("properties", {})), "properties" in choice))
    return max(choices, key=lambda choice: "array" in types_of(choice))


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"its '{key}' must be text, not {describe(value)}")
    return value


def _balanced(shots: list[Shot], labels: Labels, count: int, seed: int, place: str) -> list[Shot]:
    """`count` for each label, in rounds of one each.

    The choice is by a seeded hash of each example, so it depends neither on the table's order nor on a library's
    generator, and changes little when the table grows.
    """

    def lot(shot: Shot) -> bytes:
        return hashlib.sha256(to_json([seed, *shot]).encode()).digest()

    by_label = defaultdict(list)
    for shot in sorted(set(shots), key=lot):
        by_label[shot.assistant].append(shot)
    if short := [label for label in labels if len(by_label[label]) < count]:
        logger.warning("%s has fewer than %d examples of: %s", place, count, ", ".join(short))
    rounds = ([own[turn] for own in by_label.values() if turn < len(own)] for turn in range(min(count, len(shots))))
    return [shot for chosen in rounds for shot in sorted(chosen, key=lambda shot: lot(shot)[::-1])]
