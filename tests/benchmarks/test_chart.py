import json

from benchmarks import chart
from benchmarks.race import Race, Standing
from benchmarks.report import Report
from prefixflow.engine.measure.ceiling import Ceiling


def test_the_chart_sets_prefixflow_against_the_faster_vllm_mode(tmp_path, monkeypatch):
    times = {"prefixflow": 4.0, "vllm-eager": 9.0, "vllm-compiled": 6.0}
    standings = [Standing(name, seconds, seconds / 4, 10, 1, False, 2, [seconds]) for name, seconds in times.items()]
    report = Report("tiny", "two cores", {}, 1, Ceiling(100, "mm"), [Race("notes", 2, 20, 10, 2, 300, standings)])
    labels = [bar["label"] for bar in chart.bars(json.loads(report.as_json()))]
    assert labels == ["4.0 s, 1.50 times as fast", "6.0 s", "3.0 s"]

    (tmp_path / "figures.json").write_text(report.as_json())
    monkeypatch.setattr("sys.argv", ["chart", str(tmp_path / "figures.json"), str(tmp_path / "chart.png")])
    chart.main()
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
