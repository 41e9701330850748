"""A correction of labels' scores, and how it is fitted. See docs/classification.md."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from prefixflow.pipeline.validation import Settings

Floats = NDArray[np.float64]
Classes = NDArray[np.intp]

_LEAST_LOG = -30
_FOLDS, _SHUFFLES = 5, 2
_MOST_FOR_A_MATRIX = 100
"""Labels."""


class Correction(Settings):
    """A label's logit is `scale * log score + matrix @ log scores + vote * its examples' vote + bias`."""

    form: str = "none"
    scale: float = 1
    bias: list[float] | None = None
    matrix: list[list[float]] | None = None
    vote: float = 0

    @classmethod
    def balanced(cls, mean_logs: Floats) -> Self:
        return cls(form="balanced", bias=(-mean_logs).tolist())

    def shares(self, logs: Floats, votes: Floats | None) -> Floats:
        """Each is [rows, labels]."""
        logits = self.scale * logs + (0 if votes is None else self.vote * votes)
        logits = logits + (logs @ np.array(self.matrix) if self.matrix else 0) + np.array(self.bias or 0)
        return _softmax(logits)


class Trial(Settings):
    """A form, on the known rows that each fold left out."""

    form: str
    log_loss: float
    accuracy: float


class _Form(NamedTuple):
    name: str
    removes_mean: bool = False
    bias: float = 0
    matrix: float = 0
    """These two are the variances of their parameters' priors. 0 leaves them out."""


def centered_logs(scores: Floats) -> Floats:
    """Of [rows, labels]."""
    logs: Floats = np.log(np.maximum(scores, np.exp(_LEAST_LOG)))
    logs -= logs.mean(axis=1, keepdims=True)
    return logs


def fit(logs: Floats, votes: Floats | None, right: Classes) -> tuple[Correction, list[Trial]]:
    """The form with the least log loss under cross-validation, fitted on all rows. No correction is one of them."""
    forms, trials = list(_forms(logs.shape[1])), []
    for form in forms:
        held_out = np.stack([_held_out(form, logs, votes, right, seed) for seed in range(_SHUFFLES)])
        loss = -np.log(np.maximum(held_out[:, np.arange(len(right)), right], np.exp(_LEAST_LOG))).mean()
        trials.append(Trial(form=form.name, log_loss=loss, accuracy=(held_out.argmax(2) == right).mean()))
    best = forms[int(np.argmin([trial.log_loss for trial in trials]))]
    return _fitted(best, logs, votes, right), trials


def _forms(labels: int) -> Iterator[_Form]:
    yield _Form("none")
    yield _Form("scale")
    yield _Form("scale and bias", bias=1)
    yield _Form("scale and a slight bias, without the mean", True, 0.2)
    yield _Form("scale and bias, without the mean", True, 4)
    for name, variance in (("a slight", 0.3), ("a", 1.5), ("a free", 8)) if labels <= _MOST_FOR_A_MATRIX else ():
        yield _Form(f"{name} matrix", True, 2, variance)


def _held_out(form: _Form, logs: Floats, votes: Floats | None, right: Classes, seed: int) -> Floats:
    """Each row's shares from a fit without it. Every label is spread evenly over the folds."""
    shuffled, folds = np.random.default_rng(seed).permutation(len(right)), np.empty(len(right), int)
    folds[shuffled[np.argsort(right[shuffled], kind="stable")]] = np.arange(len(right)) % _FOLDS
    shares = np.empty_like(logs)
    for out in (folds == fold for fold in range(_FOLDS)):
        correction = _fitted(form, logs[~out], None if votes is None else votes[~out], right[~out])
        shares[out] = correction.shares(logs[out], None if votes is None else votes[out])
    return shares


def _fitted(form: _Form, logs: Floats, votes: Floats | None, right: Classes) -> Correction:
    """Multinomial regression with a scale that all labels share, which no library's estimator has."""
    from scipy.optimize import minimize

    if form.name == "none":
        return Correction()
    labels, mean = logs.shape[1], logs.mean(axis=0) * form.removes_mean
    spread, wanted = max((logs - mean).std(), 1e-6), np.eye(labels)[right]
    scores, given = (logs - mean) / spread, np.zeros_like(logs) if votes is None else votes
    # In units of their priors, so that one penalty serves all.
    units = np.sqrt(np.repeat([25, 25, form.bias, form.matrix], [1, 1, labels, labels**2 * bool(form.matrix)]))

    def unpacked(point: Floats) -> tuple[float, float, Floats, Floats | None]:
        own = point * units
        return own[0], own[1], own[2 : 2 + labels], own[2 + labels :].reshape(labels, -1) if form.matrix else None

    def loss(point: Floats) -> tuple[float, Floats]:
        scale, vote, bias, matrix = unpacked(point)
        shares = _softmax(scale * scores + vote * given + bias + (0 if matrix is None else scores @ matrix))
        excess = shares - wanted
        slopes = [[(excess * scores).sum(), (excess * given).sum()], excess.sum(axis=0)]
        slopes += [] if matrix is None else [(scores.T @ excess).ravel()]
        surprise = -np.log(shares[wanted > 0] + 1e-300).sum()
        return surprise + point @ point / 2, np.concatenate(slopes) * units + point

    scale, vote, bias, matrix = unpacked(minimize(loss, np.zeros(len(units)), jac=True, method="L-BFGS-B").x)
    return Correction(
        form=form.name,
        scale=scale / spread,
        bias=(bias - (scale * mean + (0 if matrix is None else mean @ matrix)) / spread).tolist(),
        matrix=None if matrix is None else (matrix / spread).tolist(),
        vote=vote,
    )


def _softmax(logits: Floats) -> Floats:
    weights: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights
