"""The numbers that a text holds, however it writes them."""

import re
from decimal import Decimal

_NUMERAL = re.compile(r"\d+(?:[.,]\d+)*")
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?!,?\d)")
_NOTATIONS = (
    (re.compile(r"\d+((,\d\d)*(,\d{3})+)?(\.\d+)?"), str.maketrans({",": None})),
    (re.compile(r"\d+(\.\d{3})*(,\d+)?"), str.maketrans({".": None, ",": "."})),
)
_UNITS = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
MONTHS = "january february march april may june july august september october november december"
NUMBER_WORDS = {
    word: Decimal(first + step * index)
    for words, first, step in ((_UNITS, 0, 1), (_TENS, 20, 10))
    for index, word in enumerate(words.split())
}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MONTH = re.compile("|".join(rf"\b({month}|{month[:3]})\b" for month in MONTHS.split()), re.IGNORECASE)
_TOKEN = re.compile(rf"{_NUMERAL.pattern}|\w+|[.;]")


def without_separators(text: str) -> str:
    """`86,835,900.27` as JSON spells it. A model that copies the comma ends its number there."""
    return _GROUPED.sub(lambda found: found[0].replace(",", ""), text)


def numerals(text: str) -> list[set[Decimal]]:
    """What each number in digits may mean: `1,500` is also one and a half. `3.4.1850` is three numbers."""
    found = []
    for numeral in _NUMERAL.findall(text):
        values = {Decimal(numeral.translate(table)) for form, table in _NOTATIONS if form.fullmatch(numeral)}
        found += [values] if values else [{Decimal(part)} for part in re.split("[.,]", numeral)]
    return found


def numbers(text: str) -> set[Decimal]:
    """Every value that the text gives in digits or in English: `forty-two`, `3 million`, or a month."""
    found = set[Decimal]().union(*numerals(text), (Decimal(month.lastindex or 0) for month in _MONTH.finditer(text)))
    total = group = Decimal(0)
    for token in _TOKEN.findall(text.casefold()):
        if scale := SCALES.get(token) or SCALES.get(token.removesuffix("s")):
            group = (group or Decimal(1)) * scale
            total, group = (total, group) if scale == SCALES["hundred"] else (total + group, Decimal(0))
        elif token in NUMBER_WORDS:
            group += NUMBER_WORDS[token]
        elif token != "and":
            total, group = Decimal(0), max(numerals(token)[0]) if token[0].isdecimal() else Decimal(0)
            continue
        found |= {total + group} if total + group or token == "zero" else set()
    return found
