"""The process behind `ensue.run`. It reads one question from standard input, and writes the answer to a pipe."""

from __future__ import annotations

import marshal
import os
import sys

from ensue import paths
from ensue.certificate.check import Check, identity, read_head
from ensue.errors import EnsueError, Mistake
from ensue.formats import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main() -> None:
    question, quiet = marshal.load(sys.stdin.buffer)
    from _blake2 import blake2s

    call = identity(blake2s(marshal.dumps(question[:-1], 2)).digest())  # The last field changes no result.
    head = read_head(call)
    check = Check(head) if head else None
    answer: dict[str, Any]
    if check and check.idle:
        paths.note_no_work()
        answer = {"results": check.head.answers}
    else:
        try:
            answer = _perform(question, quiet, call, check)
        except (EnsueError, OSError) as error:
            answer = {
                "error": str(error),
                "failed": not isinstance(error, Mistake),
                "mistake": isinstance(error, Mistake),
            }
        except KeyboardInterrupt:
            os._exit(130)
    os.close(2)  # the caller may be reading it to its end
    frames.write_all(int(sys.argv[1]), marshal.dumps(answer))
    os._exit(0)


def _perform(question: tuple[Any, ...], quiet: bool, call: bytes, check: Check | None) -> dict[str, Any]:
    import _signal as signal  # type: ignore[import-not-found]

    from ensue import settings
    from ensue.cli.display import Display
    from ensue.cli.invocation import build_for
    from ensue.engine.build import Parts
    from ensue.engine.events import Listener, Progress, Request
    from ensue.frontends.hosts import Source

    class Tied(Listener if quiet else Display):  # type: ignore[misc]
        """Stops the run if the caller is killed."""

        def tick(self, progress: Progress) -> None:
            super().tick(progress)
            if os.getppid() != int(sys.argv[2]):
                build.stop()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    targets, params, payload, named, script_code = question
    request = Request(targets, Source(params, payload, named), values=True, script_code=script_code)
    listener = Tied()
    with build_for(settings.load(os.getcwd()), request, listener, Parts()) as build:
        try:
            build.open(call, check).perform()
        finally:
            if not quiet:
                listener.flush()
    failed = [(task.name, task.result) for task in build.summary.decided if task.result and task.result.error]
    if failed:
        first, text = failed[0][1], "\n".join(f"'{name}' failed: {result.error}" for name, result in failed)
        return {"error": first.error if quiet else text, "failed": True, "mistake": first.mistake, "shown": not quiet}
    if not build.ok or not build.answers:
        raise EnsueError("the run was interrupted" if build.is_stopping else "the task is no longer in the graph")
    return {"results": build.answers}
