"""One task of a job: the keys under its name in `tasks`."""

from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_serializer,
    model_validator,
)

from prefixflow.pipeline.job.fitting import FittingSettings
from prefixflow.pipeline.job.sampling import SamplingSettings
from prefixflow.pipeline.job.schema_class import ClassSchema
from prefixflow.pipeline.job.server import Server
from prefixflow.pipeline.job.thinking import ThinkingSettings
from prefixflow.pipeline.tables.table import to_arrow
from prefixflow.pipeline.urls import Url
from prefixflow.pipeline.validation import PathText, Settings, path_as_text

FILE_KEYS = ("examples", "labels", "json_schema", "for_each", "calibration")
"""The keys that may name a file."""
BALANCED = "balanced"
ESCALATED = " (escalated)"
"""It ends the name under which a task runs on its second model."""


def _label_list(value: Any) -> Any:
    """An enum, a set, a series or an array as a list, in an order that does not change from run to run."""
    if isinstance(value, Set):
        return sorted(value, key=str)
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [label.item() if isinstance(label, np.generic) else label for label in value]
    return path_as_text(value)


def _schema_of(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return ClassSchema(value)
    return value if isinstance(value, ClassSchema) else validate(path_as_text(value))


def _examples(value: Any) -> Any:
    """Each is checked here, so that a fault is not reported against `str` as well."""
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, list | tuple):
        return list(map(_listed, value))
    if isinstance(value, Mapping) and "table" in value:
        return [_listed(value)]
    if Example.model_fields.keys() <= set((table := to_arrow(value)).column_names):
        return list(map(_listed, table.select(list(Example.model_fields)).to_pylist()))
    return [_listed(table)]


def _listed(value: Any) -> "Example | ExampleTable":
    if isinstance(value, Example | ExampleTable):
        return value
    if isinstance(value, Mapping):
        return ExampleTable(**value) if "table" in value else Example(**value)
    return ExampleTable(table=value)


def _items(value: Any) -> Any:
    """A table in memory as its rows."""
    if value is None or isinstance(value, str | Path | list | tuple):
        return path_as_text(value)
    if isinstance(value, dict) and any(isinstance(column, str | int | float) for column in value.values()):
        raise ValueError("expected a table's file, or a list with a '- ' before each item")
    return to_arrow(value).to_pylist()


def _name_or_table(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if value is None or isinstance(value, str | Path | int | float):
        return validate(path_as_text(value))
    return to_arrow(value)


def stored_name(value: Any, serialize: SerializerFunctionWrapHandler) -> Any:
    """A run's summary and fingerprint hold the job, but not the credentials in its URLs."""
    if isinstance(value, str):
        return str(Url.parse(value) or value)
    if isinstance(value, pa.Table):  # Its rows count as a file's do.
        return "a table in memory"
    return serialize(value.stored() if isinstance(value, ClassSchema) else value)


class Example(Settings):
    user: str
    assistant: Any
    """Text, a label, a list of labels, or a JSON value."""


class ExampleTable(Settings):
    table: Annotated[SerializeAsAny[str], WrapValidator(_name_or_table)]
    user: str | None = None
    assistant: str | None = None
    """These two name its columns, if they are neither `user` and `assistant` nor the input's."""

    _store_files = field_serializer("table", mode="wrap", when_used="json")(stored_name)


class Escalation(Settings):
    below: Annotated[float, Field(gt=0, le=1)]
    """The confidence under which a row goes to the second model."""
    model: PathText
    server: Server | None = None
    """Without one, the second model runs here."""


class Task(SamplingSettings, ThinkingSettings, FittingSettings):
    prompt: str
    """A Jinja template over the row's columns."""
    model: PathText | None = None
    """Another model than the job's. Without a `server` of its own, it runs here."""
    server: Server | None = None
    examples: Annotated[list[Example | ExampleTable] | str, BeforeValidator(_examples)] = Field(default_factory=list)
    """Worked examples: a table with the input's columns or `user` and `assistant`, or a list of tables and pairs."""
    examples_per_label: PositiveInt | None = None
    """Show only this many of each label from the tables of examples."""
    nearest_examples: PositiveInt | None = None
    """Show each row so many of the examples: those near it, picked so that rows still share them."""
    labels: Annotated[Any, BeforeValidator(_label_list)] = None
    """Makes it a classification: a list, `label: description` pairs, or a file."""
    scores: bool = False
    """Score every label, not only find the best."""
    calibration: Annotated[SerializeAsAny[str | None], WrapValidator(_name_or_table)] = None
    """Corrects the model's lean: a table of rows with known labels, `balanced`, or a run's calibration.json."""
    calibration_rows: Annotated[int, Field(ge=10)] | None = None
    """Fit on only so many of that table's rows, picked at random."""
    escalate: Escalation | None = None
    """Asks another model where the confidence is low."""
    multiple: bool = False
    """Answer with a list of labels."""
    json_schema: Annotated[dict[str, Any] | str | None, WrapValidator(_schema_of)] = Field(None, alias="schema")
    """Makes it an extraction: a JSON Schema, a file with one, or a pydantic class."""
    sources: bool = False
    """Find each value of the answer in the document, with its page."""
    expected: str | None = None
    """A column of right answers. The summary then has metrics."""
    for_each: Annotated[list[Any] | str | None, BeforeValidator(_items)] = None
    """Run the task once for each row of this table, or each value of this list, as `item`."""
    when: str | None = None
    """A Jinja expression over columns and other tasks' answers. Where it is false, the task is left out."""

    _store_files = field_serializer(*FILE_KEYS, mode="wrap", when_used="json")(stored_name)

    @property
    def example_tables(self) -> list[ExampleTable]:
        if isinstance(self.examples, str):
            return [ExampleTable(table=self.examples)]
        return [each for each in self.examples if isinstance(each, ExampleTable)]

    @property
    def has_known_rows(self) -> bool:
        """Whether `calibration` is a table."""
        if not isinstance(self.calibration, str):
            return self.calibration is not None
        name = str(Url.parse(self.calibration) or self.calibration)
        return name != BALANCED and not name.lower().endswith(".json")

    @model_validator(mode="before")
    @classmethod
    def _prompt_alone(cls, data: Any) -> Any:
        return {"prompt": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        may_have_labels = self.labels is not None or self.for_each is not None
        is_choice, may_choose = (has and not self.multiple for has in (self.labels is not None, may_have_labels))
        sampling = [setting for setting in self.given() if setting not in ("seed", "max_tokens")]
        sampling = [setting for setting in sampling if setting == "stop" or not self.thinking]
        faults = {
            "give 'labels' or 'schema', not both": self.labels is not None and self.json_schema is not None,
            "'sources' finds extracted values, and a label is none": self.sources and self.labels is not None,
            "'calibration' and 'escalate' need 'labels', without 'multiple' or 'for_each'": (
                (self.calibration is not None or self.escalate) and (not is_choice or self.for_each is not None)
            ),
            "'calibration' needs 'expected', the column of the known labels": self.has_known_rows and not self.expected,
            "'calibration_rows' needs a table in 'calibration'": self.calibration_rows and not self.has_known_rows,
            "'nearest_examples' needs 'examples' to pick from": self.nearest_examples and not self.examples,
            "'multiple' needs 'labels'": self.multiple and not may_have_labels,
            "'scores' needs 'labels', without 'multiple'": self.scores and not may_choose,
            "'examples_per_label' needs 'labels', without 'multiple'": self.examples_per_label and not may_choose,
            "'examples_per_label' needs 'examples' to pick from": self.examples_per_label and not self.examples,
            f"the answer is the likeliest label, so {', '.join(sampling)} would do nothing": is_choice and sampling,
            "'stop' would cut the JSON short": self.stop and (self.multiple or self.json_schema is not None),
        }
        for fault, is_present in faults.items():
            if is_present:
                raise ValueError(fault)
        return self
