"""Word files, by way of HTML. They have no pages until a word processor lays them out."""

import io
import zipfile

from prefixflow.pipeline.documents.document import Document, Reading, unreadable
from prefixflow.pipeline.documents.html import as_text
from prefixflow.pipeline.limits import DOCUMENT_BYTES

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


def read(content: bytes, _: Reading) -> Document:
    import mammoth

    if content.startswith(_COMPOUND_FILE):
        raise unreadable("it is locked with a password, or is an old .doc file")
    with zipfile.ZipFile(file := io.BytesIO(content)) as package:
        if (size := sum(part.file_size for part in package.infolist())) > DOCUMENT_BYTES:
            raise unreadable(f"it unpacks to {size:,} bytes, but the limit is {DOCUMENT_BYTES:,}; split it")
    converted = mammoth.convert_to_html(
        file, convert_image=lambda _: [], include_embedded_style_map=False, external_file_access=False
    )
    return Document(as_text(converted.value))
