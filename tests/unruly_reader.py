"""Stands for a parser that crashes or hangs, by the file's name. A child process imports it."""

import os
import signal
import time

from prefixflow.pipeline.documents.document import Document


def convert(file, _):
    if file.endswith("crash.pdf"):
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(60 * file.endswith("hang.pdf"))
    return Document("fine")
