"""CSV and TSV. Every value is text, as it was typed."""

import csv
import io
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import pyarrow as pa

from prefixflow.pipeline import limits
from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.header import (
    FIRST_ROWS,
    NO_HEADER,
    extent,
    find_header,
    header_index,
    is_one_column,
    may_be_data,
    warn_of_titles,
)
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.records import Record, RecordSource
from prefixflow.pipeline.tables.source import ORIGIN, Source
from prefixflow.pipeline.tables.streams import bounded_lines, open_text
from prefixflow.pipeline.templates.untyped import untyped_field

_SAMPLE_CHARACTERS = 1 << 17
_SAMPLE_LINE = 1 << 23
_SET_SEPARATOR = "set 'separator' (or --separator)"
_UNSPLIT = "\x1f"
"""The separator of a file of one column, whose commas are part of its cells."""

_Cells = list[str | None]


def read_csv(path: Path, settings: ReadingSettings, known: str | None = None) -> Source:
    csv.field_size_limit(2**31 - 1)
    given, encoding = settings.columns, settings.encoding
    separator = settings.separator or known or _find_separator(path, encoding, given)
    read = partial(_rows, path, encoding, separator, is_quoted=separator != "\t" or _has_quoted_cells(path, encoding))
    if not (first := _first(read())):
        return RecordSource(list)
    if _is_padded([cells for _, cells in first]):
        read = partial(read, is_padded=True)
        first = _first(read())
    line, header, names, above, below = find_header(first, given)
    named = extent(header)
    # Some writers end each row with a separator, but not the header.
    widest = max(len(header), mode([len(cells) for _, cells in below] or [len(header)]))

    def records() -> Iterator[Record]:
        for number, cells in read():
            if number <= line or (named > 1 and len(cells) == 1 and not extent(cells)):
                continue
            if not named <= len(cells) <= widest or any(cells[len(names) :]):
                advice = f"put quotes around a value that holds {separator!r} or a line break, or {_SET_SEPARATOR}"
                yield Record(number, 0, {}, f"it has {len(cells)} cells, but the header has {named}; {advice}")
            elif named > 1 and cells == header:
                yield Record(number, 0, {}, "it repeats the header")
            else:
                yield Record(number, sum(map(len, filter(None, cells))), dict(zip(names, cells, strict=False)))

    split = "one column" if separator == _UNSPLIT else f"split at {separator!r}"
    origin = f"Line {line} of {path.name} is read as the header, {split}; if that is wrong, "
    origin += f"{_SET_SEPARATOR} or make the header the first line. {NO_HEADER}"
    if above and len(first[0][1]) == 1:
        origin += f" If it is one column with commas in its cells, set 'columns: [{first[0][1][0]}]'."
    warn_of_titles(above, origin)
    return RecordSource(records, pa.schema(map(untyped_field, names), {} if given else {ORIGIN: origin}))


def _first(rows: Iterable[tuple[int, _Cells]]) -> list[tuple[int, _Cells]]:
    return list(islice((row for row in rows if extent(row[1])), FIRST_ROWS))


def _find_separator(path: Path, encoding: str | None, columns: list[str] | None) -> str:
    """CleverCSV only ranks the signs, since its own detector cuts one column of prose at its commas."""
    from clevercsv.detect_pattern import pattern_score  # Slow to import.
    from clevercsv.dialect import SimpleDialect

    with open_text(path, encoding) as file:
        start = file.read(_SAMPLE_CHARACTERS) + file.readline(_SAMPLE_LINE)
    lines = [line for line in io.StringIO(start, newline="") if line.strip()]
    sample = "".join(lines)[:_SAMPLE_CHARACTERS].replace("\0", "")
    scores = {
        separator: pattern_score(sample, SimpleDialect(separator, '"', ""))
        for separator in ",;\t|"
        if _splits(list(islice(filter(extent, csv.reader(lines, delimiter=separator)), FIRST_ROWS)), columns)
    }
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise JobError(f"its cells may be separated by {' or '.join(map(repr, best))}; {_SET_SEPARATOR}")
    return best[0] if best else _UNSPLIT


def _splits(rows: list[list[str]], columns: list[str] | None) -> bool:
    """Whether the sign at which these rows were split parts their cells, and is not punctuation in one column."""
    if is_one_column(rows) or (columns and len(columns) == 1):
        return False
    header, *below = table = rows[header_index(rows) :]
    if columns or extent(header) == 1:
        return True
    is_prose = all(cell.startswith(" ") for cell in header[1:])
    if len(rows[0]) > 1:
        return not (is_prose and " " in header[0] and may_be_data(table))
    # The first line is a title, or else the one column's name.
    is_even = 2 * sum(extent(row) <= len(header) <= len(row) for row in below) > len(below)
    is_prose = is_prose and not all(row[0].isdigit() for row in below)
    return is_even and not (is_prose and (len(rows[0][0].split()) == 1 or " " in header[0] or may_be_data(table)))


def _has_quoted_cells(path: Path, encoding: str | None) -> bool:
    """Some writers of TSV quote a cell as in CSV, and to others a quote is text. The first row that tells decides."""
    with open_text(path, encoding) as file:
        if not any('"' in block for block in iter(partial(file.read, 1 << 20), "")):
            return True
    tabs, has_bare_quote = 0, False
    try:
        for cells, lines in _parsed(path, encoding, delimiter="\t"):
            tabs = tabs or len(cells) - 1
            if len(lines) > 1 or lines[0].count("\t") >= max(len(cells), 1):
                # What stands between two quotes is no cell, if it joins lines that are each a whole row.
                return not (
                    tabs and all(line.count("\t") == tabs and line[0] != "\t" for line in (lines[0], lines[-1]))
                )
            for cell, written in zip(cells, lines[0].split("\t"), strict=False):
                if '"' in cell and written.startswith('"'):
                    return True
                has_bare_quote |= '"' in cell
    except csv.Error:
        return False
    return not has_bare_quote


def _is_padded(rows: list[_Cells]) -> bool:
    """Whether the header and most cells below it have a blank after each separator, as in `id, text`."""
    header, *below = ([cell.startswith(" ") for cell in row[1:] if cell] for row in rows[header_index(rows) :])
    return bool(header) and all(header) and (not any(below) or 2 * sum(map(sum, below)) > sum(map(len, below)))


def _parsed(path: Path, encoding: str | None, **dialect: Any) -> Iterator[tuple[list[str], list[str]]]:
    """Each row's cells, and its lines, which last until the next row."""
    written: list[str] = []

    def noted(lines: Iterable[str | None]) -> Iterator[str]:
        size = 0
        for number, line in enumerate(lines, 1):
            size = (size if written else 0) + len(line or "")
            if line is None or size > limits.ROW_CHARACTERS or len(written) == limits.ROW_LINES:
                raise JobError(
                    f"the row at line {number - len(written)} is longer than the limit of {limits.ROW_CHARACTERS:,} "
                    f"characters or {limits.ROW_LINES:,} lines; close its quote, or split it over several rows"
                )
            written.append(line)
            yield line

    with open_text(path, encoding) as file:
        for cells in csv.reader(noted(bounded_lines(file)), strict=True, **dialect):
            yield cells, written
            written.clear()


def _rows(
    path: Path, encoding: str | None, separator: str, is_quoted: bool, is_padded: bool = False
) -> Iterator[tuple[int, _Cells]]:
    """Each row with its first line. Of empty rows only `""`, which is how a table of one column writes empty text."""
    number, quoting = 1, csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    try:
        for cells, lines in _parsed(path, encoding, delimiter=separator, skipinitialspace=is_padded, quoting=quoting):
            if extent(cells) or (len(cells) == 1 and lines[0].startswith('"')):
                yield (
                    number,
                    _with_nulls(cells, "".join(lines) if is_quoted else "", is_padded) if "" in cells else [*cells],
                )
            number += len(lines)
    except csv.Error:
        raise JobError(
            f"a value in the row at line {number} opens with a quote but does not end with one. "
            f"Put quotes around it and double those inside, or, if the separator is not the usual one, {_SET_SEPARATOR}"
        ) from None


def _with_nulls(cells: list[str], written: str, is_padded: bool) -> _Cells:
    """An empty cell is null, and `""` is empty text. The csv module tells them apart only from Python 3.13."""
    values: _Cells = []
    start = 0
    for cell in cells:
        while is_padded and written.startswith(" ", start):
            start += 1
        is_quoted = written.startswith('"', start)
        values.append(cell if cell or is_quoted else None)
        start += len(cell) + 1 + (2 + cell.count('"') if is_quoted else 0)
    return values
