"""The process behind `ensue.run`. It reads one question from standard input, and writes the answer to a pipe."""

from __future__ import annotations

import marshal
import os
import sys

from ensue.errors import EnsueError, Mistake
from ensue.fingerprint import certificate
from ensue.formats import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main() -> None:
    question, quiet = marshal.load(sys.stdin.buffer)
    from _blake2 import blake2s

    call = certificate.identity(blake2s(marshal.dumps(question, 2)).digest())
    head = certificate.read_head(call)
    check = certificate.Check(head) if head else None
    if check and check.idle:
        answer = {"results": check.head["answers"]}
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


def _perform(question: tuple[Any, ...], quiet: bool, call: bytes, check: certificate.Check | None) -> dict[str, Any]:
    import _signal as signal  # type: ignore[import-not-found]

    from ensue.cli import project
    from ensue.cli.display import Display
    from ensue.engine.events import Listener, Progress, Request

    class Tied(Listener if quiet else Display):  # type: ignore[misc]
        def tick(self, progress: Progress) -> None:
            super().tick(progress)
            if os.getppid() != int(sys.argv[2]):  # the caller was killed
                session.stopping = session.stopping or 1

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    targets, params, payload, named = question
    request, listener = Request(targets, params, values=True, payload=payload, named=named), Tied()
    with project.session_for(request, listener) as session:
        try:
            session.open(call, check).perform()
        finally:
            if not quiet:
                listener.flush()
    if failed := [node for node in session.nodes if node.error]:
        text = "\n".join(f"'{node.name}' failed: {node.error}" for node in failed)
        return {
            "error": failed[0].error if quiet else text,
            "failed": True,
            "mistake": failed[0].mistake,
            "shown": not quiet,
        }
    if not session.ok or not session.answers:
        raise EnsueError("the run was interrupted" if session.stopping else "the task is no longer in the graph")
    return {"results": session.answers}
