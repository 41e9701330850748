"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from prefixflow.pipeline.records import Answer

Item = TypeVar("Item")


def _style() -> dict[str, Any]:
    """A log file gets a line now and then, not ten a second."""
    return {"dynamic_ncols": True, "smoothing": 0, "miniters": 0, "mininterval": 0.2 if sys.stderr.isatty() else 30}


def counting(items: Iterable[Item], label: str, unit: str, total: int | None = None) -> Iterable[Item]:
    """`items`, with a bar that appears only if they take a while."""
    return tqdm(items, desc=label, unit=f" {unit}", total=total, delay=2, leave=False, **_style())


class AnswerBar:
    """Rows answered, tokens a second, the share of prompt tokens reused, and the time left."""

    def __init__(self, total: int, done: int, unit: str) -> None:
        shape = "{desc}: {percentage:3.0f}%|{bar}| {n:,}/{total:,} {unit}{postfix}, {remaining} left"
        self._bar = tqdm(desc="Answering", total=total, initial=done, unit=unit, bar_format=shape, **_style())
        self._prompt = self._cached = self._forward = 0
        self._usd = 0.0

    def add(self, forward_tokens: int, finished: Sequence[Answer]) -> None:
        self._prompt += sum(answer.prompt_tokens for answer in finished)
        self._cached += sum(answer.cached_tokens for answer in finished)
        self._forward += forward_tokens
        rate = self._forward / max(self._bar.format_dict["elapsed"], 1e-3)
        reused = self._cached / max(self._prompt, 1)
        self._usd += sum(answer.usd or 0 for answer in finished)
        spent = f", ${self._usd:,.4f} so far" if self._usd else ""
        self._bar.set_postfix_str(f"{rate:,.0f} tokens/s computed, {reused:.0%} reused{spent}", refresh=False)
        self._bar.update(sum(not answer.is_follow_up for answer in finished))

    def close(self) -> None:
        self._bar.close()
