"""The chart of a model comparison: one offline page, drawn without scripts.

Each layer is a row, with a labelled bar for each figure. A narrow screen shows one figure at a time.
"""

from __future__ import annotations

import math
from html import escape
from typing import Literal, NamedTuple

from ensue.models.reports import Comparison, LayerError
from ensue.report.page import page

_MARKED = 3
_MOST_INTERVALS = 4


class _Figure(NamedTuple):
    """One column of bars."""

    key: Literal["snr_db", "mse", "rmse_over_step", "saturation"]
    short_name: str
    heading: str
    hint: str
    is_logarithmic: bool = False

    def text(self, value: float) -> str:
        return f"{value * 100:.3g}%" if self.key == "saturation" else f"{value:.3g}"


_FIGURES = (
    _Figure("snr_db", "SNR", "Signal to noise, dB", "higher is better"),
    _Figure("mse", "MSE", "Mean squared error", "log scale", is_logarithmic=True),
    _Figure("rmse_over_step", "Steps", "RMSE in steps", "log scale; rounding gives 0.29", is_logarithmic=True),
    _Figure("saturation", "Range", "Values out of range", "lower is better"),
)
_MODES = {
    "whole-model": "Each layer's error includes that of all the layers before it",
    "int-per-layer": "Each layer's own error, on the input that it gets in the quantized model",
    "float-per-layer": "Each layer's own error, on the input that it gets in the float model",
}
_STYLE = """
body { max-width: 84rem; } p, li, tbody th { overflow-wrap: anywhere; }
table { width: 100%; table-layout: fixed; border-collapse: separate; border-spacing: 0; font-size: 13px; }
th, td { padding: .25em .6em; text-align: left; font-weight: normal; border-bottom: 1px solid #8883; }
thead th { position: sticky; top: 0; z-index: 1; background: Canvas; vertical-align: bottom; border-color: #888; }
thead th:first-child { width: 30%; } small { display: block; opacity: .75; font-size: 12px; }
tr { scroll-margin-top: 8em; } tr:target { background: #d9632b22; }
.axis, .track { position: relative; height: 1.3em; margin-right: 5.4em; }
.axis span { position: absolute; transform: translateX(-50%); font-size: 11px; white-space: nowrap; }
.track { border-right: 1px solid #8885; }
.track { background: linear-gradient(90deg, #8885 1px, transparent 0) 0 0 / var(--step); }
.bar { position: absolute; top: 15%; height: 70%; min-width: 1px; background: #4c86c6; }
.worst .bar { background: #d9632b; } .value { position: absolute; left: 100%; padding-left: .4em; white-space: nowrap; }
.warning { border-left: 4px solid #d9632b; padding-left: .7em; } fieldset { display: none; border: 0; padding: 0; }
"""
_NARROW_STYLE = """
  fieldset { display: block; } label { display: inline-block; padding: .6em .7em .6em 0; }
  thead th:first-child { width: 40%; } th, td { padding-left: .2em; padding-right: .8em; } .figure { display: none; }
  .axis, .track { margin-right: 4.3em; } .axis span { font-size: 9.5px; }
"""


class _Axis(NamedTuple):
    """Evenly spaced ticks. On a logarithmic axis they are exponents of ten."""

    figure: _Figure
    low: float
    step: float
    intervals: int

    def percent(self, value: float) -> float:
        """Return how far along the axis a value lies."""
        if self.figure.is_logarithmic:
            value = math.log10(value) if value > 0 else self.low
        return round(100 * max(value - self.low, 0) / (self.step * self.intervals), 1)

    def labels(self) -> list[str]:
        ticks = [self.low + number * self.step for number in range(self.intervals + 1)]
        if self.figure.is_logarithmic:
            return [f"{10**tick:g}" if -2 <= tick <= 3 else f"1e{tick:.0f}" for tick in ticks]
        return [self.figure.text(tick) for tick in ticks]


def chart(comparison: Comparison, title: str) -> str:
    layers = comparison["layers"]
    axes = [_axis(figure, layers) for figure in _FIGURES]
    worst = sorted(layers, key=lambda layer: layer["rank"])[:_MARKED]
    body = [
        f"<h1>{escape(title)}</h1>",
        f"<p>{_MODES[comparison['mode']]} ({escape(comparison['mode'])}), on {comparison['samples']} samples with the "
        f"{escape(comparison['kernels'])} kernels.</p>",
        *(f'<p class="warning">{escape(warning)}</p>' for warning in comparison["warnings"]),
        f"<h2>First suspects, in orange below</h2><ol>{''.join(map(_suspect, worst))}</ol>",
        f"<h2>All {len(layers)} layers, in execution order</h2>",
        f'<fieldset aria-label="Figure to show">{"".join(map(_switch, _FIGURES))}</fieldset>',
        f'<table><thead><tr><th scope="col"><b>Layer</b>{"".join(map(_heading, axes))}</thead><tbody>',
        *(_row(layer, axes) for layer in layers),
        "</tbody></table>",
    ]
    if comparison["unmatched"]:
        body.append(f"<p>Without a counterpart, and so not measured: {escape(', '.join(comparison['unmatched']))}</p>")
    chosen = ", ".join(f"body:has(#{figure.key}:checked) .{figure.key}" for figure in _FIGURES)
    narrow = f"@media (max-width: 1000px) {{{_NARROW_STYLE}  {chosen} {{ display: table-cell; }}\n}}"
    return page(title, "\n".join(body), style=_STYLE + narrow)


def _axis(figure: _Figure, layers: list[LayerError]) -> _Axis:
    values = [value for value in (layer[figure.key] for layer in layers) if value]
    if not values:
        return _Axis(figure, 0, 1, 1)
    if figure.is_logarithmic:
        high = math.ceil(math.log10(max(values)))
        # The float layers of a model differ by rounding alone, which would squeeze all the other bars.
        low = max(math.ceil(math.log10(min(values))) - 1, high - 8)
        decades = math.ceil((high - low) / _MOST_INTERVALS)
        intervals = math.ceil((high - low) / decades)
        return _Axis(figure, high - decades * intervals, decades, intervals)
    least, greatest = min(*values, 0), max(*values, 0)
    rough_step = (greatest - least) / _MOST_INTERVALS
    magnitude = 10.0 ** math.floor(math.log10(rough_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= rough_step)
    first, last = math.floor(least / step), math.ceil(greatest / step)
    return _Axis(figure, first * step, step, last - first)


def _suspect(layer: LayerError) -> str:
    facts = [layer["op"]]
    if layer["snr_db"] is not None:
        facts.append(f"{layer['snr_db']:.3g} dB")
    if layer["note"]:
        facts.append(layer["note"])
    return f'<li><a href="#t{layer["index"]}">{escape(layer["name"])}</a>: {escape(", ".join(facts))}'


def _switch(figure: _Figure) -> str:
    checked = " checked" if figure == _FIGURES[0] else ""
    return f'<label><input type="radio" name="figure" id="{figure.key}"{checked}> {figure.short_name}</label>'


def _heading(axis: _Axis) -> str:
    figure = axis.figure
    ticks = "".join(
        f'<span style="left:{100 * number / axis.intervals:.1f}%">{label}</span>'
        for number, label in enumerate(axis.labels())
    )
    return (
        f'<th scope="col" class="figure {figure.key}"><b>{figure.heading}</b><small>{figure.hint}</small>'
        f'<div class="axis">{ticks}</div>'
    )


def _row(layer: LayerError, axes: list[_Axis]) -> str:
    marked = ' class="worst"' if layer["rank"] <= _MARKED else ""
    facts = f"{layer['op']}, tensor {layer['index']}, rank {layer['rank']}"
    cells = "".join(_cell(layer[axis.figure.key], axis) for axis in axes)
    name = f'<th scope="row">{escape(layer["name"])}<small>{escape(facts)}</small>'
    return f'<tr id="t{layer["index"]}"{marked}>{name}{cells}'


def _cell(value: float | None, axis: _Axis) -> str:
    bar = ""
    if value:
        left, right = sorted((axis.percent(0), axis.percent(value)))
        bar = f'<div class="bar" style="left:{left}%;width:{right - left:.1f}%"></div>'
    label = "–" if value is None else axis.figure.text(value)
    return (
        f'<td class="figure {axis.figure.key}"><div class="track" style="--step:{100 / axis.intervals:.2f}%">'
        f'{bar}<span class="value">{label}</span></div>'
    )
