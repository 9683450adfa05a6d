"""The command line of `ensue model`. Every path comes out absolute."""

from __future__ import annotations

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from ensue.errors import Mistake
from ensue.models import options

_SEVERAL: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="ensue model", description="Work on .onnx and .tflite files.")
    verbs = top.add_subparsers(dest="verb", required=True)

    def verb(name: str, purpose: str) -> ArgumentParser:
        one = verbs.add_parser(name, help=purpose, description=purpose)
        one.add_argument("model", type=_input, help="an .onnx file, or a .tflite file or its JSON form")
        one.add_argument("--json", action="store_true", help="print the result as one JSON document")
        return one

    verb("inspect", "show ends, signatures, layers and sizes")
    _add_run(verb("run", "run on samples"))
    _add_cut(verb("cut", "write the part between tensors"))
    _add_quantize(verb("quantize", "write a quantized model"))
    _add_compare(verb("compare", "measure each layer's error in a quantized model"))
    return top


def _add_run(verb: ArgumentParser) -> None:
    add = verb.add_argument
    add("-o", "--output", type=_output, help="write the outputs to this .npz, or a lone one to this .npy")
    add("--random", type=int, metavar="N", help="use N random samples in place of --data")
    _add_samples(verb, required=False)


def _add_cut(verb: ArgumentParser) -> None:
    add = verb.add_argument
    add("-o", "--output", type=_output, required=True)
    add("--from", dest="inputs", metavar="TENSOR", help="names or numbers; the model's inputs by default", **_SEVERAL)
    add("--to", dest="outputs", metavar="TENSOR", help="names or numbers; the model's outputs by default", **_SEVERAL)


def _add_quantize(verb: ArgumentParser) -> None:
    add = verb.add_argument
    add("-o", "--output", type=_output, required=True)
    add("--recipe", choices=options.RECIPES, default="int8", help="what becomes an integer, and of how many bits")
    add("--keep-float", metavar="LAYER", help="names or numbers of layers to leave in float", **_SEVERAL)
    add("--max-error", type=float, metavar="E", help="leave few layers in float, to get the error down to E")
    add(
        "--metric", type=_metric, default="mse", help="the error: mse (over variance), top1, cosine or FILE.py:FUNCTION"
    )
    add("--clip", type=float, default=0.0, metavar="PERCENT", help="leave this share out at each end of each range")
    add("--io", choices=options.ENDS, help="the type of the inputs and outputs")
    _add_samples(verb, required=True)


def _add_compare(verb: ArgumentParser) -> None:
    add = verb.add_argument
    add("quantized", type=_input, help="its quantized form")
    add("--mode", choices=options.MODES, default="whole-model")
    add("--dump", type=_folder, metavar="DIR", help="write both sides of every layer there, as .npy")
    add("--html", type=_output, metavar="FILE", nargs="?", const="compare.html", help="write a chart")
    _add_samples(verb, required=True)


def _add_samples(verb: ArgumentParser, required: bool) -> None:
    verb.add_argument("--kernels", choices=options.KERNELS, help="which of the runtime's kernels to use")
    add = verb.add_argument_group("samples").add_argument
    add("--data", type=_samples, required=required, help=".npy, .npz, .csv, or a folder of images, sounds or arrays")
    add("--scale", choices=options.SCALES, help="pixels as 0 to 255, 0 to 1, -1 to 1, or with ImageNet's mean and std")
    add("--mean", type=float, nargs="+", metavar="M", help="subtract this after --scale; one, or one for each channel")
    add("--std", type=float, nargs="+", metavar="S", help="then divide by this")
    add("--layout", choices=options.LAYOUTS, help="where the model has its channels, if its shape does not tell")
    add("--size", type=int, nargs="+", metavar="N", help="the lengths of free axes, such as height and width")
    add("--fit", choices=options.FITS, help="how an image gets the input's proportions; crop by default")
    add("--bgr", action="store_true", help="feed colours as blue, green, red")
    add("--rate", type=int, metavar="HZ", help="resample sounds to this rate")
    add("--columns", metavar="COLUMN", help="names or numbers of CSV columns, or ranges FIRST:LAST", **_SEVERAL)


def _absolute(text: str) -> Path:
    return Path(os.path.abspath(text))


def _input(text: str) -> Path:
    if not os.path.isfile(text):
        raise Mistake(f"{text} is {'not a plain file' if os.path.exists(text) else 'not there'}. Check the path.")
    return _absolute(text)


def _samples(text: str) -> Path:
    return _absolute(text) if os.path.isdir(text) else _input(text)


def _metric(text: str) -> str:
    file, colon, name = text.rpartition(":")
    return f"{_input(file)}:{name}" if colon else text


def _output(text: str) -> Path:
    if os.path.exists(text) and not os.path.isfile(text):
        raise Mistake(f"{text} is not a plain file, so it cannot be written. Name a file.")
    return _writable(text, _absolute(text).parent)


def _folder(text: str) -> Path:
    if os.path.exists(text) and not os.path.isdir(text):
        raise Mistake(f"{text} is not a folder. Name one, new or old.")
    return _writable(text, _absolute(text))


def _writable(text: str, folder: Path) -> Path:
    """Check the nearest folder that exists, since the missing ones will be made in it."""
    nearest = next(one for one in (folder, *folder.parents) if one.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Mistake(f"{text} cannot be written, since {nearest} is not a folder that you may write in.")
    return _absolute(text)
