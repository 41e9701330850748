"""A schema's regular expressions, which are JavaScript's, under an engine that cannot hang."""

from functools import lru_cache

import regex

from prefixflow.pipeline import limits

_TOKEN = regex.compile(
    r"\\[pPuxN]\{[^}]*\}|\\k<\w+>|\\c[A-Za-z]|\\.|\[\^\]|\[(?:\[:\w+:\]|\\.|[^\]])+\]|\(\?<?[=!]|\{\d*,\d*\}|\{\d+\}|.",
    regex.DOTALL,
)
_ESCAPE = regex.compile(r"\\(?:[ux]\{(\p{AHex}+)\}|k<(\w+)>|c([A-Za-z])|.)", regex.DOTALL)
_MULTILINE = regex.compile(r"\(\?[a-z]*m")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")


def matches(pattern: str, text: str) -> bool:
    """Raises `TimeoutError`."""
    return compiled(pattern).search(text, timeout=limits.SCHEMA_PATTERN_SECONDS) is not None


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> "regex.Pattern[str]":
    """Raises `ValueError`."""
    tokens = _TOKEN.findall(pattern)
    if _written_out(tokens) > limits.SCHEMA_PATTERN_PARTS:
        raise ValueError(f"the pattern {pattern!r} repeats past the limit of {limits.SCHEMA_PATTERN_PARTS:,} parts")
    # Python's $ also matches before a last line break, and `regex` takes {e} for a fuzzy match.
    respelled = {"$": "$" if _MULTILINE.search(pattern) else r"\Z", "[^]": r"[\s\S]", "{": r"\{"}
    try:
        return regex.compile("".join(respelled.get(token) or _ESCAPE.sub(_escape, token) for token in tokens))
    except (regex.error, RecursionError) as error:
        raise ValueError(f"the pattern {pattern!r} is not a regular expression: {error}") from None


def without_assertions(pattern: str) -> str:
    """With no look-around or word boundary, so that it matches all that it did, and more."""
    kept, depth = [], 0
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOK_AROUND:
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def _escape(found: "regex.Match[str]") -> str:
    code, group, control = found.groups()
    return rf"\U{code:0>8}" if code else rf"\g<{group}>" if group else chr(ord(control) % 32) if control else found[0]


def _written_out(tokens: list[str]) -> int:
    """Compiling has no timeout, and makes a copy for each repeat that must be there."""
    groups, last = [0], 0
    for token in tokens:
        if token.startswith("("):
            groups.append(0)
            continue
        if least := regex.match(r"\{(\d+)", token):
            groups[-1] -= last
            last *= max(1, int(least[1]))
        else:
            last = groups.pop() if token == ")" and len(groups) > 1 else 1
        groups[-1] += last
    return sum(groups)
