"""Documents as programs save them, from texts of our own."""

import io

from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas


def pdf(*pages, **settings):
    """Each page is its lines, or an image."""
    canvas = Canvas(file := io.BytesIO(), invariant=True, **settings)
    for page in pages:
        if isinstance(page, str):
            for number, line in enumerate(page.splitlines()):
                canvas.drawString(60, 780 - 18 * number, line)
        else:
            canvas.drawImage(ImageReader(page), 0, 0, 595, 842)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def scan(text):
    import pypdfium2

    return pypdfium2.PdfDocument(pdf(text))[0].render(scale=2).to_pil()


def docx(*blocks):
    """Each block is a paragraph, or a table's rows."""
    from docx import Document

    document = Document()
    for block in blocks:
        if isinstance(block, str):
            document.add_paragraph(block)
        else:
            for row, cells in zip(document.add_table(len(block), len(block[0])).rows, block, strict=True):
                for cell, text in zip(row.cells, cells, strict=True):
                    cell.text = text
    document.save(file := io.BytesIO())
    return file.getvalue()


def folder_of(path, files):
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        (path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
