"""A mail: its body, and then each attachment that can be read."""

import datetime
import email
import email.policy
import mimetypes
from collections.abc import Callable, Iterator
from email.message import MIMEPart
from pathlib import PurePath
from typing import Any, TypeAlias

from prefixflow.pipeline.documents.document import DOCUMENT_ENDINGS, Document, Reading, unreadable
from prefixflow.pipeline.documents.html import as_text
from prefixflow.pipeline.errors import RowError

_Part: TypeAlias = "MIMEPart[Any, Any]"
_Read = Callable[[bytes, str, Reading], Document]
_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")
_ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")


def read(content: bytes, reading: Reading, read_attachment: _Read) -> Document:
    message = email.message_from_bytes(content.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    if not any(name in message for name in ("from", "to", "subject", "date", "content-type")):
        raise unreadable("it is damaged, or no mail: it has no headers")
    text, pages = "", list[list[int]]()
    for heading, part in _parts(message, reading, read_attachment):
        text += "\n\n" * bool(text) + heading + "\n" * bool(heading and part.text)
        pages += [[len(text) + start, len(text) + end, number] for start, end, number in part.pages]
        text += part.text or ""
    subject, sender = (_as_unicode(str(message[name])) if name in message else None for name in ("subject", "from"))
    named = (each for name in ("to", "cc", "bcc") for header in message.get_all(name, ()) for each in header.addresses)
    sent = message["date"].datetime if "date" in message else None
    sent_at = sent and (sent if sent.tzinfo else sent.replace(tzinfo=datetime.UTC)).isoformat()
    return Document(text or subject, pages, subject, sender, [_as_unicode(str(each)) for each in named], sent_at)


def _parts(part: _Part, reading: Reading, read_attachment: _Read) -> Iterator[tuple[str, Document]]:
    """In order, each with its heading."""
    kind, name = part.get_content_type(), _as_unicode(part.get_filename() or "")
    if kind in _ENCRYPTED:
        raise unreadable("it is encrypted")
    if kind == "multipart/alternative":
        choices = [list(_parts(each, reading, read_attachment)) for each in part.iter_parts()]
        # The plain form may be a stub, and only the other may have the attachments.
        yield from max(choices, key=lambda own: sum(len((each.text or "").split()) for _, each in own), default=())
    elif part.get_content_maintype() == "multipart":
        for each in part.iter_parts():
            yield from _parts(each, reading, read_attachment)
    elif kind == "message/rfc822":
        inner = part.get_content()
        yield _as_unicode(f"[Attached mail from {inner['from']}: {inner['subject']}]"), Document(None)
        yield from _parts(inner, reading, read_attachment)
    elif kind in ("text/plain", "text/html") and not name.lower().endswith(DOCUMENT_ENDINGS):
        text = part.get_content() if part.get_content_charset() else _bytes(part).decode(reading.encoding or "utf-8")
        text = as_text(text) if kind == "text/html" else text.replace("\r\n", "\n").strip()
        yield f"[Attachment: {name}]" if name else "", Document(text)
    elif (ending := PurePath(name).suffix.lower() or mimetypes.guess_extension(kind) or "") in DOCUMENT_ENDINGS:
        try:
            yield f"[Attachment: {name}]", read_attachment(_bytes(part), ending, reading)
        except RowError as error:
            raise RowError(error.code, f"its attachment {name}: {error}") from None
    elif name and kind not in _SIGNATURES and (part.is_attachment() or part.get_content_maintype() != "image"):
        yield f"[Attachment, not read: {name}]", Document(None)


def _bytes(part: _Part) -> bytes:
    content = part.get_payload(decode=True)
    return content if isinstance(content, bytes) else b""


def _as_unicode(header: str) -> str:
    """The parser keeps a header's raw UTF-8 as surrogates."""
    return header.encode(errors="surrogateescape").decode(errors="replace")
