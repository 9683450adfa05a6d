"""The chart of a model comparison: one offline page, drawn without scripts."""

from __future__ import annotations

import math
from html import escape
from typing import Any

from ensue.report.page import page

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 150, 70, 20
_MARKED = 3
# Key, heading, and whether the axis is logarithmic.
_FIGURES = (
    ("snr_db", "Signal to noise, dB", False),
    ("mse", "Mean squared error", True),
    ("rmse_over_step", "RMSE over the step (rounding alone gives 0.29)", True),
    ("saturation", "Share of values out of range", False),
)
_STYLE = """
svg { width: 100%; max-width: 900px; } svg text { fill: currentColor; font-size: 11px; }
svg line { stroke: #8886; } rect { fill: #4c86c6; } rect.worst { fill: #d9632b; }
table { border-collapse: collapse; } th, td { padding: .2em .7em; text-align: left; border-bottom: 1px solid #8884; }
td:last-child { overflow-wrap: anywhere; } tr.worst { font-weight: bold; } tr:target { background: #d9632b33; }
"""


def chart(comparison: dict[str, Any], title: str) -> str:
    layers = comparison["layers"]
    body = [
        f"<h1>{escape(title)}</h1>",
        f"<p>{escape(comparison['mode'])} on {comparison['samples']} samples, with the {escape(comparison['kernels'])} "
        f"kernels. Layers are in execution order; the {min(_MARKED, len(layers))} worst are orange.</p>",
        *(f"<h2>{heading}</h2>{_bars(layers, key, heading, log)}" for key, heading, log in _FIGURES),
        "<h2>Layers</h2><table><tr><th>Tensor<th>Rank<th>Op<th>SNR, dB<th>MSE<th>RMSE / step<th>Out of range<th>Name",
        *map(_row, layers),
        "</table>",
    ]
    if comparison["unmatched"]:
        body.append(f"<p>Without a counterpart, and so not measured: {escape(', '.join(comparison['unmatched']))}</p>")
    return page(title, "\n".join(body), style=_STYLE)


def _mark(layer: dict[str, Any]) -> str:
    return ' class="worst"' if layer["rank"] <= _MARKED else ""


def _row(layer: dict[str, Any]) -> str:
    figures = ("–" if layer[key] is None else f"{layer[key]:.3g}" for key, _, _ in _FIGURES)
    name = layer["name"] + (f" ({layer['note']})" if layer["note"] else "")
    cells = "".join(f"<td>{escape(str(cell))}" for cell in (layer["index"], layer["rank"], layer["op"], *figures, name))
    return f'<tr id="t{layer["index"]}"{_mark(layer)}>{cells}'


def _bars(layers: list[dict[str, Any]], key: str, heading: str, log: bool) -> str:
    values = {
        place: math.log10(layer[key]) if log else layer[key]
        for place, layer in enumerate(layers)
        if layer[key] is not None and (layer[key] > 0 or not log)
    }
    if not any(layers[place][key] for place in values):
        return "<p>Nothing to show: no layer has any.</p>"
    low, high = min(values.values()), max(values.values())
    low, high = (math.ceil(low) - 1, math.ceil(high)) if log else (min(low, 0), max(high, 0))
    base, pitch = low if log else 0, (_WIDTH - _LEFT) / len(layers)

    def height(value: float) -> float:
        return round(_MARGIN / 2 + _HEIGHT * (high - value) / (high - low), 1)

    shapes = []
    for tick in range(int(low), int(high) + 1, 1 + int(high - low) // 8) if log else (low, (low + high) / 2, high):
        shapes.append(f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{height(tick)}" y2="{height(tick)}"/>')
        label = 10.0**tick if log else tick
        shapes.append(f'<text x="{_LEFT - 6}" y="{height(tick) + 4}" text-anchor="end">{label:.3g}</text>')
    for place, value in values.items():
        layer, (top, bottom) = layers[place], sorted((height(value), height(base)))
        shapes.append(
            f'<a href="#t{layer["index"]}"><rect{_mark(layer)} x="{_LEFT + (place + 0.1) * pitch:.1f}" y="{top}" '
            f'width="{0.8 * pitch:.2f}" height="{bottom - top:.1f}">'
            f"<title>{escape(layer['name'])}: {layer[key]:.3g}</title></rect></a>"
        )
    for place in range(0, len(layers), 1 + len(layers) // 32):
        position = f'x="{_LEFT + (place + 0.5) * pitch:.1f}" y="{_HEIGHT + _MARGIN + 4}"'
        shapes.append(f'<text {position} text-anchor="middle">{layers[place]["index"]}</text>')
    size = f"0 0 {_WIDTH} {_HEIGHT + 1.5 * _MARGIN}"
    return f'<svg viewBox="{size}" role="img" aria-label="{heading}">{"".join(shapes)}</svg>'
