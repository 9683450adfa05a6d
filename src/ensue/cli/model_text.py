"""The results of `ensue model`, as lines for a terminal."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ensue.models.reports import Comparison, GraphSummary, ModelSummary, QuantizeReport, RunReport, TensorSummary
from ensue.store.sizes import readable

_WORST_SHOWN = 10
_FLOAT_LAYERS_SHOWN = 40
_LONGEST_NAME = 70
_WHY_FLOAT = {
    "asked": "as asked",
    "search": "to meet --max-error",
    "op": "the recipe has no form for it",
    "range": "it has a mask or an infinite value",
    "input": "its input is in float",
}
_METRICS = {
    "mse": "The worst output's MSE over its variance",
    "top1": "The share of top answers that differ",
    "cosine": "The mean cosine distance",
}


def lines(result: Any, given: Namespace) -> Iterator[str]:
    show: dict[str, Callable[[Any, Namespace], Iterator[str]]]
    show = {"inspect": _model, "run": _outputs, "cut": _part, "quantize": _quantized, "compare": _comparison}
    return map(printable, show[given.verb](result, given))


def printable(text: str) -> str:
    """A model's names are someone else's text, so control characters are shown, not obeyed."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    cells = [header, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3g}" if isinstance(value, float) else printable(str(value))


def _short(name: str) -> str:
    """Converters put what tells layers apart at the end of a long name."""
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def _form(tensor: TensorSummary) -> list[object]:
    """Return a tensor's type, shape, scale and zero point."""
    shape = "?"
    if tensor["shape_signature"] is not None:
        shape = "[" + ", ".join("?" if size < 0 else str(size) for size in tensor["shape_signature"]) + "]"
    quantization = tensor["quantization"]
    if quantization is None:
        return [tensor["dtype"], shape, None, None]
    scales = quantization["scale"]
    scale = scales[0] if len(scales) == 1 else f"{len(scales)} scales"
    return [tensor["dtype"], shape, scale, next(iter(quantization["zero_point"]), None)]


def _ends(graph: GraphSummary) -> list[str]:
    ends = [("input", tensor) for tensor in graph["inputs"]] + [("output", tensor) for tensor in graph["outputs"]]
    rows = ([end, tensor["index"], *_form(tensor), tensor["name"]] for end, tensor in ends)
    return _table(["end", "tensor", "type", "shape", "scale", "zero", "name"], rows)


def _model(model: ModelSummary, given: Namespace) -> Iterator[str]:
    yield f"{readable(model['bytes'])}, of which {readable(model['weight_bytes'])} are weights"
    for signature in model["signatures"]:
        inputs, outputs = ", ".join(signature["inputs"]), ", ".join(signature["outputs"])
        yield f"signature {signature['name']}: ({inputs}) -> ({outputs}) in subgraph {signature['subgraph']}"
    for number, graph in enumerate([model, *model["subgraphs"]]):
        yield ""
        if number:
            yield f"subgraph {number}"
        yield from _ends(graph)
        yield ""
        header = ["tensor", "op", "inputs", "type", "shape", "scale", "zero", "weights", "name"]
        yield from _table(header, _layer_rows(graph))


def _layer_rows(graph: GraphSummary) -> Iterator[list[object]]:
    for layer in graph["layers"]:
        inputs = " ".join(map(_cell, layer["inputs"]))
        weights = readable(layer["weight_bytes"]) if layer["weight_bytes"] else None
        for index in layer["outputs"]:
            tensor = graph["tensors"][index]
            yield [index, layer["op"], inputs, *_form(tensor), weights, tensor["name"]]
        if not layer["outputs"]:
            yield [None, layer["op"], inputs, None, None, None, None, None, None]


def _part(model: ModelSummary, given: Namespace) -> Iterator[str]:
    yield f"Wrote {given.output}: {len(model['layers'])} layers, {readable(model['bytes'])}"
    yield from _ends(model)


def _outputs(report: RunReport, given: Namespace) -> Iterator[str]:
    for output in report["outputs"]:
        yield f"{output['name']}: {output['dtype']} {output['shape']}"
        if not given.output:
            for number, row in enumerate(output["first"]):
                yield f"  {number}: {' '.join(map(_cell, row))}"
    yield f"Wrote {given.output}" if given.output else "These are the first values; -o FILE.npz writes them all."


def _quantized(report: QuantizeReport, given: Namespace) -> Iterator[str]:
    counts = f"{report['int8_layers']} layers quantized, {len(report['float_layers'])} in float"
    yield f"Wrote {given.output} by the recipe {report['recipe']}: {counts}"
    yield f"Size: {readable(report['bytes'])}, from {readable(report['float_bytes'])}"
    yield f"Latency on one thread: {report['seconds'] * 1000:.3g} ms, from {report['float_seconds'] * 1000:.3g} ms"
    if report["clip"]:
        yield f"Ranges leave out up to {report['clip']:g}% of the values at each end."
    metric = _METRICS.get(report["metric"], f"The mean of {report['metric']}")
    bound = report["bound"]
    if bound is not None:
        yield f"{metric} is {_cell(report['error'])} on {bound['samples']} held-out samples."
        confidence = f"{bound['confidence']:.0%} confidence"
        yield f"On unseen samples like them it is at most {_cell(bound['upper'])}, with {confidence}."
    elif report["error"] is not None:
        yield f"{metric} is {report['error']:.3g} on the first of the samples."
    yield from _float_layers(report)


def _float_layers(report: QuantizeReport) -> Iterator[str]:
    """A long list is cut down to the layers that were chosen, and a count of the others."""
    listed = report["float_layers"]
    counted: Counter[tuple[str, str]] = Counter()
    if len(listed) > _FLOAT_LAYERS_SHOWN:
        counted.update((one["reason"], one["op"]) for one in listed if one["reason"] not in ("asked", "search"))
        listed = [one for one in listed if one["reason"] in ("asked", "search")]
    if listed:
        rows = ([one["index"], one["op"], _WHY_FLOAT[one["reason"]], _short(one["name"])] for one in listed)
        yield from _table(["tensor", "op", "in float", "name"], rows)
    for reason, words in _WHY_FLOAT.items():
        ops = [f"{count} {op}" for (own_reason, op), count in counted.most_common() if own_reason == reason]
        if ops:
            yield f"In float because {words}: {', '.join(ops)}"


def _comparison(comparison: Comparison, given: Namespace) -> Iterator[str]:
    layers = comparison["layers"]
    worst = sorted(layers, key=lambda layer: layer["rank"])[:_WORST_SHOWN]
    yield f"{comparison['mode']} on {comparison['samples']} samples: the worst {len(worst)} of {len(layers)} layers"
    rows = []
    for layer in worst:
        saturated = None if layer["saturation"] is None else f"{layer['saturation']:.2%}"
        figures = [layer["snr_db"], layer["mse"], layer["rmse_over_step"], saturated]
        rows.append([layer["index"], layer["op"], *figures, _short(layer["name"])])
    yield from _table(["tensor", "op", "SNR dB", "MSE", "RMSE/step", "saturated", "name"], rows)
    for layer in worst:
        if layer["note"]:
            yield f"Tensor {layer['index']}: {layer['note']}."
    unmatched = comparison["unmatched"]
    if unmatched:
        more = f", and {len(unmatched) - _WORST_SHOWN} more" if len(unmatched) > _WORST_SHOWN else ""
        yield f"Without a counterpart, and so not measured: {', '.join(unmatched[:_WORST_SHOWN])}{more}"
    for path in (given.dump, given.html):
        if path:
            yield f"Wrote {path}"
