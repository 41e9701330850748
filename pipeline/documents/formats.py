"""The reader for each kind of document."""

from collections.abc import Callable
from functools import partial

from prefixflow.pipeline.documents import docx, html, mail, pdf
from prefixflow.pipeline.documents.document import Document, Reading, unreadable
from prefixflow.pipeline.errors import RowError


def read(content: bytes, ending: str, reading: Reading) -> Document:
    """Raises `RowError`."""
    try:
        return _READERS[ending](content, reading)
    except RowError:
        raise
    except MemoryError:
        raise unreadable("reading it takes more memory than the limit; split it") from None
    except Exception as error:  # A parser can raise anything at a damaged file, and its message can quote the text.
        raise unreadable(f"it is damaged, or no {ending} file ({type(error).__name__})") from None


_READERS: dict[str, Callable[[bytes, Reading], Document]] = {
    ".pdf": pdf.read,
    ".docx": docx.read,
    **dict.fromkeys((".html", ".htm"), html.read),
    ".eml": partial(mail.read, read_attachment=read),
}
