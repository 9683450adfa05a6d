"""What runs when a verb's task is due. The imports are inside, so that asking again loads none of them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensue import task

if TYPE_CHECKING:
    from ensue.models.model import Model
    from ensue.models.samples import Samples


@task
def inspect(model: Path) -> dict[str, Any]:
    from ensue.models.flatbuffer import read
    from ensue.models.summary import summarize

    return summarize(read(model), model.stat().st_size)


@task
def run(model: Path, data: Any, to: Path | None, kernels: str, report: bool) -> Any:
    from ensue.models import predictions

    if to is None and not report:
        return predictions.collect(*_opened(model, data), kernels)
    summary = predictions.write(*_opened(model, data), to, kernels)
    return summary if report else to


@task
def cut(model: Path, to: Path | None, inputs: list[str], outputs: list[str]) -> Any:
    from ensue.models import flatbuffer, parts
    from ensue.models.model import load
    from ensue.models.summary import summarize

    content = flatbuffer.pack(parts.cut(load(model), inputs, outputs).flat)
    return _delivered({**summarize(flatbuffer.unpack(content), len(content)), "content": content}, to)


@task(default=False)
def calibrate(model: Path, data: Any, hold_out: bool) -> dict[str, Any]:
    from ensue.models.calibration import measure

    return measure(*_opened(model, data), hold_out)


@task
def quantize(model: Path, data: Any, ranges: dict[str, Any], to: Path | None, **choices: Any) -> Any:
    from ensue.models.quantized import make

    return _delivered(make(*_opened(model, data), ranges, **choices), to)


@task
def compare(model: Path, quantized: Path, data: Any, dump: Path | None, mode: str, kernels: str) -> dict[str, Any]:
    from ensue.models import comparison
    from ensue.models.model import load

    return comparison.compare(*_opened(model, data), load(quantized), mode, dump, kernels)


def _opened(path: Path, data: Any) -> tuple[Model, Samples]:
    from ensue.models.model import load
    from ensue.models.samples import Samples

    model = load(path)
    return model, Samples(data, model)


def _delivered(made: dict[str, Any], to: Path | None) -> dict[str, Any] | Path:
    if to is None:
        return made
    to.write_bytes(made["content"])
    return to
