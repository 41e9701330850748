"""The words by which texts are compared, in any script."""

import re
import unicodedata

from bm25s.stopwords import STOPWORDS_EN_PLUS

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)
_STEM = 6


def terms(text: str) -> list[str]:
    """Words cut to their first letters, which stems any language roughly; in scripts without spaces, letter pairs."""
    found = []
    for run, word in _WORD.findall(_THOUSANDS.sub("", unicodedata.normalize("NFKC", text).casefold())):
        if run:
            found += [run[index : index + 2] for index in range(max(1, len(run) - 1))]
        elif word not in _STOP_WORDS:
            found.append((word.removesuffix("s")[:_STEM] or word) if word.isalpha() else word)
    return found
