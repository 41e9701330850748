from collections import Counter

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.shapes import make_workload


def test_a_shape_gives_the_tree_it_promises() -> None:
    # With so few tokens to draw from, siblings would often share by chance.
    workload = make_workload("5x1,3x4,2x3", new_tokens=7, vocabulary=4)
    nodes = {tuple(row.prompt[:depth]) for row in workload.rows for depth in range(1, len(row.prompt) + 1)}
    widths = Counter(map(len, nodes))
    assert [widths[depth] for depth in sorted(widths)] == [1] * 5 + [4] * 3 + [12] * 2
    assert [(len(row.prompt), row.max_tokens) for row in workload.rows] == [(10, 7)] * 12


def test_a_shape_gives_the_same_rows_each_time() -> None:
    assert make_workload("4x3,2x2", 1, 50) == make_workload("4x3,2x2", 1, 50)


@pytest.mark.parametrize("shape", ["", "20", "0x4", "4x0", "4x2,", "4x2x2", "4x51"])
def test_a_bad_shape_is_refused_by_name(shape: str) -> None:
    with pytest.raises(BenchmarkError, match=f"shape {shape}:"):
        make_workload(shape, 1, 50)
