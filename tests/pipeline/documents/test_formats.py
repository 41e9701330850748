import io
import os
import random
import re
import shutil
import socket
import subprocess
import zipfile
from difflib import SequenceMatcher
from email.message import EmailMessage

import pytest
from reportlab import platypus
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfmetrics
from reportlab.pdfgen.canvas import Canvas

from prefixflow.pipeline import limits
from prefixflow.pipeline.documents.document import Reading
from prefixflow.pipeline.documents.formats import read
from prefixflow.pipeline.errors import RowError
from tests.documents import docx, pdf, scan

VOCABULARY = "the office shall file a sufficient affidavit before any transferable certificate of fulfilment is issued"
VOCABULARY += " notwithstanding conflicting responsibilities between subcontractors and their representatives"
PARAGRAPHS = [" ".join(random.Random(seed).choices(VOCABULARY.split(), k=90)) for seed in range(14)]
TABLE = [["Item", "Quantity", "Price"], ["Oak flooring", "120", "4,800"], ["Brass fittings", "36", "910"]]
CHINESE = "本合同自双方签字之日起生效有效期为三年一方如需终止应提前三十日书面通知另一方"
SOURCE = " ".join([*PARAGRAPHS, *(cell for row in TABLE for cell in row), CHINESE])


def words(text):
    return re.findall(r"[\u4e00-\u9fff]|[\w,]+", text)


def by_reportlab(_):
    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("STSong-Light"))
    columns = [platypus.Frame(40 + 260 * column, 40, 240, 760) for column in range(2)]
    templates = [platypus.PageTemplate("two", columns), platypus.PageTemplate("turned", columns[:1])]
    templates[1].onPage = lambda canvas, _: canvas.setPageRotation(90)
    story = [platypus.Paragraph(text) for text in PARAGRAPHS]
    story += [platypus.NextPageTemplate("turned"), platypus.PageBreak(), platypus.Spacer(1, 300), platypus.Table(TABLE)]
    story.append(platypus.Paragraph(CHINESE, ParagraphStyle("zh", fontName="STSong-Light", wordWrap="CJK")))
    platypus.BaseDocTemplate(file := io.BytesIO(), pageTemplates=templates).build(story)
    return file.getvalue()


def hyphenated(text):
    return re.sub(r"(\w{4})(?=\w{4})", "\\1\xad", text)


def by_chromium(folder):
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    if not subprocess.run(["fc-list", ":lang=zh"], capture_output=True).stdout:
        pytest.skip("there is no Chinese font")
    table = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in TABLE)
    style = "body {font: 15px 'DejaVu Serif'} @page turned {size: landscape; page-orientation: rotate-left}"
    (folder / "page.html").write_text(
        f"<meta charset=utf-8><style>{style}</style><div style='columns: 2; text-align: justify'>"
        f"<p>{'<p>'.join(map(hyphenated, PARAGRAPHS))}</div><div style='page: turned'><table>{table}</table>{CHINESE}"
    )
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    quiet += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, "--headless", *quiet, f"--user-data-dir={folder / 'profile'}", "--no-pdf-header-footer"]
    subprocess.run([*command, "--print-to-pdf=page.pdf", "page.html"], cwd=folder, check=True, capture_output=True)
    return (folder / "page.pdf").read_bytes()


def by_libreoffice(folder, ending=".pdf"):
    from docx import Document
    from docx.oxml.ns import qn

    office = shutil.which("soffice") or pytest.skip("LibreOffice is not installed")
    document = Document()
    document.styles["Normal"].font.name = "DejaVu Serif"
    document.element.xpath("//w:cols")[0].set(qn("w:num"), "2")
    for text in PARAGRAPHS:
        document.add_paragraph(hyphenated(text))
    turned = document.add_section()
    turned.page_width, turned.page_height = turned.page_height, turned.page_width
    document.element.xpath("//w:cols")[-1].set(qn("w:num"), "1")
    for row, cells in zip(document.add_table(3, 3).rows, TABLE, strict=True):
        for cell, text in zip(row.cells, cells, strict=True):
            cell.text = text
    document.add_paragraph(CHINESE)
    document.save(folder / "page.docx")
    command = [office, f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--convert-to", ending[1:]]
    subprocess.run([*command, "--outdir", "saved", "page.docx"], cwd=folder, check=True, capture_output=True)
    return (folder / "saved" / f"page{ending}").read_bytes()


@pytest.mark.parametrize(
    ("save", "ending"),
    [(by_reportlab, ".pdf"), (by_chromium, ".pdf"), *((by_libreoffice, each) for each in (".pdf", ".docx", ".html"))],
)
def test_a_saved_file_keeps_its_words_in_order_and_its_tables_as_rows(tmp_path, save, ending):
    text = read(save(tmp_path, *[ending] * (save is by_libreoffice)), ending, Reading()).text
    blocks = SequenceMatcher(None, words(SOURCE), words(text), autojunk=False).get_matching_blocks()
    print(f"{sum(block.size for block in blocks) / len(words(SOURCE)):.1%} of the words are kept")
    assert sum(block.size for block in blocks) >= 0.95 * len(words(SOURCE))
    assert CHINESE in "".join(text.split())
    assert all(row_words in map(words, text.splitlines()) for row_words in (words(" ".join(row)) for row in TABLE))


def test_a_pdf_has_its_pages_its_whole_words_and_what_was_typed_into_its_form():
    pages = "A well-known sub-\ncontractor, well-\nknown to Smith-\nJones.", "", "Third"
    document = read(pdf(*pages), ".pdf", Reading())
    texts = [(document.text[start:end], number) for start, end, number in document.pages]
    assert texts == [("A well-known subcontractor, well-known to Smith-Jones.", 1), ("", 2), ("Third", 3)]
    canvas = Canvas(file := io.BytesIO())
    canvas.drawString(60, 700, "Tenant:")
    canvas.acroForm.textfield(value="Harbor Bakery", x=120, y=690)
    canvas.save()
    assert words(read(file.getvalue(), ".pdf", Reading()).text) == ["Tenant", "Harbor", "Bakery"]


def test_a_web_page_is_its_visible_text_and_nothing_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        page = (
            f'<!DOCTYPE html SYSTEM "{url}"><meta charset=cp1252><link rel=stylesheet href={url}><script>no</script>'
            f"<header>Top</header><main>Caf\xe9 <b>Rose</b>_<a href={url}>Ltd</a><img src={url}></main><p hidden>no"
            "<table><tr><td>Left<td><table><tr><td>a<td>1<tr><td>b<td>2</table></table><ul><li>x<li>5<sup>1</sup></ul>"
        )
        text = read(page.encode("cp1252"), ".html", Reading()).text
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert text.split("\n\n")[:2] == ["Top", "Café Rose_Ltd"]
    assert "no" not in text
    assert {"| a | 1 |", "| b | 2 |", "- x", "- 5^1"} <= set(text.splitlines())


def test_a_mails_attachments_follow_its_body():
    inner, mail = EmailMessage(), EmailMessage()
    inner["From"], inner["Subject"] = "c@example.com", "Earlier"
    inner.set_content("<p>Forwarded <b>words</b></p>", subtype="html")
    mail["From"], mail["To"], mail["Cc"] = "Büro <a@example.com>", "b@example.com", "c@example.com"
    mail["Subject"], mail["Date"] = "Grüße", "Tue, 3 Mar 2026 10:00:00 +0100"
    mail.set_content("Stub")
    mail.add_alternative("<p>Siehe Anhänge.</p>", subtype="html")
    for name, content in {"a.PDF": pdf("One", "Two"), "b.docx": docx("Word"), "c.xlsx": b"PK"}.items():
        mail.add_attachment(content, "application", "octet-stream", filename=name)
    mail.add_attachment(inner)
    document = read(mail.as_bytes(), ".eml", Reading())
    assert document.text.split("\n\n") == [
        *("Siehe Anhänge.", "[Attachment: a.PDF]\nOne", "Two", "[Attachment: b.docx]\nWord"),
        *("[Attachment, not read: c.xlsx]", "[Attached mail from c@example.com: Earlier]", "Forwarded words"),
    ]
    assert [(document.text[start:end], page) for start, end, page in document.pages] == [("One", 1), ("Two", 2)]
    assert document[2:6] == (
        mail["Subject"],
        mail["From"],
        ["b@example.com", "c@example.com"],
        "2026-03-03T10:00:00+01:00",
    )


def scan_in_a_form():
    canvas = Canvas(file := io.BytesIO())
    canvas.beginForm("scan")
    canvas.drawImage(ImageReader(scan("Scanned")), 0, 0, 10, 10)
    canvas.endForm()
    canvas.scale(40, 40)
    canvas.doForm("scan")
    canvas.save()
    return file.getvalue()


def test_what_cannot_be_read_says_why(monkeypatch):
    monkeypatch.setattr("prefixflow.pipeline.documents.pdf.DOCUMENT_PAGES", 2)
    monkeypatch.setattr("prefixflow.pipeline.documents.docx.DOCUMENT_BYTES", limits.DOCUMENT_BYTES // 500)
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as package:
        package.writestr("word/document.xml", bytes(2_000_000))
    (mail := EmailMessage()).add_attachment(b"%PDF-", "application", "pdf", filename="bill.pdf")
    for content, ending, code, cause in [
        (pdf("Secret", encrypt="word"), ".pdf", "unreadable_document", "locked"),
        (pdf("Cut")[:300], ".pdf", "unreadable_document", "damaged"),
        (pdf("1", "2", "3"), ".pdf", "unreadable_document", "3 pages, but the limit is 2"),
        (pdf("Typed", scan("Scanned")), ".pdf", "no_text", "page 2 is a scan"),
        (scan_in_a_form(), ".pdf", "no_text", "page 1 is a scan"),
        (docx("Cut")[:900], ".docx", "unreadable_document", "damaged"),
        (b"\xd0\xcf\x11\xe0", ".docx", "unreadable_document", "locked"),
        (bomb.getvalue(), ".docx", "unreadable_document", "unpacks to 2,000,000 bytes"),
        (b"<p>caf\xe9", ".html", "unreadable_document", "set 'encoding'"),
        (b"\0\1\2", ".eml", "unreadable_document", "no headers"),
        (mail.as_bytes(), ".eml", "unreadable_document", "attachment bill.pdf: it is damaged"),
    ]:
        with pytest.raises(RowError, match=cause) as raised:
            read(content, ending, Reading())
        assert raised.value.code == code


@pytest.mark.skipif(not shutil.which("tesseract"), reason="Tesseract is not installed")
def test_ocr_reads_scanned_pages_and_only_those():
    content = pdf("Typed page", scan("The rent is 950 pounds a month."))
    assert read(content, ".pdf", Reading(ocr=True)).text == "Typed page\n\nThe rent is 950 pounds a month."
    assert read(content, ".pdf", Reading(ocr=False)).text.strip() == "Typed page"
