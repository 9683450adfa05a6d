"""Sound files as samples, decoded by libsndfile and resampled by soxr."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ensue.errors import Mistake, missing_extra
from ensue.models.grid import Array
from ensue.models.model import FREE, Model
from ensue.models.options import Preprocessing
from ensue.models.samples.source import FileSource

try:
    import soundfile
    import soxr
except ModuleNotFoundError:
    raise missing_extra("models", "Reading sound files") from None

_INT16_RANGE = 32768


class Sounds(FileSource):
    """Mono waveforms from -1 to 1, or in the range of int16, cut or padded with silence to the input's length."""

    def __init__(self, folder: Path, files: list[Path], model: Model, preprocessing: Preprocessing) -> None:
        index = model.inputs[0]
        if preprocessing.scale not in (None, "signed", "raw"):
            raise Mistake(f"--scale {preprocessing.scale} is for pixels. Sound takes signed (-1 to 1) or raw (int16).")
        self.as_int16 = preprocessing.scale == "raw" or not model.is_real(index)
        self.rate = preprocessing.rate
        self.first_rate: int | None = None
        lengths = [length for length in model.tensors[index].shape or () if length not in (1, FREE)]
        shape = model.tensors[index].shape or ()
        if len(shape) > 1 and shape[0] > 1 and (len(lengths) > 1 or FREE in shape):
            del lengths[0]  # It is a fixed batch.
        if len(lengths) > 1:
            raise Mistake(
                f"Input {model.label(index)} of {model.title} takes {model.shape_text(index)}, which is no waveform. "
                "If it takes a spectrogram, compute that and save it with numpy.savez."
            )
        self.length = next(iter([*preprocessing.size, *lengths]), None)
        super().__init__(f"the sounds in {folder}", files)

    def _read(self, file: Path) -> Array:
        try:
            with file.open("rb") as opened:
                channels, rate = soundfile.read(opened, dtype="float32", always_2d=True)
        except (OSError, soundfile.LibsndfileError) as error:
            cause = error.strerror if isinstance(error, OSError) else error.error_string.rstrip(".")
            raise Mistake(f"Cannot read the sound {file}: {cause}. Mend or remove it.") from None
        if not len(channels):
            raise Mistake(f"{file} holds no sound. Remove it.")
        wave: Array = channels.mean(axis=1)
        self.first_rate = self.first_rate or rate
        if self.rate is None and rate != self.first_rate:
            raise Mistake(
                f"{file} is at {rate} Hz, and {self.files[0]} at {self.first_rate} Hz. "
                "Give the rate that the model was trained on with --rate."
            )
        if self.rate not in (None, rate):
            wave = soxr.resample(wave, rate, self.rate)
        if self.length is not None:
            wave = np.pad(wave[: self.length], (0, max(self.length - len(wave), 0)))
        if self.as_int16:
            return np.asarray(np.clip(np.rint(wave * _INT16_RANGE), -_INT16_RANGE, _INT16_RANGE - 1), np.int16)
        return wave
