"""The JSON Schema of a job file, for editors: `Job`'s own, widened by the short forms that its validators take."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from prefixflow.pipeline.job.caching import DURATION, Sensitive
from prefixflow.pipeline.job.publishing import Publish
from prefixflow.pipeline.job.server import Server
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.job.task import ExampleTable, Task

_TEXT = {"type": ["string", "number", "boolean"]}
"""An editor takes `007` for a number, where a job file's reader keeps the text."""
_TEXTS = {"type": "array", "items": _TEXT}
_WORDS = ("yes", "no", "on", "off")
_SHORT_FORMS: dict[tuple[str, str], list[JsonSchemaValue]] = {
    ("Job", "keep"): [
        _TEXT,
        {"type": "array", "items": {"anyOf": [_TEXT, {"type": "object", "additionalProperties": _TEXT}]}},
    ],
    ("Job", "cache_ttl"): [{"type": "string", "pattern": rf"^\s*(?:{DURATION.pattern})\s*$"}],
    ("Task", "examples"): [{"type": "object", "required": ["table"]}],
    **{("Checks", key): [{"type": "string", "pattern": "%$"}] for key in ("min_accuracy", "max_changed")},
    ("Job", "normalize"): [{"type": "boolean"}],
    ("Job", "semantic_cache"): [{"type": "boolean"}],
}
"""Of a model's key, beside its own type."""
_ONE_FOR_A_LIST = {"stop", "normalize", "cache_ignore", "patterns", "url"}
_SHORT_MODELS: dict[type, list[JsonSchemaValue]] = {
    Task: [_TEXT],
    ExampleTable: [{"type": "string"}],
    Publish: [{"type": "string"}],
}
_SHORT_MODELS |= {model: [{"type": "string"}, _TEXTS] for model in (Sensitive, Server)}
_IN_A_FILE: dict[str, JsonSchemaValue] = {
    "input": {"anyOf": [_TEXT, _TEXTS, {"type": "null"}]},
    "labels": {"type": ["array", "object", "string"]},
}
"""Keys that take any object in Python."""


def job_schema() -> str:
    schema = Job.model_json_schema(schema_generator=_ForEditors)
    about = {"$schema": _ForEditors.schema_dialect, "title": "prefixflow job file"}
    own = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return json.dumps(about | own, indent=2) + "\n"


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | _TEXT

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"anyOf": [super().bool_schema(schema), {"enum": list(_WORDS)}]}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        model, own = schema["cls"], super().model_schema(schema)
        own["properties"] = {key: self._widened(model, key, form) for key, form in own["properties"].items()}
        return {"anyOf": [own, *_SHORT_MODELS[model]]} if model in _SHORT_MODELS else own

    def _widened(self, model: type, key: str, form: JsonSchemaValue) -> JsonSchemaValue:
        notes = {word: form.pop(word) for word in ("description", "default") if word in form}
        forms = [_IN_A_FILE.get(key, form), *_SHORT_FORMS.get((model.__name__, key), ())]
        if key in _ONE_FOR_A_LIST:
            forms += [each["items"] for each in form.get("anyOf", [form]) if "items" in each]
        return notes | self.get_flattened_anyof(forms)
