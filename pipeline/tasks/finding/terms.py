"""The words by which texts are compared, in any script."""

import unicodedata
from functools import cache

import regex

UNSPACED = r"\p{Line_Break=Complex_Context}\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\u30fc"
_WORD = regex.compile(rf"(?V1)([{UNSPACED}]+)|([\p{{L}}\p{{N}}--[{UNSPACED}]][\w--[_{UNSPACED}]]*)")
_OPTIONAL = regex.compile(
    r"(?V1)(?<=\d),(?=\d{3}\b)|[\p{Join_Control}\u00ad\u0640]|[\p{Mn}&&[\p{Block=Arabic}\p{Block=Hebrew}]]"
)
"""What one writer puts inside a word and another leaves out, such as Arabic's vowel marks."""
_STEM = 6
_SAMPLE = 4000


def is_english(text: str) -> bool:
    """Whether it begins with English prose, of which about two words in five are stop words."""
    words = [run or word for run, word in _WORD.findall(text[:_SAMPLE].casefold())]
    return 5 * sum(len(word) > 1 and word in _stop_words() for word in words) >= len(words)


def terms(text: str, *, whole: bool = False) -> list[str]:
    """Words cut to their first letters, which stems any language roughly; in scripts without spaces, letter pairs."""
    found = []
    for run, word in _WORD.findall(_OPTIONAL.sub("", unicodedata.normalize("NFKC", text).casefold())):
        if run:
            found += [run[index : index + 2] for index in range(max(1, len(run) - 1))]
        elif word not in _stop_words():
            found.append(word if whole or any(map(str.isdigit, word)) else word.removesuffix("s")[:_STEM] or word)
    return found


@cache
def _stop_words() -> frozenset[str]:
    from bm25s.stopwords import STOPWORDS_EN_PLUS  # It brings scipy, which most jobs need not wait for.

    return frozenset(STOPWORDS_EN_PLUS)
