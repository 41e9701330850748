"""Paths as a user writes them: with the run's date in them, and local or in an object store."""

import datetime
from pathlib import Path

from prefixflow.pipeline.errors import JobError, RowError
from prefixflow.pipeline.templates.template import Template
from prefixflow.pipeline.urls import Url, without_credentials
from prefixflow.pipeline.validation import path_as_text, user_path


def is_dated(text: str) -> bool:
    return "{{" in text


def with_date(text: str, day: datetime.date) -> str:
    """Fills in `{{ date }}` and expressions over it. Raises `JobError`."""
    if not is_dated(text):
        return text
    template = Template(text, f"the path {without_credentials(text)}")
    if unknown := [name for name in template.names if name != "date"]:
        raise JobError(f"{template.place} uses '{unknown[0]}', but a path can use only {{{{ date }}}}")
    try:
        return template.render({"date": day})
    except RowError as error:
        raise JobError(str(error)) from None


def locate(name: str | Path | Url, day: datetime.date) -> Path | Url:
    text = with_date(path_as_text(name), day)
    return Url.parse(text) or user_path(text)
