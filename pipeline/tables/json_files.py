"""JSON Lines and JSON arrays, with each value as it was written and each bad line a fault of its own row."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.records import Record, RecordSource, is_text
from prefixflow.pipeline.tables.source import Source
from prefixflow.pipeline.tables.streams import bounded_lines, open_text, overlong, undecodable

_BUFFER = 1 << 20
_SPACES = " \t\r\n"
"""JSON's, which are fewer than Python's."""
_AFTER_ITEM = re.compile(rf"[{_SPACES}]*(?:(,)[{_SPACES}]*(?=[^{_SPACES}])|(?=\]))")


def read_json_lines(path: Path, settings: ReadingSettings) -> Source:
    """One array of objects is often saved under this ending too."""
    with open_text(path, settings.encoding, "surrogateescape") as file:
        start = file.read(_BUFFER)
    first, _, rest = start.strip().partition("\n")
    # A list on the first of several lines is one bad row.
    is_array = re.match(r"\s*\[\s*\{", start) and not (rest and first.rstrip().endswith("]"))
    return RecordSource(partial(_items if is_array else _lines, path, settings.encoding))


def read_json(path: Path, settings: ReadingSettings) -> Source:
    """Spark and pandas give JSON Lines this ending too."""
    with open_text(path, settings.encoding, "surrogateescape") as file:
        start = file.read(_BUFFER).lstrip()
    if start.startswith("["):
        return RecordSource(partial(_items, path, settings.encoding))
    expected = "expected an array of objects, or one object on each line"
    first = list(islice(_lines(path, settings.encoding), 2))
    if first and first[0].fault:
        raise JobError(f"{expected}; line {first[0].line}: {first[0].fault}")
    if len(first) == 1 and _is_grid(list(first[0].values.values())):
        raise JobError(f"{expected}, but it is one object of columns; in pandas, use to_json(orient='records')")
    return read_json_lines(path, settings)


def _is_grid(values: list[object]) -> bool:
    """By default pandas writes a whole table as `{column: {index: value}}`, which would pass for one row."""
    keys = {tuple(value) if isinstance(value, dict) else () for value in values}
    return len(keys) == 1 and () not in keys and (len(values) > 1 or all(map(str.isdigit, keys.pop())))


def _lines(path: Path, encoding: str | None) -> Iterator[Record]:
    with open_text(path, encoding, "surrogateescape") as file:
        for number, line in enumerate(bounded_lines(file), 1):
            if line is None:
                yield Record(number, 0, {}, overlong())
            elif not is_text(line):
                yield Record(number, 0, {}, undecodable(encoding))
            elif line.strip():
                try:
                    # Files that were joined have a byte-order mark at each join.
                    yield _record(number, len(line), json.loads(line.removeprefix("\ufeff")))
                except (ValueError, RecursionError) as error:
                    yield Record(number, 0, {}, f"it is not valid JSON ({getattr(error, 'msg', error)})")


def _items(path: Path, encoding: str | None) -> Iterator[Record]:
    """An item at a time, by the parser that reads the lines, so that both forms give the same values.

    ijson does not: it refuses NaN and integers beyond 64 bits, and turns a lone surrogate into a question mark.
    """
    decoder, count, start = json.JSONDecoder(), 0, 0
    with open_text(path, encoding) as file:
        text = file.read(_BUFFER).lstrip()[1:].lstrip(_SPACES)
        is_open = not text.startswith("]")
        while is_open:
            try:
                item, end = decoder.raw_decode(text, start)
                if not (after := _AFTER_ITEM.match(text, end)):
                    raise ValueError("Expecting ',' and an item, or ']'")
            except (ValueError, RecursionError) as error:  # The item may go on past what has been read.
                cause, room = getattr(error, "msg", error), limits.ROW_CHARACTERS - (len(text) - start)
                if room <= 0:
                    raise JobError(f"item {count + 1:,} is not valid JSON ({cause}), or {overlong()}") from None
                if not (more := file.read(min(room, max(_BUFFER, len(text) - start)))):
                    raise JobError(f"it is not valid JSON after {count:,} items ({cause})") from None
                text, start = text[start:] + more, 0
                continue
            yield _record(None, end - start, item)
            count, start, is_open = count + 1, after.end(), after[1] is not None
        if (text[start + 1 :] + file.read(_BUFFER)).strip(_SPACES):
            raise JobError("it goes on after the end of its array")


def _record(line: int | None, size: int, value: object) -> Record:
    if isinstance(value, dict) and all(map(is_text, value)):
        return Record(line, size, value)
    return Record(line, 0, {}, "it is not a JSON object")
