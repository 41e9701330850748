import pytest
from scipy.stats import binomtest

from prefixflow.pipeline.results.trust import Trust, interval


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (5, 5), (61, 100), (990, 1000)])
def test_the_interval_is_wilsons(right, rows):
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert interval(right / rows, rows) == pytest.approx(list(expected), abs=1e-4)


def test_thresholds_and_the_calibration_error_by_hand():
    trust = Trust()
    for confidence, right, wrong in [(0.95, 20, 0), (0.75, 7, 3), (0.45, 2, 7)]:
        for answer in "a" * right + "b" * wrong:
            trust.add("a", answer, confidence, nearest=answer)
    trust.add("b", None, None, nearest="b")
    result = trust.result()
    assert result["baselines"] == {"commonest_label": 39 / 40, "nearest_example": 30 / 40}
    assert result["calibration_error"] == pytest.approx((1 + 0.5 + 2.05) / 39)
    points = {each.pop("wanted"): tuple(each.values()) for each in result["thresholds"]}
    assert points == {0.8: (0.75, 0.75, 0.9), 0.9: (0.75, 0.75, 0.9), 0.95: (0.95, 0.5, 1), 0.99: (0.95, 0.5, 1)}
