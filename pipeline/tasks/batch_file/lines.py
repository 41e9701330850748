"""One line of a batch file, and which dialect reads it."""

from prefixflow.pipeline.tables.rows import Row, describe
from prefixflow.pipeline.tasks.batch_file.anthropic import read_message
from prefixflow.pipeline.tasks.batch_file.completions import BODY_FIELDS, read_chat, read_text
from prefixflow.pipeline.tasks.batch_file.request import BatchRequest, Body, JobSettings, invalid, unsupported
from prefixflow.pipeline.tasks.batch_file.responses import read_response

_READERS = {"chat/completions": read_chat, "completions": read_text, "responses": read_response}


def body_of(row: Row, key: str) -> Body:
    """Without its null fields, which mean their defaults. Raises `RowError`."""
    row.check()
    if not isinstance(body := row.nested(key), dict):
        raise invalid(f"{key} must be an object, not {describe(body)}")
    return {name: value for name, value in body.items() if value is not None}


def read_request(row: Row, key: str, settings: JobSettings) -> BatchRequest:
    """`key` is `body` in OpenAI's files and `params` in Anthropic's. Raises `RowError`."""
    body = body_of(row, key)
    if row["custom_id"] is None:
        raise invalid("the line has no custom_id")
    if outside := [name for name, value in row.cells.items() if name in BODY_FIELDS and value is not None]:
        raise invalid(f"{', '.join(outside)}: must be inside {key}")
    if key == "params":
        return read_message(body, settings)
    if str(row["method"] or "POST").upper() != "POST":
        raise invalid(f"method must be POST, not {row['method']!r}")
    implied = "responses" if "input" in body else "completions" if "prompt" in body else "chat/completions"
    url = str(row["url"] or implied)
    if not (read := _READERS.get(url.strip("/").removeprefix("v1/"))):  # Azure's files leave the version out.
        raise unsupported(f"the url {url} is not supported, only {', '.join(f'/v1/{each}' for each in _READERS)}")
    return read(body, settings)
