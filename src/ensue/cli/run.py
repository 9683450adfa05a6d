"""The commands that run tasks: run, get, accept and verify."""

from __future__ import annotations

import gc
import os
from typing import TYPE_CHECKING, Any

from ensue.cli import project, words
from ensue.cli.display import Display, display_for
from ensue.engine.events import Request
from ensue.engine.session import Session
from ensue.engine.targets import is_pattern
from ensue.errors import Mistake
from ensue.fingerprint.certificate import Check

if TYPE_CHECKING:
    from argparse import ArgumentParser


def plainly(parts: words.Plain, check: Check | None) -> int:
    command, given, jobs, flags = parts
    here = os.getcwd()
    request = project.request_of(given, project.enter(), keep_going="-k" in flags, values=command == "get")
    return perform(request, {"jobs": jobs}, "--json" in flags, words.call_of(parts, here), check)


def perform(
    request: Request,
    flags: dict[str, Any],
    as_json: bool = False,
    call: bytes = b"",
    check: Check | None = None,
    trace: str = "",
) -> int:
    gc.disable()  # a run makes many objects that live to its end, and collecting would visit them again and again
    with display_for(request) as display, project.session_for(request, display, **flags) as session:
        session.open(call, check).perform()
        display.summarise(session)
        status = 130 if session.stopping else 0 if session.ok else 1
        if as_json:
            _print_account(session)
        if trace:
            from ensue.report.perfetto import write_trace

            write_trace(trace, session.rows())
        if request.values and not status:
            _print_results(session)
        if request.mode == "verify" and not status:
            status = _print_verdicts(session, display)
    gc.enable()
    return status


def _print_account(session: Session) -> None:
    import json

    tasks = [
        {
            "name": name,
            "outcome": outcome,
            "reasons": reasons,
            "seconds": seconds,
            "origin": origin and origin._asdict(),
        }
        for name, outcome, reasons, seconds, origin, _ in session.rows(everything=True)
    ]
    print(json.dumps({"ok": session.ok, "tasks": tasks}))


def _print_results(session: Session) -> None:
    import json

    from ensue import values
    from ensue.engine.answers import shown

    target = session.request.targets[0]
    if not session.answers:
        raise Mistake(f"no task adds '{target}' to the graph any more; `ensue list` shows the tasks")
    texts = {name: shown(session, name) for name in session.answers}
    if len(texts) == 1 and not is_pattern(target):
        ((is_json, text),) = texts.values()
        print(text)
    else:
        pairs = (
            f"{json.dumps(name)}: {text if is_json else values.to_json(text)}"
            for name, (is_json, text) in texts.items()
        )
        print("{" + ", ".join(pairs) + "}")


def _print_verdicts(session: Session, display: Display) -> int:
    differing = {name: found for name, found in session.verdicts.items() if found}
    for name, found in differing.items():
        print("\n".join(f"{name}: {line}" for line in found))
    display.line(f"{len(session.verdicts) - len(differing)} of {len(session.verdicts)} ran again with the same result")
    return 1 if differing else 0


def _parser(command: str) -> ArgumentParser:
    parser = project.parser(command)
    parser.add_argument("-j", "--jobs", type=_positive, metavar="N", help="cores to use (default: all)")
    parser.add_argument(
        "-k", "--keep-going", action="store_true", help="after a failure, go on with what does not need it"
    )
    parser.add_argument("--cluster", metavar="ADDRESS", help="run tasks on this Dask scheduler")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal():
        raise Mistake(f"-j takes a number of cores, not '{text}'")
    return int(text)


def _read(command: str, argv: list[str], **more: Any) -> tuple[Request, dict[str, Any]]:
    given = _parser(command).parse_intermixed_args(argv)
    request = project.request_of(given.words, project.enter(), keep_going=given.keep_going, **more)
    return request, {"jobs": given.jobs, "cluster": given.cluster}


def run(argv: list[str]) -> int:
    parser = _parser("run")
    parser.add_argument("-n", "--dry-run", action="store_true", help="say what would run, and change nothing")
    parser.add_argument("--force", action="store_true", help="execute the targets, and replace their cache entries")
    parser.add_argument("--watch", action="store_true", help="run again whenever an input changes")
    parser.add_argument("--json", action="store_true", help="print an account of the run")
    parser.add_argument("--trace-file", metavar="FILE", help="write a timeline for Perfetto")
    given = parser.parse_intermixed_args(argv)
    trace = os.path.abspath(given.trace_file) if given.trace_file else ""
    mode = "dry" if given.dry_run else "run"
    request = project.request_of(
        given.words, project.enter(), mode=mode, force=given.force, keep_going=given.keep_going
    )
    flags = {"jobs": given.jobs, "cluster": given.cluster}
    if given.watch:
        from ensue.cli.watch import watch

        return watch(request, lambda call, check: perform(request, flags, given.json, call, check, trace))
    return perform(request, flags, given.json, trace=trace)


def get(argv: list[str]) -> int:
    request, flags = _read("get", argv, values=True)
    if len(request.targets) != 1:
        raise Mistake("get takes one task or pattern, as in `ensue get total`")
    return perform(request, flags)


def accept(argv: list[str]) -> int:
    request, flags = _read("accept", argv, mode="accept")
    if not request.targets:
        raise Mistake("name the tasks whose outputs are to count as current, as in `ensue accept model`")
    return perform(request, flags)


def verify(argv: list[str]) -> int:
    return perform(*_read("verify", argv, mode="verify"))
