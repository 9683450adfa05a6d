"""A call in terms of this machine's own paths, and how each kind reaches the recorder."""

import os
from typing import NamedTuple

from ensue.trace.calltable import AT_FDCWD, RENAME_EXCHANGE, RENAME_NOREPLACE, Action
from ensue.trace.decode import O_PATH, WRITING, Name, Request
from ensue.trace.recorder import Recorder

_OWN_CWD = "/proc/self/cwd/"  # Reproducible builds name their files so.


class Access(NamedTuple):
    """Like a `Request`, but with absolute paths that mean to the tracer what the task meant."""

    action: Action
    path: str
    follow: bool = False
    flags: int = 0
    target: str = ""


def on_host(pid: int, request: Request, name: Name, cwd: str | None) -> Access:
    """Place the request of a process that sees the same mounts as the tracer. `cwd` is its folder, if that is known."""
    if request.action == "list":
        return Access("list", os.readlink(f"/proc/{pid}/fd/{name.folder}"))
    target = _absolute(pid, request.target, cwd) if request.target else ""
    return Access(request.action, _absolute(pid, name, cwd), request.follow, request.flags, target)


def _absolute(pid: int, name: Name, cwd: str | None) -> str:
    folder, text, _ = name
    if not text:
        return f"/proc/self/fd/{folder}"
    if text.startswith(_OWN_CWD):
        folder, text = AT_FDCWD, text.removeprefix(_OWN_CWD)
    elif text[0] == "/":
        return text
    if folder == AT_FDCWD:
        start = cwd or os.readlink(f"/proc/{pid}/cwd")
    else:
        start = os.readlink(f"/proc/{pid}/fd/{folder}")
    if start[0] != "/":
        raise NotADirectoryError(start)
    return f"{start.rstrip('/')}/{text}"


def record(recorder: Recorder, pid: int, access: Access) -> None:
    action, path, follow, flags, target = access
    changes = recorder.changes
    match action:
        case "examine" | "chdir" | "enter":
            recorder.look("s", path, follow)
        case "open":
            _record_open(recorder, path, follow, flags)
        case "read":
            recorder.look("r", path, follow)
        case "execute":
            recorder.execute(pid, path)
        case "list":
            recorder.listed(pid, path)
        case "truncate":
            changes.open(path, os.O_WRONLY)
        case "chmod":
            changes.set_mode(path, follow)
        case "touch":
            changes.touch(path, follow)
        case "mkdir":
            changes.make_folder(path)
        case "make":
            changes.make(path)
        case "remove":
            changes.remove(path)
        case "rename":
            changes.rename(path, target, bool(flags & RENAME_EXCHANGE), bool(flags & RENAME_NOREPLACE))
        case "link":
            changes.link(path, target, follow)


def _record_open(recorder: Recorder, path: str, follow: bool, flags: int) -> None:
    # O_TMPFILE includes O_DIRECTORY. Its file has no name, and so does not count, until it is linked.
    if flags & (O_PATH | os.O_DIRECTORY):
        recorder.look("s", path, follow)
        if not os.access(path, os.R_OK) and os.path.isdir(path):  # It is refused, so no listing will follow.
            recorder.listed(0, os.path.realpath(path))
    elif flags & WRITING:
        recorder.changes.open(path, flags)
    else:
        recorder.look("r", path, follow)


def only_looks(request: Request) -> bool:
    """Tell whether a request can change nothing, so that making it again says nothing new."""
    return request.action == "examine" or (request.action == "open" and not request.flags & WRITING)
