"""Which of the first rows of a CSV file or a sheet names the columns."""

import logging
import re
from collections.abc import Sequence
from statistics import multimode
from typing import Any

from prefixflow.pipeline.errors import JobError
from prefixflow.pipeline.tables.names import template_name, template_names

logger = logging.getLogger(__name__)

FIRST_ROWS = 100
_MOST_TITLES = 2
NO_HEADER = "If it has no header, name its columns in the job, as in 'columns: [id, text]'."

_Rows = list[tuple[int, list[Any]]]


def extent(cells: Sequence[object]) -> int:
    """The cells up to the last that is not blank."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1] is not None and str(cells[n - 1]).strip()), 0)


def is_one_column(rows: Sequence[Sequence[object]]) -> bool:
    return 2 * sum(len(row) == 1 for row in rows) > len(rows) or not rows


def header_index(rows: Sequence[Sequence[object]]) -> int:
    """The first row that is over half as wide as most, since the last columns may have no name.

    Those above it are titles. `rows` has no empty one.
    """
    if len(rows[0]) == 1 and is_one_column(rows):
        return 0
    width = min(multimode(width for width in map(extent, rows) if width > 1), default=1)
    index = next(index for index, row in enumerate(rows) if 2 * extent(row) > width)
    return 0 if _is_side_note(rows, index) else index


def _is_side_note(rows: Sequence[Sequence[object]], index: int) -> bool:
    """Whether that row is wide only by a note beside a table of one column, which starts at the top."""
    cut = [row[: extent(row)] for row in rows]
    if len(cut[0]) > 1 or not is_one_column(cut) or not is_one_column(cut[index + 1 :]):
        return False
    # Or else it names columns that are still empty. A title has more words than such a name.
    top, own = (len(str(rows[each][0] or "").split()) for each in (0, index))
    return index > _MOST_TITLES or top <= own or not own


def may_be_data(rows: Sequence[Sequence[object]]) -> bool:
    """Whether the first row is more like the rows below it than like their names."""
    is_alike = False
    for index, cell in enumerate(rows[0]):
        first = "" if cell is None else str(cell).strip()
        below = [str(row[index]).strip() for row in rows[1:] if index < len(row) and row[index] not in (None, "")]
        if first and below and all(map(_is_figure, below)):
            if not re.search(r"\d", first):
                return False
            is_alike |= re.sub(r"\d+", "0", first) in {re.sub(r"\d+", "0", text) for text in below}
        is_alike |= first in below or len(first.split()) > 4 or bool(re.search(r"\w\w \w+\w\w[.!?]$", first))
    return is_alike


def _is_figure(text: str) -> bool:
    """A number, a code or a time."""
    return bool(re.search(r"\d", text)) and (" " not in text or not re.search(r"[^\W\d]{4}", text))


def find_header(rows: _Rows, given: list[str] | None) -> tuple[int, list[Any], list[str], int, _Rows]:
    """Its line (0 if `given` stands for it), cells and names, how many titles are above it, and the rows below it."""
    if given and list(map(template_name, names := column_names(rows[0][1]))) != list(map(template_name, given)):
        if template_names(given) <= template_names(re.split(r"[,;\t|]", ",".join(names))):
            raise JobError(
                "its header has the names in 'columns' and so needs no such key, which does not pick columns"
            )
        return 0, [*given], given, 0, rows
    above = 0 if given else header_index([cells for _, cells in rows[:FIRST_ROWS]])
    line, header = rows[above]
    return line, header, given or column_names(header), above, rows[above + 1 :]


def warn_of_titles(count: int, origin: str) -> None:
    """What looks like a title may be the true header, and rows of data below it."""
    if count:
        logger.warning("%s %s row(s) above it are left out as titles.", origin, count)


def column_names(header: Sequence[object]) -> list[str]:
    names = ("" if cell is None else str(cell) for cell in header)
    return [name if name.strip() else f"column_{number}" for number, name in enumerate(names, 1)]
