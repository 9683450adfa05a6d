"""The commands that run tasks: run, get, debug, accept and verify."""

from __future__ import annotations

import gc

from ensue.cli import subprojects
from ensue.cli.display import Display
from ensue.cli.invocation import Invocation
from ensue.cli.screen import display_for
from ensue.engine.build import Build
from ensue.engine.events import Debug, Mode, Request
from ensue.errors import Mistake
from ensue.graph.names import is_pattern


def run(invocation: Invocation) -> int:
    flags = invocation.flags
    mode = Mode.DRY if "dry_run" in flags or "check" in flags else Mode.RUN
    request = invocation.request(mode=mode, force="force" in flags, resume="resume" in flags)
    if "watch" in flags:
        from ensue.cli.watch import watch

        return watch(invocation, request, _perform)
    return _open_and_perform(invocation, request)


def get(invocation: Invocation) -> int:
    if len(invocation.targets) != 1:
        raise Mistake("get takes one task or pattern, as in `ensue get total`")
    if "run" in invocation.flags:
        from ensue.cli import past

        return past.get(invocation)
    if "output" in invocation.flags:
        raise Mistake("-o writes the files of a past run; add --run, as in `--run last`")
    return _open_and_perform(invocation, invocation.request(values=True))


def debug(invocation: Invocation) -> int:
    if len(invocation.targets) != 1:
        raise Mistake("debug takes one task, as in `ensue debug train --pdb`")
    how = Debug(post_mortem="pdb" in invocation.flags, profile=invocation.path("profile"))
    return _open_and_perform(invocation, invocation.request(debug=how))


def accept(invocation: Invocation) -> int:
    if not invocation.targets:
        raise Mistake("name the tasks whose outputs are to count as current, as in `ensue accept model`")
    return _open_and_perform(invocation, invocation.request(mode=Mode.ACCEPT))


def verify(invocation: Invocation) -> int:
    return _open_and_perform(invocation, invocation.request(mode=Mode.VERIFY))


def _open_and_perform(invocation: Invocation, request: Request) -> int:
    gc.disable()  # A run makes many objects that live to its end, and collecting would visit them again and again.
    with display_for(request) as display, invocation.build(request, display) as build:
        return _perform(invocation, build.open(invocation.identity, invocation.check), display)


def _perform(invocation: Invocation, build: Build, display: Display) -> int:
    display.is_verbose = "verbose" in invocation.flags
    subprojects.remember(build)
    build.perform()
    display.summarise(build)
    status = 130 if build.is_stopping else 0 if build.ok else 1
    if "check" in invocation.flags and not status and build.summary.has_worked:
        status = 1
    if "json" in invocation.flags:
        _print_account(build)
    if "trace_file" in invocation.flags:
        from ensue.report.perfetto import write_trace

        write_trace(invocation.path("trace_file"), build.summary.rows())
    if build.request.values and not status:
        _print_results(build)
    if build.request.mode is Mode.VERIFY and not status:
        status = _print_verdicts(build, display)
    return status


def _print_account(build: Build) -> None:
    import json

    tasks = [
        {
            "name": row.name,
            "outcome": row.outcome.value,
            "reasons": row.reasons,
            "seconds": row.seconds,
            "origin": row.origin and row.origin._asdict(),
        }
        for row in build.summary.all_rows(build.project.history)
    ]
    print(json.dumps({"ok": build.ok, "tasks": tasks}))


def _print_results(build: Build) -> None:
    import json

    from ensue import values
    from ensue.engine.answers import shown

    target = build.request.targets[0]
    if not build.answers:
        raise Mistake(f"no task adds '{target}' to the graph any more; `ensue list` shows the tasks")
    texts = {name: shown(build, name) for name in build.answers}
    if len(texts) == 1 and not is_pattern(target):
        ((_, text),) = texts.values()
        print(text)
        return
    pairs = (
        f"{json.dumps(name)}: {text if is_json else values.to_json(text)}" for name, (is_json, text) in texts.items()
    )
    print("{" + ", ".join(pairs) + "}")


def _print_verdicts(build: Build, display: Display) -> int:
    differing = {name: found for name, found in build.verdicts.items() if found}
    for name, found in differing.items():
        print("\n".join(f"{name}: {line}" for line in found))
    display.line(f"{len(build.verdicts) - len(differing)} of {len(build.verdicts)} ran again with the same result")
    return 1 if differing else 0
