"""What a task's `labels` or `schema` make of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefixflow.pipeline.answers.decoding import Decoding
from prefixflow.pipeline.answers.grammar import check_schema
from prefixflow.pipeline.answers.labels import Labels, check_labels
from prefixflow.pipeline.answers.validators import Validator
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.job.files import JobFiles
from prefixflow.pipeline.job.schema_class import ClassSchema
from prefixflow.pipeline.job.task import Task
from prefixflow.pipeline.tasks.outputs import JsonOutput, Output, TextOutput
from prefixflow.pipeline.templates.template import to_json
from prefixflow.pipeline.urls import Url, without_credentials


class ShownLabels(tuple[str, ...]):
    """`{{ labels }}` in a template: a list to loop over, which prints with its descriptions."""

    _text: str

    def __new__(cls, labels: Labels) -> "ShownLabels":
        shown = super().__new__(cls, labels)
        if any(labels.values()) or any("," in label for label in labels):
            shown._text = "\n".join(f"- {label}: {about}" if about else f"- {label}" for label, about in labels.items())
        else:
            shown._text = ", ".join(labels)
        return shown

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Kind:
    decoding: Decoding
    output: Output
    labels: Labels | None = None
    variable: tuple[str, object] | None = None
    """The name under which a template may place the labels or the schema, and what it gets."""
    guide: str | None = None
    """What the model is told when no template does."""
    validator: Validator | None = None


def kind_of(name: str, task: Task, sampling: Mapping[str, Any], files: JobFiles, place: str) -> Kind:
    """`sampling` has the settings of the job, the task and the options. Raises `JobError`."""
    if task.labels is None and task.json_schema is None:
        return Kind(Decoding(**sampling), TextOutput(name, "finish_reason"))
    place = f"{place}.{'schema' if task.labels is None else 'labels'}"
    try:
        if "" in (task.labels, task.json_schema):
            raise ValueError("it is empty; fill it in, or leave the key out for free text")
        if task.labels is None:
            schema = files.data(task.json_schema, place) if isinstance(task.json_schema, str) else task.json_schema
            return _extraction(name, schema, sampling)
        labels = check_labels(_read_labels(task.labels, place, files) if isinstance(task.labels, str) else task.labels)
    except JobError:
        raise
    except ValueError as error:
        raise JobError(f"{place}: {error}") from None

    shown = ShownLabels(labels)
    listing = f"\n{shown}" if str(shown).startswith("- ") else f" {shown}"
    if task.multiple:
        decoding = Decoding.of_label_list(tuple(labels), **sampling)
        request = "Answer with a JSON list of strings that has only the labels that apply to the text."
        guide = f"The possible labels are:{listing}\n{request}"
        return Kind(decoding, JsonOutput(name, decoding.json_schema or {}), labels, ("labels", shown), guide)
    has_scores = task.scores or task.calibration is not None
    beside = {"probability": True, "confidence": has_scores or task.escalate, "scores": task.scores}
    output = TextOutput(name, *filter(beside.get, beside))
    guide = f"Answer with exactly one of these labels:{listing}"
    decoding = Decoding(labels=tuple(labels), scores=has_scores, confidence=bool(task.escalate) and not has_scores)
    return Kind(decoding, output, labels, ("labels", shown), guide)


def _extraction(name: str, schema: Any, sampling: Mapping[str, Any]) -> Kind:
    check_schema(schema)
    shown = to_json(schema)
    guide = f"Answer with JSON that follows this schema: {shown}"
    validator = Validator(schema.of) if isinstance(schema, ClassSchema) else None
    output = JsonOutput(name, validator.schema if validator else schema)
    return Kind(Decoding(json_schema=schema, **sampling), output, None, ("schema", shown), guide, validator)


def _read_labels(name: str, place: str, files: JobFiles) -> Any:
    suffix = Path(str(Url.parse(name) or name)).suffix.lower()
    if not suffix:
        raise ValueError(f"expected a list such as [a, b], or the name of a file, not '{without_credentials(name)}'")
    if suffix == ".txt":
        return [line.strip() for line in files.text(name, place).splitlines() if line.strip()]
    if suffix in (".json", ".yaml", ".yml"):
        return files.data(name, place)
    return [{row["label"]: row.get("description")} for row in files.rows(name, place, ["label"], ["description"])]
