"""The commands that draw the project: graph and report. Neither runs a task."""

from __future__ import annotations

import os
import sys

from ensue import paths, settings
from ensue.cli import project
from ensue.cli.ask import Quiet
from ensue.engine.session import LAST_RUN
from ensue.formats import frames
from ensue.report.diagram import FORMATS
from ensue.report.outline import outline

REPORT = f"{paths.STATE}/report.html"  # not among the sources, where it could replace one or become a task's input


def graph(argv: list[str]) -> int:
    parser = project.parser("graph")
    parser.add_argument("--format", choices=FORMATS, default="mermaid", help="default %(default)s")
    given = parser.parse_intermixed_args(argv)
    request = project.request_of(given.words, project.enter(), mode="dry")
    with Quiet() as display, project.session_for(request, display) as session:
        sys.stdout.writelines(line + "\n" for line in FORMATS[given.format](outline(session.open())))
    return 0


def report(argv: list[str]) -> int:
    from ensue.report.account import render

    parser = project.parser("report")
    parser.add_argument("-o", "--output", metavar="FILE", help=f"default {REPORT}")
    given = parser.parse_intermixed_args(argv)
    target = given.output and os.path.abspath(given.output)
    request = project.request_of(given.words, project.enter(), mode="dry")
    last = (frames.read(LAST_RUN) or [{}])[0]
    # As settings, since it is no mistake if the build file has dropped one since.
    params = {**settings.load(os.getcwd()).params, **last.get("params", {})}
    with Quiet() as display, project.session_for(request, display, params=params) as session:
        text = render(session.open(), last)
    with open(frames.create(target := target or os.path.abspath(REPORT)), "wb") as file:
        file.write(text.encode(errors="backslashreplace"))
    print(target)
    return 0
