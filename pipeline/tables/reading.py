"""The keys that settle what an input file leaves open. See docs/input.md."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from prefixflow.pipeline.validation import Settings

_SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


class ReadingSettings(Settings):
    encoding: str | None = None
    """The encoding of the input's text files, such as `cp1252` or `utf-16`. By default UTF-8."""
    separator: str | None = None
    """The character between the cells of a CSV file, or `tab`. By default it is found from the first rows."""
    sheet: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The sheet of a workbook that has several: its name, or its position from 1."""
    columns: Annotated[list[Annotated[str, Field(coerce_numbers_to_str=True)]], Field(min_length=1)] | None = None
    """The names of the columns of a CSV file or a sheet that has no header. Every line is then a row."""
    ocr: bool | Annotated[str, Field(pattern=r"^\w+(\+\w+)*$")] | None = None
    """Read scanned pages: `true`, or Tesseract's languages, such as `deu+eng`. `false` leaves such pages out."""
    query: Annotated[str, Field(min_length=1)] | None = None
    """SQL that gives the rows, if the input is a SQLite file or a `postgresql://` URL."""

    def reading_given(self) -> dict[str, Any]:
        return self.model_dump(include=set(ReadingSettings.model_fields), exclude_none=True)

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode("utf-8" if encoding is None else encoding)
        except (LookupError, ValueError):
            raise ValueError(f"'{encoding}' is not a known encoding; usual ones are utf-8, cp1252 and utf-16") from None
        return encoding

    @field_validator("separator")
    @classmethod
    def _is_one_character(cls, given: str | None) -> str | None:
        separator = given and _SEPARATOR_WORDS.get(given.lower(), given)
        if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
            raise ValueError(f"expected one character such as ';', or the word tab, not {given!r}")
        return separator
