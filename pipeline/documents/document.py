"""What a reader makes of a file."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from prefixflow.pipeline.errors import RowError

DOCUMENT_ENDINGS = (".pdf", ".docx", ".html", ".htm", ".eml")
Pages = Sequence[Sequence[int]]
"""For each page: its start and end in the text, and its number from 1."""


class Reading(NamedTuple):
    ocr: bool | str | None = None
    """Tesseract's languages. False leaves scanned pages out, and None refuses them."""
    encoding: str | None = None
    """For a web page that declares none."""


class Document(NamedTuple):
    text: str | None
    pages: Pages = ()
    subject: str | None = None
    sender: str | None = None
    recipients: Sequence[str] | None = None
    sent_at: str | None = None
    """These four are a mail's."""
    error_code: str | None = None
    error: str | None = None

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the text as it is, which is quicker."""
        return f"{json.dumps(self[1:])}\n{self.text or ''}".encode()

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Document":
        line, _, text = stored.decode().partition("\n")
        return cls(text or None, *json.loads(line))


def unreadable(cause: str) -> RowError:
    return RowError("unreadable_document", cause)
