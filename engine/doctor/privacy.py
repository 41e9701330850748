"""A report is made to be pasted in public, and libraries' messages may quote anything."""

import getpass
import os
import re
from contextlib import suppress
from pathlib import Path

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8
_HIDDEN = "***"
_PATTERNS = (
    (r"(?<=://)[^/\s]+@", ""),
    (r"(://[^\s?]+)\?\S+", r"\1"),
    (r"\bhf_[A-Za-z0-9]{16,}", _HIDDEN),
    (r"[\x00-\x1f\x7f-\x9f]", " "),
)


def for_the_public(text: str, model: str | None) -> str:
    """Without secrets, the user's name, their home folder, or the folders above a local model."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, _HIDDEN)
    for pattern, instead in _PATTERNS:
        text = re.sub(pattern, instead, text)
    if model and Path(model).is_absolute():
        text = text.replace(model, Path(model).name)
    with suppress(RuntimeError):  # A container's user may have neither a home nor a name.
        if (home := Path.home()).name:
            text = re.sub(rf"{re.escape(str(home))}\b", "~", text)
    with suppress(KeyError, OSError):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(getpass.getuser())}(?![A-Za-z0-9])", "USER", text)
    return text
