"""What each penalized answer has had so far, kept on the device and brought up to date by each step's picks."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from prefixflow.engine.decoding.decoder import History
from prefixflow.engine.transfer import upload

_MOST = torch.iinfo(torch.int16).max - 2
"""A token's count stops at 16,382."""


@dataclass(slots=True)
class Counted:
    row: int
    tokens: int = 0
    """Of the answer. It may be one more than the host has seen."""


class HistoryTable:
    """A row is free again when nothing refers to its history."""

    def __init__(self) -> None:
        self.counts = torch.zeros(0, 0, dtype=torch.int16, device="cpu")
        """As `Choices.histories` has them."""
        self._counted: WeakKeyDictionary[History, Counted] = WeakKeyDictionary()

    def catch_up(self, histories: Sequence[History], logits: Tensor) -> list[Counted]:
        """Give each history a row, and count the tokens that were not picked here: its prompt, and forced ones."""
        if new := [history for history in dict.fromkeys(histories) if history not in self._counted]:
            self._add(new, logits)
        counted = [self._counted[history] for history in histories]
        behind = {h: own for h, own in zip(histories, counted, strict=True) if own.tokens < len(h.answer)}
        if behind:
            places = [np.add(own.row * logits.shape[1], h.answer[own.tokens :]) for h, own in behind.items()]
            distinct, times = np.unique(np.concatenate(places), return_counts=True)
            self._count(upload(distinct, logits.device), upload(times, logits.device))
            for history, own in behind.items():
                own.tokens = len(history.answer)
        return counted

    def count_picks(self, counted: Sequence[Counted], picks: Tensor) -> None:
        rows = upload([own.row for own in counted], picks.device, torch.int64)
        self._count(rows * self.counts.shape[1] + picks.clamp(min=0), 1)
        for own in counted:
            own.tokens += 1

    def _count(self, places: Tensor, times: Tensor | int) -> None:
        flat = self.counts.view(-1)
        flat[places] = (flat[places] + 2 * times).clamp(max=_MOST).to(flat.dtype)

    def _add(self, histories: list[History], logits: Tensor) -> None:
        used, (_, vocabulary) = {own.row for own in self._counted.values()}, logits.shape
        if (needed := len(used) + len(histories)) > len(self.counts):
            grown = logits.new_empty(max(needed, 2 * len(self.counts)), vocabulary, dtype=torch.int16)
            if used:
                grown[: len(self.counts)] = self.counts
            self.counts = grown
        rows = [row for row in range(len(self.counts)) if row not in used][: len(histories)]
        self.counts.index_fill_(0, upload(rows, logits.device, torch.int64), 0)
        places = [
            history.prompt.astype(np.int64) + row * vocabulary for history, row in zip(histories, rows, strict=True)
        ]
        self.counts.view(-1).index_fill_(0, upload(np.concatenate(places), logits.device), 1)
        self._counted.update(zip(histories, map(Counted, rows), strict=True))
