"""Describes an exception in the user's terms, without Ensue's own frames."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ensue.errors import EnsueError, Mistake
from ensue.execute.messages import Reply
from ensue.graph.context import current
from ensue.paths import PACKAGE

if TYPE_CHECKING:
    from traceback import FrameSummary, TracebackException

_NOT_THE_USERS = (PACKAGE + "/", "<frozen ", "<string>")


def describe(error: BaseException, root: str) -> Reply:
    """Print the traceback, if it would help, and return the reply."""
    from traceback import TracebackException

    whole = TracebackException.from_exception(error)
    _keep_users_frames(whole)
    if isinstance(error, EnsueError):
        summary = str(error)
    else:
        sys.stderr.write("".join(whole.format()).replace(f'File "{root}/', 'File "'))
        text = error.msg if isinstance(error, SyntaxError) else error
        summary = f"{type(error).__name__}: {text}".removesuffix(": ")
    return {"error": _place_of(error, whole, root) + summary, "mistake": isinstance(error, Mistake)}


def _keep_users_frames(whole: TracebackException) -> None:
    chain = [whole]
    for one in chain:  # It grows.
        one.stack[:] = [_with_source(frame) for frame in one.stack if not frame.filename.startswith(_NOT_THE_USERS)]
        chain += [other for other in (one.__cause__, one.__context__, *(one.exceptions or ())) if other]


def _with_source(frame: FrameSummary) -> FrameSummary:
    """Give a frame of code from a script or notebook its file and text again."""
    known = current.sources.get((frame.name, frame.lineno or 0))
    if frame.filename != "<dynamic-code>" or known is None:
        return frame
    filename, line = known
    return type(frame)(filename, frame.lineno, frame.name, line=line)


def _place_of(error: BaseException, whole: TracebackException, root: str) -> str:
    """Return "file:line: " for the last place in the project that the error passed, or nothing."""
    if isinstance(error, SyntaxError):
        filename, line = error.filename, error.lineno
    else:
        ours = [one for one in whole.stack if one.filename.startswith(root + "/")]
        ours = [one for one in ours if "site-packages" not in one.filename]
        filename, line = (ours[-1].filename, ours[-1].lineno) if ours else (None, None)
    return f"{filename.removeprefix(root + '/')}:{line}: " if filename else ""
