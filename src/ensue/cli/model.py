"""`ensue model`: the verbs of `ensue.models`, without a build file."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

import ensue
from ensue import models, settings
from ensue.cli import model_text
from ensue.cli.model_arguments import parser
from ensue.cli.model_state import state_folder
from ensue.errors import TaskFailed
from ensue.extension import declaration_of
from ensue.graph.context import current
from ensue.models.options import Preprocessing
from ensue.models.reports import Comparison
from ensue.models.tasks import save, write
from ensue.models.verbs import output


@ensue.task
def chart(comparison: Comparison, title: str, to: Path) -> None:
    from ensue.report import model_chart

    write(to, model_chart.chart(comparison, title).encode(errors="replace"))


def main(argv: list[str]) -> int:
    given = parser().parse_args(argv)
    # A file's history must outlast a change of model, or the file would be taken for the user's and be rescued.
    subject = next(filter(None, (getattr(given, name, None) for name in ("output", "html", "dump", "model"))))
    with state_folder(Path(settings.load(None).cache_dir), subject) as root:
        # That folder is the project's root, so all paths are absolute.
        current.root = str(root)
        handles = _declare(given)
        for handle in current.handles:
            handle.where = f"ensue model {given.verb}"
            # Reasons compare a task with the last one of its name, which must not be that of another model.
            handle.options(name=f"{_function_name(handle)}[{given.model}]")
        try:
            result = ensue.run(handles, root=root)[0]
        except TaskFailed as failure:
            if not failure.shown:
                raise
            return 2 if failure.mistake else 1  # The run has shown the task's message.
    if given.json:
        print(json.dumps(result))
    else:
        print("\n".join(model_text.lines(result, given)))
    sys.stdout.flush()
    for warning in result.get("warnings", ()):
        print(f"ensue: warning: {model_text.printable(warning)}", file=sys.stderr)
    return 0


def _function_name(handle: ensue.Handle) -> str:
    function = declaration_of(handle).function
    assert function is not None
    return function.__wrapped__.__name__


def _declare(given: Namespace) -> list[ensue.Handle]:
    """Return the verb's tasks. The first one's result is shown."""
    if given.verb == "inspect":
        return [models.inspect(given.model)]
    if given.verb == "cut":
        part = models.cut(given.model, inputs=given.inputs, outputs=given.outputs)
        return [save(part, output(given.output, given.model))]
    shared: dict[str, Any] = {field.name: getattr(given, field.name) for field in fields(Preprocessing)}
    shared["kernels"] = given.kernels
    if given.verb == "run":
        return [models.run(given.model, given.data, given.output, random=given.random, report=True, **shared)]
    if given.verb == "quantize":
        own = {name: getattr(given, name) for name in ("recipe", "keep_float", "max_error", "metric", "clip", "io")}
        return [models.quantize(given.model, given.data, given.output, report=True, **own, **shared)]
    comparison = models.compare(given.model, given.quantized, given.data, mode=given.mode, dump=given.dump, **shared)
    if given.html is None:
        return [comparison]
    page = output(given.html, given.model, given.quantized, given.data)
    return [comparison, chart(comparison, f"{given.model.name} and {given.quantized.name}", page)]
