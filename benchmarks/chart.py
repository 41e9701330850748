"""Draws the README's chart from the JSON of `python -m benchmarks.throughput`."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import vl_convert

_COLORS = {"prefixflow": "#2563eb", "vLLM, better mode": "#9ca3af", "the arithmetic alone": "#e5e7eb"}


def bars(report: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for race in report["races"]:
        seconds = {standing["contender"]: standing["seconds"] for standing in race["standings"]}
        peer = min(value for name, value in seconds.items() if name.startswith("vllm"))
        least = race["flops"] / report["ceiling"]["flops_per_second"]
        for name, value in zip(_COLORS, (seconds["prefixflow"], peer, least), strict=True):
            gain = f", {peer / value:.2f} times as fast" if name == "prefixflow" else ""
            yield {"workload": race["workload"], "name": name, "seconds": value, "label": f"{value:.1f} s{gain}"}


def chart(report: Mapping[str, Any]) -> dict[str, Any]:
    scale = {"domain": list(_COLORS), "range": list(_COLORS.values())}
    color = {"field": "name", "scale": scale, "legend": {"title": None, "orient": "bottom"}}
    return {
        "title": {
            "text": "Engine seconds: less is better",
            "subtitle": [f"{report['model']}, medians of {report['repeats']}", report["hardware"]],
            "anchor": "start",
        },
        "data": {"values": list(bars(report))},
        "width": 520,
        "height": {"step": 18},
        "encoding": {
            "y": {"field": "workload", "sort": None, "title": None, "axis": {"labelFontSize": 12, "ticks": False}},
            "yOffset": {"field": "name", "sort": None},
            "x": {"field": "seconds", "type": "quantitative", "axis": {"title": None, "grid": False}},
        },
        "layer": [
            {"mark": "bar", "encoding": {"color": color}},
            {"mark": {"type": "text", "align": "left", "dx": 4}, "encoding": {"text": {"field": "label"}}},
        ],
        "config": {"view": {"stroke": None}},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="written by --json, in a run with --vllm")
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    arguments = parser.parse_args()
    arguments.picture.write_bytes(vl_convert.vegalite_to_png(chart(json.loads(arguments.figures.read_text())), scale=2))


if __name__ == "__main__":
    main()
