"""One sheet of a workbook. It is held in memory whole."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.header import NO_HEADER, extent, find_header, warn_of_titles
from prefixflow.pipeline.tables.reading import ReadingSettings
from prefixflow.pipeline.tables.records import Record, RecordSource, field_of
from prefixflow.pipeline.tables.source import ORIGIN, Source
from prefixflow.pipeline.templates.untyped import is_untyped, untyped_field

_EXACT = 2**53
_INDEXES = ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
_LONG_INTEGER = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]+)(\d+)"[^>]*>\s*<(?:\w+:)?v>(-?\d{16,})<')


def read_workbook(path: Path, settings: ReadingSettings) -> Source:
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet = book.get_sheet_by_name(_sheet_name(book, settings.sheet))
    except CalamineError as error:
        raise JobError(f"it is not a workbook that can be opened ({error})") from None
    top, left = sheet.start or (0, 0)
    grid: list[list[Any]] = sheet.to_python()
    is_xml = path.suffix.lower() in (".xlsx", ".xlsm")
    if is_xml and any(isinstance(cell, float) and abs(cell) >= _EXACT for cells in grid for cell in cells):
        _restore_digits(grid, path, sheet.name, top, left)
    rows = [(number, list(map(_value, cells))) for number, cells in enumerate(grid, top + 1) if extent(cells)]
    if not rows:
        return RecordSource(list)
    line, _, names, above, rows = find_header(rows, given := settings.columns)
    if not line and len(names) != len(rows[0][1]):
        raise JobError(f"'columns' has {len(names)} names, but the sheet has {len(rows[0][1])} columns")
    fields = [_field(name, [cells[index] for _, cells in rows]) for index, name in enumerate(names)]
    texts = list(map(is_untyped, fields))
    records = []
    for number, cells in rows:
        values = [
            str(cell) if is_text and cell is not None else cell for cell, is_text in zip(cells, texts, strict=True)
        ]
        size = sum(len(value) for value in values if isinstance(value, str))
        records.append(Record(number, size, dict(zip(names, values, strict=True))))
    origin = f"Row {line} of the sheet '{sheet.name}' in {path.name} is read as the header; if that is wrong, "
    origin += f"set 'sheet' (or --sheet) or make the header the first row. {NO_HEADER}"
    warn_of_titles(above, origin)
    return RecordSource(lambda: records, pa.schema(fields, {} if given else {ORIGIN: origin}))


def _sheet_name(book: CalamineWorkbook, wanted: str | None) -> str:
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    shown = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if wanted is not None:
        known = {str(position): name for position, name in enumerate(shown, 1)}
        known |= {sheet.name.strip().casefold(): sheet.name for sheet in sheets}
        if (name := known.get(wanted.strip().casefold())) is None:
            raise JobError(f"'sheet' is '{wanted}', but its sheets are: {', '.join(shown)}")
        return name
    filled = [name for name in shown if len(shown) == 1 or book.get_sheet_by_name(name).height]
    if len(filled) > 1:
        raise JobError(f"it has several sheets; set 'sheet' (or --sheet) to one of: {', '.join(filled)}")
    return (filled or book.sheet_names)[0]


def _restore_digits(grid: list[list[Any]], path: Path, name: str, top: int, left: int) -> None:
    """Calamine reads every number as a float, while a file that a program wrote may have more digits."""
    with ZipFile(path) as book:
        sheets, links = (ElementTree.fromstring(book.read(part)) for part in _INDEXES)
        sheet = next(sheet for sheet in sheets.iterfind(".//{*}sheet") if sheet.get("name") == name)
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
        xml = book.read(f"xl/{target.lstrip('/').removeprefix('xl/')}")
    for letters, number, digits in _LONG_INTEGER.findall(xml):
        column = sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1]))
        cells = grid[int(number) - 1 - top]
        if isinstance(cells[column - 1 - left], float):
            cells[column - 1 - left] = int(digits)


def _value(cell: object) -> object:
    """A sheet stores every number as a float. Dates and times become ISO text."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e21:
        return int(cell) if abs(cell) < _EXACT else int(Decimal(repr(cell)))
    return cell if isinstance(cell, int | float) else str(cell) or None


def _field(name: str, values: list[object]) -> "pa.Field[Any]":
    """Among texts, a number is text too: the spreadsheet made it a number, not whoever typed it."""
    has_text = any(isinstance(value, str) for value in values)
    return untyped_field(name) if has_text else field_of(name, values)
