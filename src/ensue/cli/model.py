"""`ensue model`: the verbs of `ensue.models`, without a build file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ensue
from ensue import models, settings
from ensue.errors import EnsueError, Mistake, TaskFailed
from ensue.graph.context import current
from ensue.store.sizes import readable

_WORST_SHOWN = 10
_LONGEST_NAME = 70
_WHY_FLOAT = {"asked": "as asked", "search": "to meet --max-error", "op": "it has no int8 form"}


@ensue.task
def save(made: dict[str, Any], to: Path) -> dict[str, Any]:
    """Writing is a task apart, so that a refusal leaves an earlier file in place, and another `-o` costs nothing."""
    try:
        to.write_bytes(made.pop("content"))
    except OSError as error:
        raise EnsueError(f"Cannot write {to}: {error.strerror}.") from None
    return made


@ensue.task
def chart(comparison: dict[str, Any], title: str, to: Path) -> None:
    from ensue.report import layers

    to.write_text(layers.chart(comparison, title), encoding="utf-8", errors="replace")


def main(argv: list[str]) -> int:
    given = _parser().parse_args(argv)
    # History goes beside the cache, not into the user's folder. So paths are absolute, and declared against that root.
    root = current.root = os.path.join(settings.load(None).cache_dir, "models")
    handles = [given.declare(given)]
    if getattr(given, "html", None):
        to = models.target(given.html, given.model, given.quantized, given.data)
        handles.append(chart(handles[0], f"{given.model.name} and {given.quantized.name}", to))
    for handle in current.handles:
        handle.where = f"ensue model {given.verb}"
    os.makedirs(root, exist_ok=True)
    try:
        result = ensue.run(handles, root=root)[0]
    except TaskFailed as failure:
        if not failure.shown:
            raise
        return 2 if failure.mistake else 1  # The run has shown the task's message.
    if given.json:
        import json

        print(json.dumps(result))
    else:
        print("\n".join(given.show(result, given)))
    return 0


def _path(text: str) -> Path:
    return Path(os.path.abspath(text))


def _input(text: str) -> Path:
    if not os.path.isfile(text):
        raise Mistake(f"{text} is {'not a plain file' if os.path.exists(text) else 'not there'}. Check the path.")
    return _path(text)


def _output(text: str) -> Path:
    if os.path.exists(text) and not os.path.isfile(text):
        raise Mistake(f"{text} is not a plain file, so it cannot be written. Name a file.")
    return _writable(text)


def _folder(text: str) -> Path:
    if os.path.exists(text) and not os.path.isdir(text):
        raise Mistake(f"{text} is not a folder. Name one, new or old.")
    return _writable(text)


def _writable(text: str) -> Path:
    path = _path(text)
    above = next(folder for folder in (path, *path.parents) if folder.is_dir() or (folder != path and folder.exists()))
    if not above.is_dir() or not os.access(above, os.W_OK):
        raise Mistake(f"{text} cannot be written, since {above} is not a folder that you may write in.")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ensue model", description="Work on .tflite files, or their JSON form.")
    verbs = parser.add_subparsers(dest="verb", required=True)

    def verb(name: str, purpose: str, show: Any, declare: Any, runs: bool = True) -> Any:
        one = verbs.add_parser(name, help=purpose, description=purpose)
        one.set_defaults(show=show, declare=declare)
        one.add_argument("model", type=_input, help="a .tflite file, or its JSON form")
        one.add_argument("--json", action="store_true", help="print the result as one JSON document")
        if runs:
            one.add_argument("--data", type=_input, required=True, help=".npy or .npz, one row for each sample")
            one.add_argument("--kernels", choices=models.KERNELS, default="xnnpack", help="which of LiteRT's to use")
        return one.add_argument

    names = {"action": "extend", "nargs": "+", "default": []}
    verb("inspect", "show ends, signatures, layers and sizes", _model, lambda a: models.inspect(a.model), runs=False)

    add = verb("run", "run on samples", _outputs, _run)
    add("-o", "--output", type=_output, help="write the outputs to this .npz, or a lone one to this .npy")

    add = verb("cut", "write the part between tensors", _part, _cut, runs=False)
    add("-o", "--output", type=_output, required=True)
    add("--from", dest="inputs", metavar="TENSOR", help="names or numbers; the model's inputs by default", **names)
    add("--to", dest="outputs", metavar="TENSOR", help="names or numbers; the model's outputs by default", **names)

    add = verb("quantize", "write an int8 model", _quantized, _quantize)
    add("-o", "--output", type=_output, required=True)
    add("--keep-float", metavar="LAYER", help="names or numbers of layers to leave in float", **names)
    add("--max-error", type=float, metavar="E", help="leave few layers in float, to get MSE / variance down to E")
    add("--clip", type=float, default=0.0, metavar="PERCENT", help="leave this share out at each end of each range")
    add("--io", choices=models.ENDS, default="float", help="the type of the inputs and outputs")

    add = verb("compare", "measure each layer's error in a quantized model", _comparison, _compare)
    add("quantized", type=_input, help="its quantized form")
    add("--mode", choices=models.MODES, default="whole-model")
    add("--dump", type=_folder, metavar="DIR", help="write both sides of every layer there, as .npy")
    add("--html", type=_output, metavar="FILE", nargs="?", const="compare.html", help="write a chart")
    return parser


def _run(a: Any) -> ensue.Handle:
    return models.run(a.model, a.data, a.output, kernels=a.kernels, report=True)


def _cut(a: Any) -> ensue.Handle:
    return save(models.cut(a.model, inputs=a.inputs, outputs=a.outputs), models.target(a.output, a.model))


def _quantize(a: Any) -> ensue.Handle:
    choices = {name: getattr(a, name) for name in ("keep_float", "max_error", "clip", "io", "kernels")}
    return save(models.quantize(a.model, a.data, **choices), models.target(a.output, a.model, a.data))


def _compare(a: Any) -> ensue.Handle:
    return models.compare(a.model, a.quantized, a.data, mode=a.mode, dump=a.dump, kernels=a.kernels)


def _table(header: str, rows: Iterable[Iterable[object]]) -> list[str]:
    """A model's names are someone else's text, so control characters are shown, not obeyed."""
    cells = [header.split(","), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else ascii(text)[1:-1]


def _short(name: str) -> str:
    """Converters put what tells layers apart at the end of a long name."""
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def _form(tensor: dict[str, Any]) -> list[object]:
    shape = "[" + ", ".join("?" if size < 0 else str(size) for size in tensor["shape_signature"]) + "]"
    grid = tensor["quantization"] or {"scale": [None], "zero_point": []}
    scale = grid["scale"][0] if len(grid["scale"]) == 1 else f"{len(grid['scale'])} scales"
    return [tensor["dtype"], shape, scale, next(iter(grid["zero_point"]), None)]


def _ends(model: dict[str, Any]) -> list[str]:
    rows = ([end, one["index"], *_form(one), one["name"]] for end in ("input", "output") for one in model[end + "s"])
    return _table("end,tensor,type,shape,scale,zero,name", rows)


def _model(model: dict[str, Any], given: Any) -> Iterable[str]:
    yield f"{readable(model['bytes'])}, of which {readable(model['weight_bytes'])} are weights"
    for signature in model["signatures"]:
        inputs, outputs = (", ".join(signature[side]) for side in ("inputs", "outputs"))
        yield _cell(f"signature {signature['name']}: ({inputs}) -> ({outputs}) in subgraph {signature['subgraph']}")
    for number, graph in enumerate([model, *model["subgraphs"]]):
        yield f"\nsubgraph {number}" if number else ""
        yield from (*_ends(graph), "")
        yield from _table("tensor,op,inputs,type,shape,scale,zero,weights,name", _layer_rows(graph))


def _layer_rows(graph: dict[str, Any]) -> Iterable[list[object]]:
    for layer in graph["layers"]:
        inputs, size = " ".join(map(_cell, layer["inputs"])), layer["weight_bytes"]
        for index in layer["outputs"]:
            tensor = graph["tensors"][index]
            yield [index, layer["op"], inputs, *_form(tensor), readable(size) if size else None, tensor["name"]]
        if not layer["outputs"]:
            yield [None, layer["op"], inputs, *[None] * 6]


def _part(model: dict[str, Any], given: Any) -> Iterable[str]:
    return [f"Wrote {given.output}: {len(model['layers'])} layers, {readable(model['bytes'])}", *_ends(model)]


def _outputs(result: dict[str, Any], given: Any) -> Iterable[str]:
    for output in result["outputs"]:
        yield _cell(f"{output['name']}: {output['dtype']} {output['shape']}")
        if not given.output:
            yield from (f"  {number}: {' '.join(map(_cell, row))}" for number, row in enumerate(output["first"]))
    yield f"Wrote {given.output}" if given.output else "These are the first values; -o FILE.npz writes them all."


def _quantized(result: dict[str, Any], given: Any) -> Iterable[str]:
    sizes = f"{readable(result['bytes'])}, from {readable(result['float_bytes'])}"
    layers = f"{result['int8_layers']} layers in int8, {len(result['float_layers'])} in float"
    yield f"Wrote {given.output}: {sizes}; {layers}"
    if result["clip"]:
        yield f"Ranges leave out up to {result['clip']:g}% of the values at each end."
    if result["error"] is not None:
        samples = "held-out samples" if result["held_out"] else "the first calibration samples"
        yield f"The worst output's MSE over its variance is {result['error']:.3g} on {samples}."
    if result["float_layers"]:
        rows = ([one["index"], one["op"], _WHY_FLOAT[one["reason"]], one["name"]] for one in result["float_layers"])
        yield from _table("tensor,op,in float,name", rows)


def _comparison(result: dict[str, Any], given: Any) -> Iterable[str]:
    worst = sorted(result["layers"], key=lambda layer: layer["rank"])[:_WORST_SHOWN]
    yield f"{result['mode']} on {result['samples']} samples: the worst {len(worst)} of {len(result['layers'])} layers"
    rows = (
        [
            *(layer[key] for key in ("index", "op", "snr_db", "mse", "rmse_over_step")),
            None if layer["saturation"] is None else f"{layer['saturation']:.2%}",
            _short(layer["name"]),
        ]
        for layer in worst
    )
    yield from _table("tensor,op,SNR dB,MSE,RMSE/step,saturated,name", rows)
    yield from (f"Tensor {layer['index']}: {layer['note']}." for layer in worst if layer["note"])
    if result["unmatched"]:
        yield _cell(f"Without a counterpart, and so not measured: {', '.join(result['unmatched'])}")
    yield from (f"Wrote {path}" for path in (given.dump, given.html) if path)
