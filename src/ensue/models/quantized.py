"""A quantized model file: chosen, and tried in the stock runtime."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from ensue.errors import Mistake
from ensue.models import flatbuffer
from ensue.models.calibration import share
from ensue.models.model import Model
from ensue.models.quantizer import Recipe
from ensue.models.runtime import Runtime
from ensue.models.samples import Samples
from ensue.models.search import Candidate, Search
from ensue.models.yardstick import Yardstick

_TRIED = 64


def make(
    source: Model,
    samples: Samples,
    calibration: dict[str, Any],
    *,
    keep_float: Sequence[str],
    max_error: float | None,
    clip: float,
    io: str,
    kernels: str,
) -> dict[str, Any]:
    recipe = Recipe(source, calibration, io)
    kept = frozenset(_position(source, recipe.model, name) for name in keep_float)
    if all(layer.position in kept for layer in recipe.layers):
        cause = "--keep-float names all that could be" if recipe.layers else "none has an int8 form with fixed weights"
        raise Mistake(f"No layer of {source.title} is left to quantize: {cause}. Use the float model as it is.")
    choice, error = Candidate(kept, clip), None
    if max_error is not None:
        with TemporaryFile() as first, TemporaryFile() as second:
            trial = Yardstick(source, samples.batches(share("search")), kernels, first)
            confirm = Yardstick(source, samples.batches(share("confirm")), kernels, second)
            choice, error = Search(recipe, kept, clip, trial, confirm).run(max_error)
    result, batch = recipe.build(*choice), next(samples.batches())
    Runtime(result, "xnnpack").run_real(batch.feeds, batch)
    if error is None:
        with TemporaryFile() as file:
            error = Yardstick(source, islice(samples.batches(), _TRIED), kernels, file).error(result).measured
    content = _with_attachments(flatbuffer.pack(result.flat), Path(source.title))
    done = {layer.position for layer in recipe.layers} - choice.floats
    layers = [layer for layer in recipe.model.layers if any(map(recipe.model.is_float, layer.inputs + layer.outputs))]
    return {
        "content": content,
        "bytes": len(content),
        "float_bytes": Path(source.title).stat().st_size,
        "int8_layers": len(done),
        "float_layers": [
            {
                "name": recipe.model.listed(layer.outputs[:1]),
                "index": next(iter(layer.outputs), None),
                "op": layer.op,
                "reason": "asked" if layer.position in kept else "search" if layer.position in choice.floats else "op",
            }
            for layer in layers
            if layer.position not in done
        ],
        "clip": choice.clip,
        "error": error if error < 1e100 else None,  # Outputs that never vary leave it undefined.
        "held_out": max_error is not None,
    }


def _position(source: Model, model: Model, name: str) -> int:
    index = source.find(name)
    if index not in model.producer:
        readers = [layer.outputs[0] for layer in model.consumers[index] if layer.outputs]
        hint = f" It is read by {model.listed(readers)}." if readers else ""
        raise Mistake(f"{name} is not a layer of {source.title}; layers are named after their outputs.{hint}")
    return model.producer[index].position


def _with_attachments(content: bytes, source: Path) -> bytes:
    """A model's metadata may name files, such as labels, that follow the flatbuffer as a zip archive."""
    file = BytesIO(content)
    try:
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(file, "a") as new:
            for member in old.infolist():
                new.writestr(member, old.read(member))
    except zipfile.BadZipFile:
        return content
    return file.getvalue()
