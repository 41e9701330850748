"""Printing that treats a user's text as text: never as markup, never as terminal escapes."""

import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from tqdm import tqdm

from prefixflow.pipeline import figures

# Control characters but tab and newline, the marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(text: str) -> str:
    """JSON itself escapes only some of them."""
    is_plain = text.isascii() and "\x7f" not in text
    return text if is_plain else _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def shorten(text: str, length: int = 240) -> str:
    line = " ".join(text.split())
    return line if len(line) <= length else f"{line[: length - 3]}..."


def print_text(text: str) -> None:
    print(printable(text), flush=True)


def print_table(title: str, rows: Iterable[Sequence[str]], columns: Sequence[Column]) -> None:
    """Print a title, indented rows and a blank line. The header is left out if no column has one."""
    table = Table(*columns, box=None, show_header=any(column.header for column in columns), padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(printable(title), style="bold")
    console.print(table)
    console.print()


def print_figures(title: str, rows: Iterable[tuple[str, str, str]]) -> None:
    """Each row is a name, a value and a remark."""
    print_table(title, rows, [Column(), Column(justify="right"), Column(style="dim")])


def print_errors(errors: Sequence[Mapping[str, Any]]) -> None:
    if errors:
        rows = [(error["code"], f"{error['rows']:,}", shorten(error["example"])) for error in errors]
        columns = [Column("code", no_wrap=True), Column("rows", justify="right"), Column("example", overflow="fold")]
        print_table("Failed rows", rows, columns)


def share(part: float, whole: float) -> str:
    return figures.share(part / whole) if whole else ""


class _StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Through tqdm, so that a progress bar is drawn again below the message.
        tqdm.write(f"{record.levelname.lower()}: {printable(self.format(record))}", file=sys.stderr)


def set_up_streams() -> None:
    """Send the package's log to standard error, and survive a terminal whose encoding lacks a character."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        # In a log file each redraw of a bar stays. transformers reads this as it is imported.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("prefixflow")
    logger.handlers = [_StandardErrorHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
