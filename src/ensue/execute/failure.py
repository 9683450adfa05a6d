"""Describes an exception in the user's terms, without Ensue's own frames."""

from __future__ import annotations

import sys
from typing import Any

from ensue.errors import EnsueError, Mistake
from ensue.graph.context import current
from ensue.paths import PACKAGE


def describe(error: BaseException, root: str) -> dict[str, Any]:
    """Print the traceback, if it would help, and return the reply."""
    import traceback

    whole = traceback.TracebackException.from_exception(error)
    chain = [whole]
    for one in chain:
        frames = [
            frame for frame in one.stack if not frame.filename.startswith((PACKAGE + "/", "<frozen ", "<string>"))
        ]
        for index, frame in enumerate(frames):
            if frame.filename == "<dynamic-code>" and (known := current.sources.get((frame.name, frame.lineno or 0))):
                frames[index] = traceback.FrameSummary(known[0], frame.lineno, frame.name, line=known[1])
        one.stack[:] = frames
        chain += [other for other in (one.__cause__, one.__context__, *(one.exceptions or ())) if other]
    ours = [
        frame
        for frame in whole.stack
        if frame.filename.startswith(root + "/") and "site-packages" not in frame.filename
    ]
    where = f"{ours[-1].filename}:{ours[-1].lineno}: " if ours else ""
    if isinstance(error, EnsueError):
        summary = str(error)
    else:
        summary = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, SyntaxError):
            where, summary = f"{error.filename}:{error.lineno}: " * bool(error.filename), f"SyntaxError: {error.msg}"
        sys.stderr.write("".join(whole.format()).replace(f'File "{root}/', 'File "'))
    return {"error": where.removeprefix(root + "/") + summary, "mistake": isinstance(error, Mistake)}
