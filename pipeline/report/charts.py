"""Vega-Lite charts, drawn here as SVG so that the page needs no script. Their colors are the page's CSS variables."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import vl_convert
from markupsafe import Markup

from prefixflow.pipeline.prices.bills import known_scenarios, money

Spec = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]

_WIDTHS = {"wide": 820, "narrow": 320}
_LETTER_PIXELS = 6.5
_INK, _FAINT, _LINE = "var(--ink)", "var(--faint)", "var(--line)"
_PAID, _SAVED, _OTHER = "var(--paid)", "var(--saved)", "var(--other)"
_MORE = ("#c8553d", "#9467bd", "#2aa5b8", "#d377b0")
_SKIPPED = "color-mix(in srgb, var(--saved) 50%, transparent)"
_CONFIG = {
    "background": None,
    "font": "Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "aria": False,
    "axis": {"labelColor": _FAINT, "titleColor": _FAINT, "titleFontWeight": "normal", "gridColor": _LINE}
    | {"domain": False, "ticks": False, "labelPadding": 6, "labelFontSize": 12, "titleFontSize": 12, "tickCount": 4},
    "legend": {"labelLimit": 0, "labelColor": _FAINT, "labelFontSize": 12, "orient": "top", "title": None}
    | {"columnPadding": 24},  # A reader's font may be wider than the one that Vega measures.
    "text": {"color": _INK, "fontSize": 12},
}


def _draw(chart: Spec, narrow: Spec | None = None) -> Markup:
    """The chart at a desktop's width and at a phone's, where it may be `narrow` instead. The page shows one of them."""
    drawings = Markup()
    for (name, width), own in zip(_WIDTHS.items(), (chart, narrow or chart), strict=True):
        spec = own | {"width": width, "autosize": {"type": "fit-x", "contains": "padding"}, "config": _CONFIG}
        # Vega escapes the text that it draws.
        drawings += Markup('<div class="{}">{}</div>').format(name, Markup(vl_convert.vegalite_to_svg(spec)))
    return drawings


def bars(rows: Rows) -> Markup:
    """Each row has a `name`, a `value`, the value as `text`, and whether it `is_best`."""
    values = [dict(row, position=position) for position, row in enumerate(rows)]
    line = {"field": "position", "type": "ordinal", "axis": None}
    length = {"field": "value", "type": "quantitative", "axis": None, "scale": {"nice": False}}
    color = {"condition": {"test": "datum.is_best", "value": _SAVED}, "value": _PAID}
    above, bold = {"type": "text", "dy": -10}, {"fontWeight": "bold"}
    layers = [
        {"mark": {"type": "bar", "height": 14, "yOffset": 7}, "encoding": {"x": length, "color": color}},
        {"mark": above | {"align": "left", "x": 0}, "encoding": {"text": {"field": "name"}}},
        {
            "mark": above | {"align": "right", "x": "width"} | bold,
            "encoding": {"text": {"field": "text"}},
        },
    ]
    return _draw({"data": {"values": values}, "height": {"step": 40}, "encoding": {"y": line}, "layer": layers})


def scenarios(price: Mapping[str, Any]) -> Markup:
    known = known_scenarios(price)
    least = min(known.values())
    return bars(
        [{"name": name, "value": usd, "text": money(usd), "is_best": usd == least} for name, usd in known.items()]
    )


def tokens_by_task(tasks: Rows) -> Markup:
    kinds = {"computed": "computed_tokens", "decoded": "decode_tokens", "reused": "cached_tokens"}
    kinds |= {"skipped": "skipped_tokens"} if any(task["skipped_tokens"] for task in tasks) else {}
    values = [
        {"task": _label(task["task"], 180), "kind": kind, "tokens": task[column], "position": position}
        for task in tasks
        for position, (kind, column) in enumerate(kinds.items())
    ]
    encoding = {
        "y": {"field": "task", "sort": None, "title": None, "axis": {"labelLimit": 0}},
        "x": {"field": "tokens", "type": "quantitative"},
        "color": {"field": "kind", "scale": {"domain": list(kinds), "range": [_PAID, _OTHER, _SAVED, _SKIPPED]}},
        "order": {"field": "position"},
    }
    return _draw({"data": {"values": values}, "height": {"step": 30}, "mark": "bar", "encoding": encoding})


def icicle(nodes: Rows, requests: int, mean_tokens: int) -> Markup:
    """Each shared node as a box: across, its tokens; down, the requests that share it. What is not shared is blank."""
    requests, height = max(requests, *(node["first_request"] + node["requests"] for node in nodes)), 320
    depth = max(mean_tokens, *(node["start"] + node["tokens"] for node in nodes))

    def boxes(width: int) -> Iterator[Spec]:
        for node in nodes:
            left, top, room = node["start"], node["first_request"], node["tokens"] / depth * (width - 60) - 10
            box = {"left": left, "right": left + node["tokens"], "top": top, "bottom": top + node["requests"]}
            has_room = node["requests"] / requests * height >= 16 and room > 30
            yield box | {"depth": node["depth"] % 2, "has_room": has_room, "text": _label(node["text"], room)}

    across = {"field": "left", "type": "quantitative", "title": "position in the prompt, in tokens"}
    down = {"field": "top", "type": "quantitative", "title": "requests", "axis": {"tickMinStep": 1}}
    shade = {"field": "depth", "type": "nominal", "scale": {"range": ["var(--node)", "var(--child)"]}, "legend": None}
    label = {"type": "text", "align": "left", "baseline": "top", "dx": 5, "dy": 3}
    chart = {
        "height": height,
        "encoding": {
            "x": across | {"scale": {"domain": [0, depth], "nice": False}},
            "y": down | {"scale": {"reverse": True, "domain": [0, requests], "nice": False}},
        },
        "layer": [
            {
                "mark": {"type": "rect", "stroke": "var(--card)", "strokeWidth": 1},
                "encoding": {"x2": {"field": "right"}, "y2": {"field": "bottom"}, "color": shade},
            },
            {"transform": [{"filter": "datum.has_room"}], "mark": label, "encoding": {"text": {"field": "text"}}},
        ],
    }
    return _draw(*(chart | {"data": {"values": list(boxes(width))}} for width in _WIDTHS.values()))


def coverage(points: Rows) -> Markup:
    """Each point has a `coverage` and an `accuracy`."""
    percent = {"type": "quantitative", "axis": {"format": ".0%"}}
    encoding = {
        "x": percent | {"field": "coverage", "title": "share of the rows, from the most confident"},
        "y": percent | {"field": "accuracy", "title": "right among them", "scale": {"zero": False, "domainMax": 1}},
    }
    line = {"type": "line", "color": _PAID, "point": {"color": _PAID}}
    return _draw({"data": {"values": list(points)}, "height": 180, "mark": line, "encoding": encoding})


def trend(points: Rows, title: str) -> Markup:
    """Each point has a `run`, a `series` and a `value`."""
    values = [{**point, "run": _label(point["run"], 240), "series": _label(point["series"], 240)} for point in points]
    slanted = {"labelOverlap": True, "labelLimit": 0, "labelAngle": -30}
    encoding = {
        "x": {"field": "run", "type": "ordinal", "sort": None, "title": None, "axis": slanted},
        "y": {"field": "value", "type": "quantitative", "title": _label(title, 200)},
        "color": {
            "field": "series",
            "sort": None,
            "scale": {"range": [_PAID, _SAVED, _OTHER, _FAINT, *_MORE]},
            "legend": {"columns": 2},
        },
    }
    line = {"type": "line", "point": True}
    return _draw({"data": {"values": values}, "height": 200, "mark": line, "encoding": encoding})


def _label(text: str, pixels: float) -> str:
    """Text that SVG can hold, shortened here: Vega would cut an emoji in half."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    widths = accumulate(_LETTER_PIXELS * (2 if unicodedata.east_asian_width(c) in "WF" else 1) for c in line)
    kept = sum(width <= pixels for width in widths)
    return line if kept == len(line) else line[: max(0, kept - 1)] + "\u2026"
