"""Serves a step's reads from its logits, on the device, with one transfer to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prefixflow.engine.decoding.choices import CHOICE, GREEDY_CHOICE, Choices, Picker
from prefixflow.engine.decoding.decoder import Read, Reading
from prefixflow.engine.decoding.penalties import HistoryTable
from prefixflow.engine.decoding.picking import pick
from prefixflow.engine.decoding.search import Floats
from prefixflow.engine.decoding.settings import GREEDY
from prefixflow.engine.step import Scored
from prefixflow.engine.transfer import Download, upload

_TINY = 1e-20
"""Settings are kept from this to its inverse, within which float32 neither overflows nor rounds them to 0."""
_NO_MASKS = np.empty((0, 0), np.int32)
_NOTHING = Scored(np.empty(0, np.int64), np.empty(0, np.int64))


class Readout:
    """A step's readings on their way to the host. Only `wait` blocks."""

    def __init__(self, reads: Sequence[Read], picks: Tensor, logprobs: Tensor, rankings: Tensor) -> None:
        self.picks = picks
        """The next tokens [reads], still on the device."""
        self._reads, self._scores, self._ranking_shape = reads, len(logprobs), rankings.shape
        self._download = Download(torch.cat([picks.int(), logprobs.view(torch.int32), rankings.flatten()]))

    def wait(self) -> tuple[list[Reading], Floats]:
        """A reading for each read, and the log-probabilities of the tokens that were scored beside them."""
        picks, scores, rankings = np.split(self._download.wait(), [len(self._reads), len(self._reads) + self._scores])
        readings, logprobs = list(map(Reading, picks.tolist())), scores.view(np.float32).astype(np.float64)
        tokens, values = rankings.reshape(self._ranking_shape)
        ranked = zip(tokens.tolist(), values.view(np.float32).tolist(), strict=True)
        for row, read in enumerate(self._reads):
            if read.top is not None or read.scored:
                ranking = [] if read.top is None else list(zip(*next(ranked), strict=True))[: 1 + read.top]
                own, logprobs = np.split(logprobs, [len(read.scored)])
                readings[row] = Reading(readings[row].token, own.tolist(), ranking)
        return readings, logprobs


class Sampler:
    def __init__(self, picker: Picker = pick) -> None:
        self._pick, self._histories = picker, HistoryTable()

    def read(self, logits: Tensor, reads: Sequence[Read], scored: Scored | None = None) -> Readout:
        """Queue the work. `logits` [rows, vocabulary] may be overwritten, and the reads are for its first rows."""
        logits, device = logits.float(), logits.device
        if not len(logits):
            none = logits.new_empty(0)
            return Readout(reads, none.long(), none, none.int().view(2, 0, 0))
        scored = _with_own(scored or _NOTHING, reads)
        table = _table(reads, *logits.shape)
        table["is_scored"][scored.rows] = 1
        rows, tokens = upload(np.stack(scored), device)
        scores = logits[rows, tokens]
        ranked = [row for row, read in enumerate(reads) if read.top is not None]
        unfiltered = logits[upload(ranked, device)].log_softmax(-1) if ranked else None

        penalized = {row: read.history for row, read in enumerate(reads) if read.history}
        counted = self._histories.catch_up(list(penalized.values()), logits)
        table["history"][list(penalized)] = [own.row for own in counted]
        # The device is running the step by now, so it need not wait for the masks.
        matched = {row: read.matcher for row, read in enumerate(reads) if read.matcher is not None}
        matchers = list(matched.values())
        table["mask"][list(matched)] = range(len(matched))
        masks = matchers[0].masks(matchers) if matchers else _NO_MASKS
        picks, normalizers = self._pick(logits, Choices(table, self._histories.counts, masks))

        picks = picks[: len(reads)]
        rankings = picks.new_empty(2, 0, 0, dtype=torch.int32)
        if unfiltered is not None:
            rankings = _rank(unfiltered, picks, ranked, [reads[row] for row in ranked])
        readout = Readout(reads, picks, scores - normalizers[rows], rankings)
        if counted:  # Last, since a step that runs out of memory is read again.
            self._histories.count_picks(counted, picks[upload(list(penalized), device)])
        return readout


def _with_own(scored: Scored, reads: Sequence[Read]) -> Scored:
    """The reads' own scored tokens, and then the others."""
    own = [(np.full(len(read.scored), row), read.scored) for row, read in enumerate(reads) if read.scored]
    return Scored(*map(np.concatenate, zip(*own, scored, strict=True))) if own else scored


def _table(reads: Sequence[Read], rows: int, vocabulary: int) -> np.ndarray[tuple[int, ...], np.dtype[np.void]]:
    table = GREEDY_CHOICE.repeat(rows)
    if special := {row: read for row, read in enumerate(reads) if read.sampling is not GREEDY}:
        table[list(special)] = np.array([_choice(read, vocabulary) for read in special.values()], CHOICE)
    return table


def _choice(read: Read, vocabulary: int) -> tuple[float, ...]:
    own = read.sampling
    filters = own.temperature and _bounded(own.temperature), _bounded(own.top_p), own.min_p
    subtracted = own.presence_penalty, own.frequency_penalty
    penalties = _bounded(own.repetition_penalty), *(_bounded(each, -1 / _TINY) for each in subtracted)
    return *filters, *penalties, own.top_k if own.top_k < vocabulary else 0, -1, -1, 0, read.draw


def _bounded(setting: float, least: float = _TINY) -> float:
    return min(max(setting, least), 1 / _TINY)


def _rank(logprobs: Tensor, picks: Tensor, rows: list[int], reads: Sequence[Read]) -> Tensor:
    """[2, rows, 1 + top], int32: each row's pick and its likeliest tokens, and the bits of their log-probabilities."""
    places, given = upload([rows, [-1 if read.given is None else read.given for read in reads]], picks.device)
    top = min(logprobs.shape[1], max(read.top or 0 for read in reads))
    first = given.where(given >= 0, picks[places].clamp(min=0))
    tokens = torch.cat([first[:, None], logprobs.topk(top).indices], dim=1)
    return torch.stack([tokens.int(), logprobs.gather(1, tokens).view(torch.int32)])
