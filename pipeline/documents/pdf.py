"""PDF, by PDFium, which runs no script and follows no link."""

import re
import unicodedata
from contextlib import closing
from itertools import accumulate
from typing import Any

from prefixflow.pipeline.documents.document import Document, Reading, unreadable
from prefixflow.pipeline.documents.ocr import recognize
from prefixflow.pipeline.errors import RowError
from prefixflow.pipeline.limits import DOCUMENT_PAGES

_BETWEEN_PAGES = "\n\n"
_LINE_END_HYPHEN = "\ufffe"
"""PDFium puts it in place of an ASCII hyphen and the line break."""
_BROKEN_WORD = re.compile(r"[\u2010\xad]\n")
_GLYPH_FORMS = re.compile("[\ufb00-\ufb06\u2f00-\u2fd5]")
"""Ligatures, and radicals that share a glyph with the characters that were meant."""
_PAGE_NUMBER_CHARACTERS, _STAMP_CHARACTERS = 15, 500
"""The text of its own that a scan may have: on a part of the page, and on the whole, such as a court's stamp."""


def read(content: bytes, reading: Reading) -> Document:
    import pypdfium2 as pdfium

    try:
        pdf = pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        raise unreadable("it is locked with a password" if is_locked else "it is damaged, or no PDF") from None
    with closing(pdf):
        if len(pdf) > DOCUMENT_PAGES:
            raise unreadable(f"it has {len(pdf):,} pages, but the limit is {DOCUMENT_PAGES:,}; split it")
        pdf.init_forms()
        texts = [_page_text(pdf, index, reading) for index in range(len(pdf))]
    if any(_LINE_END_HYPHEN in text for text in texts):
        whole = "\n".join(texts).casefold()
        texts = [_rejoined(text, whole) for text in texts]
    starts = accumulate((len(text) + len(_BETWEEN_PAGES) for text in texts), initial=0)
    pages = [(at, at + len(text), number) for number, (at, text) in enumerate(zip(starts, texts, strict=False), 1)]
    return Document(_BETWEEN_PAGES.join(texts), pages)


def _page_text(pdf: Any, index: int, reading: Reading) -> str:
    if pdf.formenv:  # What was typed into a form is no part of the page until then.
        with closing(pdf[index]) as page:
            page.flatten()
    with closing(pdf[index]) as page:
        text: str = page.get_textpage().get_text_range().replace("\r\n", "\n").strip()
        if reading.ocr is not False and len(text) <= _STAMP_CHARACTERS and _is_scan(page, text, bool(reading.ocr)):
            if not reading.ocr:
                advice = "Set 'ocr: true' to read such pages, or 'ocr: false' to leave them out"
                raise RowError("no_text", f"page {index + 1} is a scan, or an image without text. {advice}")
            text = max(text, recognize(page, reading.ocr).replace("-\n", _LINE_END_HYPHEN), key=len)
    if text.isascii():
        return text
    text = _BROKEN_WORD.sub(_LINE_END_HYPHEN, text).replace("\xad", "")
    return _GLYPH_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)


def _is_scan(page: Any, text: str, can_read: bool) -> bool:
    """Whether images cover enough of it. With OCR at hand, letters that are only drawn are worth a try too."""
    from pypdfium2.raw import FPDF_PAGEOBJ_FORM, FPDF_PAGEOBJ_IMAGE

    if can_read and not text:
        return any(page.get_objects())
    area = 0.0
    for each in page.get_objects([FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_FORM], max_depth=1):
        if each.type == FPDF_PAGEOBJ_IMAGE or any(page.get_objects([FPDF_PAGEOBJ_IMAGE], form=each)):
            left, bottom, right, top = each.get_bounds()
            area += (right - left) * (top - bottom)
    least = 0.1 if len(text) <= _PAGE_NUMBER_CHARACTERS else 0.8
    return bool(area >= least * page.get_width() * page.get_height())


def _rejoined(text: str, whole: str) -> str:
    """A word that was broken at a line's end keeps its hyphen if it has one elsewhere, or beside a capital or digit."""
    first, *parts = text.split(_LINE_END_HYPHEN)
    joined = [first]
    for part in parts:
        left, right = re.split(r"\W", joined[-1][-40:])[-1], re.split(r"\W", part[:40])[0]
        is_one_word = left[-1:].isalpha() and (right[:1].islower() or (left + right).isupper())
        joined += ["" if is_one_word and f"{left}-{right}".casefold() not in whole else "-", part]
    return "".join(joined)
