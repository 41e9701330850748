"""Copies of `results.parquet` for programs that cannot read it, written a batch of rows at a time."""

import base64
import codecs
import datetime
import hashlib
import json
import logging
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.csv

from prefixflow.pipeline.job.options import ExportFormat
from prefixflow.pipeline.progress import counting
from prefixflow.pipeline.results.flat import FlatSource
from prefixflow.pipeline.store.durable import durable
from prefixflow.pipeline.tables.arrow import ParquetSource, python_rows, python_values
from prefixflow.pipeline.tables.source import Source

logger = logging.getLogger(__name__)

SHEET_ROWS = 1_048_576
SHEET_COLUMNS = 16_384
CELL_LENGTH = 32_767
"""In UTF-16 units, so that an emoji counts twice."""
_CUT = " [cut: see results.parquet]"
_EXACT_DIGITS = 15
_LARGEST_NUMBER = 1e308
"""A cell is written with 16 digits, which round the largest floats up to infinity."""
_FIRST_DAY = datetime.date(1900, 3, 1)
"""Spreadsheets disagree about earlier days."""
_BASE64 = "base64:"
_CREATION_TIME = "docProps/core.xml"
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


def export_results(results: Path, target: Path, kind: ExportFormat, flat: bool = False) -> None:
    with durable(target) as file:
        _write(results, file, kind, flat)


def is_edited(results: Path, export: Path, kind: ExportFormat) -> bool:
    """Whether it differs from a new export of these results, flat or not."""
    return not any(is_export(results, export, kind, flat) for flat in (False, True))


def is_export(results: Path, export: Path, kind: ExportFormat, flat: bool) -> bool:
    with TemporaryFile(dir=export.parent) as new, export.open("rb") as old:
        _write(results, new, kind, flat)
        new.seek(0)
        return _content(old, kind) == _content(new, kind)


def _write(results: Path, file: BinaryIO, kind: ExportFormat, flat: bool) -> None:
    source = ParquetSource(results)
    _WRITERS[kind](FlatSource(source) if flat and kind != "jsonl" else source, file)


def _content(file: Any, kind: ExportFormat) -> object:
    if kind != "xlsx":
        return hashlib.file_digest(file, "sha256").digest()
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as book:
        return {part.filename: part.CRC for part in book.infolist() if part.filename != _CREATION_TIME}
    return None


def _rows(source: Source) -> Iterator[tuple[Any, ...]]:
    rows = chain.from_iterable(map(python_rows, source.batches(source.schema.names)))
    return iter(counting(rows, "Exporting", "rows"))


def _plain(value: Any) -> Any:
    """As JSON can hold it. What JSON has no type for becomes text that loses nothing."""
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case bytes():
            with suppress(UnicodeDecodeError):
                if not (text := value.decode()).startswith(_BASE64):
                    return text
            return _BASE64 + base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Decimal():
            return f"{value:f}"
    return str(value)


def _text(value: Any) -> str:
    plain = _plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # JSON input can hold a lone surrogate.


def _write_jsonl(source: Source, file: BinaryIO) -> None:
    names = source.schema.names
    for row in _rows(source):
        file.write(_text(dict(zip(names, row, strict=True))).encode() + b"\n")


def _write_csv(source: Source, file: BinaryIO) -> None:
    """Arrow quotes every text and no null, so a reader can tell a null from an empty text."""
    schema = pa.schema([(_csv_text(f.name), f.type if _is_bare(f.type) else pa.string()) for f in source.schema])
    file.write(codecs.BOM_UTF8)  # Without it, Excel assumes a local code page.
    with pyarrow.csv.CSVWriter(file, schema) as writer:
        for batch in source.batches(source.schema.names):
            columns = [
                column if _is_bare(column.type) else pa.array(map(_csv_text, python_values(column)), pa.string())
                for column in batch.columns
            ]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _is_bare(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64(), pa.bool_())


def _csv_text(value: Any) -> Any:
    if value is None:
        return None
    text = _text(value)
    return f"'{text}" if _FORMULA.match(text) and not isinstance(value, int | float | Decimal) else text


def _write_xlsx(source: Source, file: BinaryIO) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    with TemporaryDirectory(prefix="prefixflow-export-", ignore_cleanup_errors=True) as scratch:
        book = Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        sheets = _Sheets(book, source.schema.names)
        for row in _rows(source):
            sheets.add(row)
        if isinstance(source, FlatSource):
            sheets.add_aids(source.found_columns)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # The OSError.
    sheets.warn_of_limits()


class _Sheets:
    """Rows on as many sheets as they need, each under the header."""

    def __init__(self, book: Any, names: list[str]) -> None:
        self._book, self._names = book, names
        # With a quote prefix, text also stays text when its cell is edited.
        self._header = book.add_format({"quote_prefix": True, "bold": True})
        self._text = book.add_format({"quote_prefix": True})
        self._whole = book.add_format({"num_format": "0"})
        self._day = book.add_format({"num_format": "yyyy-mm-dd"})
        self._moment = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        self._cut: Counter[str] = Counter()
        self._start_sheet()

    def add(self, row: tuple[Any, ...]) -> None:
        if self._line == SHEET_ROWS - 1:
            self._start_sheet()
        self._line += 1
        for column, value in enumerate(row[:SHEET_COLUMNS]):
            if value is not None:
                self._write(column, value)

    def add_aids(self, found_columns: Mapping[str, str]) -> None:
        """Filters, and a color on each value whose other column says that it was not found."""
        from xlsxwriter.utility import xl_rowcol_to_cell

        names, sheets = self._names[:SHEET_COLUMNS], self._book.worksheets()
        red = self._book.add_format({"bg_color": "#FFC7CE", "font_color": "#9C0006"})
        for sheet in sheets:
            last = self._line if sheet is self._sheet else SHEET_ROWS - 1
            sheet.autofilter(0, 0, last, len(names) - 1)
            for name, found in found_columns.items() if last else ():
                if found in names:
                    cell, at = xl_rowcol_to_cell(1, names.index(found)), names.index(name)
                    rule = {"type": "formula", "criteria": f"=AND(ISLOGICAL({cell}),NOT({cell}))", "format": red}
                    sheet.conditional_format(1, at, last, at, rule)

    def warn_of_limits(self) -> None:
        if (sheets := len(self._book.worksheets())) > 1:
            logger.warning("%s", f"results.xlsx has {sheets} sheets, because one holds at most {SHEET_ROWS:,} rows.")
        whole = "results.parquet and the other exports have everything."
        if len(self._names) > SHEET_COLUMNS:
            logger.warning("%s", f"results.xlsx ends at a sheet's limit of {SHEET_COLUMNS:,} columns. {whole}")
        for name, cells in self._cut.items():
            limit = f"a cell's limit of {CELL_LENGTH:,} characters"
            logger.warning(
                "%s", f"results.xlsx: '{name}' is cut to {limit}, and marked, in {cells:,} of its rows. {whole}"
            )

    def _start_sheet(self) -> None:
        earlier = len(self._book.worksheets())
        self._sheet, self._line = self._book.add_worksheet(f"results {earlier + 1}" if earlier else "results"), 0
        self._sheet.freeze_panes(1, 0)
        # A date that does not fit shows as ###.
        self._sheet.set_column(0, min(len(self._names), SHEET_COLUMNS) - 1, 20)
        for column, name in enumerate(self._names[:SHEET_COLUMNS]):
            self._write_text(column, name, self._header)

    def _write(self, column: int, value: Any) -> None:
        sheet, line = self._sheet, self._line
        match value:
            case bool():
                sheet.write_boolean(line, column, value)
            case int() if abs(value) < 10**_EXACT_DIGITS:
                sheet.write_number(line, column, value, self._whole)
            case float() if abs(value) < _LARGEST_NUMBER:
                sheet.write_number(line, column, value)
            case Decimal() if Decimal(f"{value:.{_EXACT_DIGITS}g}") == value:
                sheet.write_number(line, column, float(value))
            case datetime.datetime() if _fits_a_cell(value):
                sheet.write_datetime(line, column, value, self._moment)
            case datetime.date() if not isinstance(value, datetime.datetime) and value >= _FIRST_DAY:
                sheet.write_datetime(line, column, value, self._day)
            case _:
                self._write_text(column, _text(value), self._text)

    def _write_text(self, column: int, text: str, style: Any) -> None:
        if len(units := text.encode("utf-16-le")) > 2 * CELL_LENGTH:
            text = units[: 2 * (CELL_LENGTH - len(_CUT))].decode("utf-16-le", errors="ignore") + _CUT
            self._cut[self._names[column]] += 1
        self._sheet.write_string(self._line, column, text, style)


def _fits_a_cell(moment: datetime.datetime) -> bool:
    """A spreadsheet's times have no zone, and nothing below a millisecond."""
    is_finer = moment.microsecond % 1000 or getattr(moment, "nanosecond", 0)
    return moment.tzinfo is None and not is_finer and moment.date() >= _FIRST_DAY


_WRITERS: dict[ExportFormat, Callable[[Source, BinaryIO], None]] = {
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "xlsx": _write_xlsx,
}
