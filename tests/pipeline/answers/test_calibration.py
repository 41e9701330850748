import numpy as np
import pytest
from scipy.special import softmax

from prefixflow.pipeline.answers.calibration import centered_logs, fit


def draw(seed, rows, shares, lean=0, signal=2.0):
    """Scores that are exact posteriors, but for a `lean`."""
    rng, labels = np.random.default_rng(seed), len(shares)
    right = rng.choice(labels, rows, p=shares)
    seen = signal * np.eye(labels)[right] + rng.normal(size=(rows, labels))
    return centered_logs(softmax(signal * seen + np.log(shares) + lean, axis=1)), right


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("shares", "lean"), [([0.25] * 4, [6, 0, -3, 0]), ([0.25] * 4, 0), ([0.9, 0.05, 0.03, 0.02], 0)]
)
def test_a_fit_comes_near_the_best_possible_and_its_confidence_is_honest(seed, shares, lean):
    logs, right = draw(seed, 100, shares, np.array(lean))
    correction, trials = fit(logs, None, right)
    assert "none" in [trial.form for trial in trials]
    new, right = draw(99, 5000, shares, np.array(lean))
    found = correction.shares(new, None)
    accuracy = (found.argmax(1) == right).mean()
    assert accuracy > (draw(99, 5000, shares)[0].argmax(1) == right).mean() - 0.03
    assert found.max(1).mean() == pytest.approx(accuracy, abs=0.06)


def test_the_examples_vote_wins_where_the_scores_say_nothing():
    votes, right = draw(0, 100, [0.25] * 4, signal=3)
    noise, _ = draw(1, 100, [0.25] * 4)
    correction, _ = fit(noise, votes, right)
    assert (correction.shares(noise, votes).argmax(1) == right).mean() > 0.9
