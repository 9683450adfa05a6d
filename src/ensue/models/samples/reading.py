"""The choice of a reader for what the user gave as samples, and of an array for each of the model's inputs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ensue.errors import Mistake
from ensue.models.grid import Array
from ensue.models.model import FREE, Model
from ensue.models.options import Preprocessing, RandomSamples
from ensue.models.samples import arrays, table
from ensue.models.samples.shapes import layouts
from ensue.models.samples.source import Source

_KINDS = {
    **dict.fromkeys((".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"), "images"),
    **dict.fromkeys((".flac", ".ogg", ".wav"), "sounds"),
    **dict.fromkeys((".npy", ".npz"), "arrays"),
}
_TABLES = (".csv", ".tsv", ".txt")
_FREE_LENGTH = 32


class Inputs(NamedTuple):
    """A source for each input of a model, in the model's order."""

    sources: list[Source]
    warnings: list[str]
    kind: str  # "arrays", "images", "sounds", "table" or "random"


def read(data: object, model: Model, preprocessing: Preprocessing) -> Inputs:
    if not model.inputs:
        raise Mistake(f"{model.title} has no inputs to feed samples to.")
    for index in model.inputs:
        if not model.is_number(index):
            kind = model.tensors[index].type_name
            raise Mistake(f"Input {model.label(index)} of {model.title} takes {kind}; Ensue feeds real numbers only.")
    if isinstance(data, RandomSamples):
        return Inputs([_Random(model, index, data.count, preprocessing.size) for index in model.inputs], [], "random")
    if not isinstance(data, str | Path):
        return Inputs(_assign(arrays.in_value(data), "the value given as samples", model), [], "arrays")
    path = Path(data)
    if path.is_dir():
        return _folder(path, model, preprocessing)
    if path.suffix.lower() in _TABLES:
        opened = table.Table(path)
        return Inputs(table.sources(opened, model, preprocessing.columns), opened.warnings, "table")
    kind = _KINDS.get(path.suffix.lower(), "arrays")
    if kind == "arrays":
        return Inputs(_assign(arrays.in_file(path), str(path), model), [], kind)
    return Inputs([_media(kind, path, [path], model, preprocessing)], [], kind)


def _folder(folder: Path, model: Model, preprocessing: Preprocessing) -> Inputs:
    """Each file in the folder or below it is one sample, in the order of their paths."""
    found = sorted(_visible_files(folder))
    kinds = sorted({_KINDS[file.suffix.lower()] for file in found if file.suffix.lower() in _KINDS})
    if not kinds:
        raise Mistake(f"There are no samples in {folder}: it holds no images, WAV files, or .npy or .npz files.")
    if len(kinds) > 1:
        raise Mistake(f"{folder} holds both {' and '.join(kinds)}. Give a folder with one kind of sample.")
    files = [file for file in found if file.suffix.lower() in _KINDS]
    others = [file for file in found if file.suffix.lower() not in _KINDS]
    warnings = []
    if others:
        warnings.append(
            f"{folder} has {len(others)} files of other kinds, such as {others[0].name}. They are left out."
        )
    if kinds[0] != "arrays":
        return Inputs([_media(kinds[0], folder, files, model, preprocessing)], warnings, kinds[0])
    named: dict[str, Source] = {name: arrays.ArrayPerFile(folder, files, name) for name in arrays.in_file(files[0])}
    return Inputs(_assign(named, str(folder), model), warnings, "arrays")


def _visible_files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise Mistake(f"Cannot read the samples in {error.filename}: {error.strerror}.")

    walked = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(parent) in walked:  # A link may lead back up.
            folders.clear()
            continue
        walked.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _media(kind: str, place: Path, files: list[Path], model: Model, preprocessing: Preprocessing) -> Source:
    if len(model.inputs) > 1:
        raise Mistake(
            f"{model.title} has {len(model.inputs)} inputs, and {kind} can feed only one. Save an .npz with an array "
            "for each."
        )
    if kind == "images":
        from ensue.models.samples.images import Images

        return Images(place, files, model, preprocessing)
    from ensue.models.samples.audio import Sounds

    return Sounds(place, files, model, preprocessing)


def _assign(named: dict[str, Source], place: str, model: Model) -> list[Source]:
    """Return an array for each input: by name, never by order."""
    if not named:
        raise Mistake(f"There are no samples in {place}: it is empty. Save samples with numpy.savez, one row each.")
    assigned = []
    for index in model.inputs:
        assigned += [named[name] for name in model.aliases(index) if name in named][:1]
    if len(assigned) == len(model.inputs):
        return assigned
    if len(model.inputs) == 1:
        # Labels saved beside the images are no reason to refuse.
        tensor = model.tensors[model.inputs[0]]
        fitting = [source for source in named.values() if len(named) == 1 or layouts(source, tensor)]
        if len(fitting) == 1:
            return fitting
    wanted = ", ".join(f"'{model.label(index)}' {model.shape_text(index)}" for index in model.inputs)
    held = ", ".join(f"{repr(name) if name else 'one array'} {source.shape}" for name, source in named.items())
    raise Mistake(f"{model.title} takes {wanted}, but {place} holds {held}. Save an .npz with arrays of those names.")


class _Random(Source):
    """Seeded values: real ones from 0 to 1, any that a quantized input can hold, or 0 and 1 for an index or a flag."""

    def __init__(self, model: Model, index: int, count: int, size: tuple[int, ...]) -> None:
        tensor = model.tensors[index]
        if tensor.shape is None:
            raise Mistake(f"Input {model.label(index)} of {model.title} does not state its shape. Give --data.")
        assert tensor.dtype is not None
        self.seed = index
        self.is_quantized = model.grids[index] is not None
        lengths = list(size)
        shape = []
        for axis, length in enumerate(tensor.shape):
            if length != FREE:
                shape.append(length)
            elif axis == 0:
                shape.append(1)
            elif lengths:
                shape.append(lengths.pop(0) if len(lengths) > 1 else lengths[0])
            else:
                shape.append(_FREE_LENGTH)
        super().__init__("the random samples", (count, *shape), tensor.dtype)

    def rows(self, count: int) -> Iterator[Array]:
        random = np.random.default_rng(self.seed)
        for _ in range(count):
            if self.dtype.kind == "f":
                yield random.random(self.shape[1:]).astype(self.dtype)
            elif self.is_quantized:
                limits = np.iinfo(self.dtype)
                yield random.integers(limits.min, limits.max, self.shape[1:], self.dtype, endpoint=True)
            else:
                yield random.integers(0, 2, self.shape[1:]).astype(self.dtype)
