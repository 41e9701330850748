"""Reading a folder of PDFs, against PDFium alone on the same cores: `python -m benchmarks.documents`."""

import argparse
import multiprocessing
import os
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pypdfium2

from benchmarks.tasks.fields import write_pdf
from prefixflow.pipeline.job.options import Options
from prefixflow.pipeline.job.spec import Job
from prefixflow.pipeline.run.checked_job import check_job

_WORDS = "the tenant shall pay rent for each room and keep its doors windows and floors in good repair".split()  # noqa: SIM905


def _text_of(file: Path) -> str:
    return "".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(file))


def _read(folder: Path, cache: Path) -> tuple[float, list[float]]:
    """The seconds, and the megabytes of this process after each batch."""
    started, job = time.perf_counter(), Job(input=folder, document="text", tasks={"summary": "Summarize it."})
    batches = check_job(job, Options(cache_dir=str(cache))).input.batches()
    sizes = [psutil.Process().memory_info().rss / 1e6 for _ in batches]
    return time.perf_counter() - started, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=2000)
    count = parser.parse_args().files
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "pdfs")).mkdir()
        own, files = random.Random(0), [folder / f"{number}.pdf" for number in range(count)]
        write_pdf(files[0], ". ".join(" ".join(own.choices(_WORDS, k=14)) for _ in range(800)), {})
        content = files[0].read_bytes()
        for file in files:  # A comment makes each another file to the cache.
            file.write_bytes(content + f"% {file.name}\n".encode())
        started = time.perf_counter()
        with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
            characters = sum(map(len, pool.imap(_text_of, files, 8)))
        alone = time.perf_counter() - started
        first, sizes = _read(folder, Path(scratch, "cache"))
        for file in files[::100]:
            file.write_bytes(file.read_bytes() + b"% edited\n")
        second, _ = _read(folder, Path(scratch, "cache"))
    print(f"{count:,} PDFs of 20 pages, {characters / 1e6:,.0f} million characters; PDFium alone: {alone:.1f} s")
    print(f"first night: {first:.1f} s, {first / alone:.2f} times that; with 1% edited: {second:.1f} s")
    print(f"memory: {max(sizes[: len(sizes) // 4]):,.0f} MB in the first quarter, {max(sizes):,.0f} MB in all")


if __name__ == "__main__":
    main()
