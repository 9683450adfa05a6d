"""The choice of a format for a file. A format's libraries are imported only when it is chosen."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ensue.errors import Mistake
from ensue.models.interface import Format, Runtime
from ensue.models.model import Model

# An ONNX file has no mark. It starts with the tag of the field `ir_version`, which text cannot start with.
_ONNX_START = b"\x08"
_TFLITE_MARK = b"TFL3"
_LFS_POINTER = b"version https://git-lfs"


def for_file(path: Path) -> Format[Any]:
    """Go by the content, and by the ending only where the content says nothing."""
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise Mistake(f"Cannot read the model {path}: {error.strerror}.") from None
    if head == _LFS_POINTER:
        raise Mistake(f"{path} is a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`.")
    if head[4:8] != _TFLITE_MARK and (head.startswith(_ONNX_START) or path.suffix.lower() == ".onnx"):
        return _named("onnx")
    return _named("tflite")


def for_model(model: Model) -> Format[Any]:
    return _named(model.format)


def load(path: Path) -> Model:
    model: Model = for_file(path).load(path)
    return model


def start(model: Model, kernels: str | None, keep: Sequence[int] = (), one_thread: bool = False) -> Runtime:
    """Load a model in its runtime. Without `kernels` it uses the runtime's default ones."""
    chosen = for_model(model)
    return chosen.start(model, chosen.kernels_for(model, kernels), keep, one_thread)


def _named(name: str) -> Format[Any]:
    if name == "onnx":
        from ensue.models.onnx.format import Onnx

        return Onnx()
    from ensue.models.tflite.format import Tflite

    return Tflite()
