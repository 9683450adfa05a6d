"""Image files as samples, decoded by Pillow."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ensue.errors import Mistake, missing_extra
from ensue.models.grid import Array
from ensue.models.model import FREE, Model
from ensue.models.options import Preprocessing
from ensue.models.samples.source import FileSource

try:
    from PIL import Image, ImageOps
except ModuleNotFoundError:
    raise missing_extra("models", "Reading images") from None

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.


class Images(FileSource):
    """Pixels from 0 to 255, in the size and the layout of the model's input."""

    def __init__(self, folder: Path, files: list[Path], model: Model, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        index = model.inputs[0]
        subject = f"input {model.label(index)} of {model.title}"
        if preprocessing.scale is None and not preprocessing.std and model.is_real(index):
            raise Mistake(
                f"Say which pixel values {subject} was trained on: --scale raw (0 to 255), unit (0 to 1), "
                "signed (-1 to 1) or imagenet; or --mean and --std."
            )
        self.layout, self.channels, height, width = _geometry(model, index, preprocessing.layout)
        if preprocessing.size:
            height, width = preprocessing.size[0], preprocessing.size[-1]
        self.height = height
        self.width = width
        super().__init__(f"the images in {folder}", files)

    def _read(self, file: Path) -> Array:
        try:
            with Image.open(file) as opened:
                image = _eight_bit(ImageOps.exif_transpose(opened)).convert(_MODES[self.channels])
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Mistake(f"Cannot read the image {file}: {error}. Mend or remove it.") from None
        size = (image.width if self.width == FREE else self.width, image.height if self.height == FREE else self.height)
        if self.preprocessing.fit == "crop":
            image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
        else:
            image = image.resize(size, Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image))
        if self.preprocessing.bgr and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        return pixels.transpose(2, 0, 1) if self.layout == "nchw" else pixels


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would cut 16-bit grey off at 255, and not scale it."""
    if image.mode.startswith("I;16"):
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and so no fixed range")
    return image


def _geometry(model: Model, index: int, layout: str | None) -> tuple[str, int, int, int]:
    """Return the input's layout, channels, height and width. The last two may be free."""
    shape = model.tensors[index].shape
    described = f"Input {model.label(index)} of {model.title} takes {model.shape_text(index)}"
    if shape is None:
        shape = (FREE, FREE, FREE, FREE)
    if len(shape) == 3 and shape[0] in (1, FREE) and shape[2] not in _MODES:
        return "nhwc", 1, shape[1], shape[2]  # A grey image without an axis of channels.
    if len(shape) not in (3, 4):
        raise Mistake(f"{described}, which is not the shape of an image. Save the samples with numpy.savez.")
    first, middle, last = shape[-3:]
    if layout is None:
        if (first in _MODES) == (last in _MODES):
            raise Mistake(f"{described}, which does not show where its channels are. Give --layout nhwc or nchw.")
        layout = "nchw" if first in _MODES else "nhwc"
    channels, height, width = (first, middle, last) if layout == "nchw" else (last, first, middle)
    if channels == FREE:
        channels = 3
    if channels not in _MODES:
        raise Mistake(f"{described}, so in the layout {layout} it has {channels} channels. An image has 1, 3 or 4.")
    return layout, channels, height, width
