"""Scanned pages, by Tesseract."""

import os
import shutil
import subprocess
from typing import Any

from prefixflow.pipeline.documents.document import unreadable
from prefixflow.pipeline.errors import JobError

_DOTS_AN_INCH, _POINTS_AN_INCH, _LONGEST_SIDE = 300, 72, 6000


def check_tesseract(ocr: bool | str) -> None:
    """Raises `JobError`."""
    if not shutil.which("tesseract"):
        raise JobError("'ocr' needs Tesseract: apt install tesseract-ocr, or brew install tesseract")
    known = subprocess.run(["tesseract", "--list-langs"], capture_output=True, text=True).stdout.splitlines()[1:]
    for language in set(_languages(ocr).split("+")).difference(known):
        package = f"tesseract-ocr-{language.replace('_', '-')}"
        raise JobError(f"ocr: Tesseract has {', '.join(known)}, but no '{language}': apt install {package}")


def recognize(page: Any, ocr: bool | str) -> str:
    """The text on a PDFium page, whichever way up it is."""
    scale = min(_DOTS_AN_INCH / _POINTS_AN_INCH, _LONGEST_SIDE / max(page.get_size()))
    pixels = page.render(scale=scale, grayscale=True).to_numpy()
    image = b"P5 %d %d 255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()
    command = ["tesseract", "stdin", "stdout", "-l", _languages(ocr), "--psm", "1", "--dpi", str(_DOTS_AN_INCH)]
    # Each core has a file of its own.
    done = subprocess.run(command, input=image, capture_output=True, env=os.environ | {"OMP_THREAD_LIMIT": "1"})
    if done.returncode:
        raise unreadable(f"Tesseract ended with status {done.returncode}")
    return str(done.stdout, "utf-8").strip()


def _languages(ocr: bool | str) -> str:
    return ocr if isinstance(ocr, str) else "eng"
