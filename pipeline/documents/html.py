"""Web pages, with headings, lists and tables as Markdown has them. Nothing that they refer to is fetched."""

import re
from typing import Any

from prefixflow.pipeline.documents.document import Document, Reading, unreadable

_UNSEEN = 'script, style, template, noscript, svg, [hidden], [style*="display:none"], [style*="display: none"]'
_BLOCKS = "title, header, footer, main, nav, aside, address, figure, form, fieldset, details, summary, center, option"
_KEPT = ["p", "div", "article", "section", "br", "blockquote", "pre", "ul", "ol", "li", "dl", "dt", "dd"]
_KEPT += ["table", "caption", "figcaption", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))]
"""No emphasis and no links, whose marks would stand inside a value."""


def read(content: bytes, reading: Reading) -> Document:
    from bs4.dammit import EncodingDetector

    encoding = EncodingDetector.find_declared_encoding(content, is_html=True) or reading.encoding or "utf-8"
    try:
        return Document(as_text(content.decode(encoding).removeprefix("\ufeff")))
    except (UnicodeError, LookupError):
        raise unreadable(f"it is not {encoding} text; set 'encoding' (or --encoding) to its own") from None


def as_text(markup: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(f"<html>{markup}", "lxml")  # Or a page that is only a URL gets a warning.
    for tag in page.select(_UNSEEN):
        tag.extract()
    for tag in page.select("sup"):
        if tag.get_text()[:1].isdigit():  # A power or a footnote's mark would run into the number before it.
            tag.insert(0, "^")
    for tag in page.select(_BLOCKS):
        tag.name = "div"
    for layout in [table for table in page.select("table") if table.table or table.get("role") == "presentation"]:
        for tag in [layout, *(tag for tag in layout.select("tr, td, th") if tag.find_parent("table") is layout)]:
            tag.name = "div"
    plain: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False, "heading_style": "atx"}
    text = MarkdownConverter(convert=_KEPT, table_infer_header=True, bullets="-", **plain).convert_soup(page)
    lines = text.replace("\xa0", " ").replace("\xad", "").splitlines()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, lines))).strip()
