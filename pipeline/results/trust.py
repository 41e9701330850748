"""How far a task's labels can be trusted: against simple baselines, and by their confidence."""

import math
from array import array
from collections import Counter
from typing import Any

import numpy as np

WANTED = (0.8, 0.9, 0.95, 0.99)
_Z, _BINS, _LEAST_ROWS = 1.96, 10, 10


def interval(accuracy: float, rows: int) -> list[float]:
    """Wilson's, at 95%."""
    middle = accuracy + _Z**2 / (2 * rows)
    reach = _Z * math.sqrt(accuracy * (1 - accuracy) / rows + (_Z / (2 * rows)) ** 2)
    return [min(1.0, max(0.0, (middle + side * reach) / (1 + _Z**2 / rows))) for side in (-1, 1)]


class Trust:
    def __init__(self) -> None:
        self._expected, self._nearest = Counter[str](), Counter[bool]()
        self._confidences, self._is_right = array("d"), array("b")

    def add(self, expected: str, answer: str | None, confidence: float | None, nearest: str | None) -> None:
        self._expected[expected] += 1
        if nearest is not None:
            self._nearest[nearest == expected] += 1
        if confidence is not None:
            self._confidences.append(confidence)
            self._is_right.append(answer == expected)

    def result(self) -> dict[str, Any]:
        rows = self._expected.total()
        baselines = {"commonest_label": max(self._expected.values()) / rows}
        baselines |= {"nearest_example": self._nearest[True] / rows} if self._nearest else {}
        return {"baselines": baselines} | (self._by_confidence(rows) if self._confidences else {})

    def _by_confidence(self, rows: int) -> dict[str, Any]:
        """A row that failed is covered by no threshold."""
        order = np.argsort(self._confidences)[::-1]
        confidence, is_right = np.array(self._confidences)[order], np.array(self._is_right)[order]
        bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
        error = np.abs(np.bincount(bins, confidence - is_right)).sum() / len(confidence)
        # A threshold takes in every row of its confidence.
        ends = np.flatnonzero(np.append(confidence[1:] < confidence[:-1], True))
        accuracy = is_right.cumsum()[ends] / (ends + 1)

        def point(at: int) -> dict[str, float]:
            values = confidence[ends[at]], (ends[at] + 1) / rows, accuracy[at]
            return dict(zip(("confidence", "coverage", "accuracy"), map(float, values), strict=True))

        reached = {w: np.flatnonzero((accuracy >= w) & (ends + 1 >= min(_LEAST_ROWS, len(order)))) for w in WANTED}
        steps = np.unique(np.searchsorted(ends, np.linspace(0, len(order) - 1, 21)[1:]))
        return {
            "calibration_error": float(error),
            "thresholds": [{"wanted": wanted} | point(own[-1]) for wanted, own in reached.items() if len(own)],
            "coverage": list(map(point, steps)),
        }
