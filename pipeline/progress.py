"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

from prefixflow.pipeline.records import Answer

Item = TypeVar("Item")
Part = TypeVar("Part", bound=Sized)


def _screen() -> TextIO | None:
    """Where someone watches. A notebook shows standard error as a fault."""
    return sys.stderr if sys.stderr.isatty() else sys.stdout if "ipykernel.zmqshell" in sys.modules else None


def _style() -> dict[str, Any]:
    """A log file gets a line now and then, not ten a second."""
    screen = _screen()
    return {"file": screen, "dynamic_ncols": True, "smoothing": 0, "miniters": 0, "mininterval": 0.2 if screen else 30}


def glimpse(line: str) -> None:
    """For someone who watches. It may quote a row, so no log gets it."""
    if screen := _screen():
        tqdm.write("".join(c if c.isprintable() else " " for c in line), screen)


def counting(items: Iterable[Item], label: str, unit: str, total: int | None = None) -> Iterable[Item]:
    """`items`, with a bar that appears only if they take a while."""
    return tqdm(items, desc=label, unit=f" {unit}", total=total, delay=2, leave=False, **_style())


def counting_parts(parts: Iterable[Part], label: str, unit: str, total: int) -> Iterator[Part]:
    """The same for items that come several at a time."""
    with tqdm(desc=label, unit=f" {unit}", total=total, delay=2, leave=False, **_style()) as bar:
        for part in parts:
            yield part
            bar.update(len(part))


class AnswerBar:
    """Rows answered, the time left, how they fare, tokens a second, and the share of prompt tokens reused."""

    def __init__(self, total: int, done: int, unit: str) -> None:
        shape = "{desc}: {percentage:3.0f}%|{bar:10}| {n:,}/{total:,} {unit}, {remaining} left{postfix}"
        self._bar = tqdm(desc="Answering", total=total, initial=done, unit=unit, bar_format=shape, **_style())
        self._prompt = self._cached = self._forward = 0
        self._usd = 0.0

    def add(self, forward_tokens: int, finished: Sequence[Answer], news: str) -> None:
        self._prompt += sum(answer.prompt_tokens for answer in finished)
        self._cached += sum(answer.cached_tokens for answer in finished)
        self._forward += forward_tokens
        rate = self._forward / max(self._bar.format_dict["elapsed"], 1e-3)
        reused = self._cached / max(self._prompt, 1)
        self._usd += sum(answer.usd or 0 for answer in finished)
        spent = f", ${self._usd:,.4f} so far" if self._usd else ""
        self._bar.set_postfix_str(f"{news}{rate:,.0f} tokens/s, {reused:.0%} reused{spent}", refresh=False)
        self._bar.update(sum(not answer.is_follow_up for answer in finished))

    def close(self) -> None:
        self._bar.close()
