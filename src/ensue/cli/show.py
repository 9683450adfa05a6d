"""The commands that draw the project: graph and report. Neither runs a task."""

from __future__ import annotations

import os
import sys

from ensue import paths
from ensue.cli.compile_commands import database
from ensue.cli.display import Quiet
from ensue.cli.invocation import Invocation, build_for
from ensue.engine.events import Mode
from ensue.engine.summary import read_last_run
from ensue.errors import Mistake
from ensue.formats import frames
from ensue.report.diagram import FORMATS
from ensue.report.outline import outline

REPORT = f"{paths.STATE}/report.html"  # Among the sources, it could replace one or become a task's input.


def graph(invocation: Invocation) -> int:
    chosen = invocation.flags.get("format", "mermaid")
    with Quiet() as display, invocation.build(invocation.request(mode=Mode.DRY), display) as build:
        boxes = outline(build.open())
        if chosen == "compile-commands":
            print(database((box.task for box in boxes.values()), build.project.graph))
        else:
            sys.stdout.writelines(line + "\n" for line in FORMATS[chosen](boxes))
    return 0


def report(invocation: Invocation) -> int:
    from ensue.report.html import render

    last, settings = read_last_run(), invocation.settings()
    # The run's parameters are given as settings, since it is no mistake if the build file has dropped one since.
    settings = settings._replace(params={**settings.params, **last.params})
    request, parts = invocation.request(mode=Mode.DRY), invocation.parts()
    with Quiet() as display, build_for(settings, request, display, parts) as build:
        error = ""
        try:
            build.open()
        except Mistake as mistake:
            if build.loader.failed_on is None or not last.run:
                raise
            error = str(mistake)
            print(f"ensue: the report may lack the graph, since the build file has an error: {error}", file=sys.stderr)
        text = render(build, last, error)
    target = invocation.path("output") or os.path.abspath(REPORT)
    with open(frames.create(target), "wb") as file:
        file.write(text.encode(errors="backslashreplace"))
    print(target)
    return 0
