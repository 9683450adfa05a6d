"""The fallback where nothing can be traced: Python's audit hooks, which miss `stat`, C libraries and other programs."""

from __future__ import annotations

import contextlib
import os
import sys
from _thread import RLock, get_ident
from typing import Any

from ensue.trace.recorder import Recorder, source_of

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MARK = "ensue.mark"
_EVENTS = frozenset(
    """open os.listdir os.scandir os.remove os.rmdir os.mkdir os.rename os.link os.symlink os.truncate os.chmod os.utime
    os.chown os.setxattr os.removexattr sqlite3.connect ctypes.dlopen import subprocess.Popen os.exec os.posix_spawn
    ensue.mark""".split()
)


class Auditor:
    """Feeds this process's own events to whichever recorder is set."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._busy = False  # The recorder's own calls raise events too.
        self._lock = RLock()
        sys.addaudithook(self._on_event)

    def tell(self, text: str) -> None:
        """Pass on a message for `Recorder.mark`."""
        self._on_event(_MARK, (text,))

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if self.recorder is None or event not in _EVENTS:
            return
        with self._lock:
            if self._busy:
                return
            self._busy = True
            here = os.getcwd()
            try:
                paths = [_absolute(one, here) for one in args[:2]]
                os.chdir(self.recorder.root)  # The recorder's paths are relative to it.
                _record(self.recorder, event, args, paths)
            except (OSError, ValueError):
                pass  # The call itself will fail in the same way.
            finally:
                os.chdir(here)
                self._busy = False


def _record(recorder: Recorder, event: str, args: tuple[Any, ...], paths: list[str]) -> None:
    thread = get_ident()
    path = paths[1] if event in ("import", "os.symlink") else paths[0]
    if event == _MARK:
        recorder.mark(thread, args[0])
    elif thread in recorder.muted or not path:
        return
    elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
        recorder.programs.add(os.path.basename(path))
    elif event in ("os.listdir", "os.scandir"):
        recorder.listed(thread, os.path.realpath(path))
    elif event == "open" and args[2] & _WRITING:
        recorder.changes.open(path, args[2])
    elif event in ("open", "import", "ctypes.dlopen"):
        recorder.look("r", source_of(path), True)
    else:
        _record_change(recorder, event, path, paths[-1])


def _record_change(recorder: Recorder, event: str, path: str, target: str) -> None:
    changes = recorder.changes
    match event:
        case "os.rename" if target:
            changes.rename(path, target)
        case "os.link" if target:
            changes.link(path, target)
        case "os.remove" | "os.rmdir":
            changes.remove(path)
        case "os.mkdir":
            changes.make_folder(path)
        case "os.symlink":
            changes.make(path)
        case "os.chmod":
            changes.set_mode(path, True)
        case "os.utime" | "os.chown" | "os.setxattr" | "os.removexattr":
            changes.touch(path, True)
        case "os.truncate":
            changes.open(path, os.O_WRONLY)
        case "sqlite3.connect":
            changes.open(path, os.O_RDWR | os.O_CREAT)


def replay(recorder: Recorder, path: str) -> None:
    """Take in the opens that an untraced command's Python processes have listed: "r" or "w", a path, and NUL."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        opens = dict.fromkeys(os.fsdecode(file.read()).split("\0")[:-1])
        for one in opens:
            if "w" + one[1:] not in opens:
                recorder.look("r", source_of(one[1:]), True)


def _absolute(path: object, here: str) -> str:
    if isinstance(path, str | bytes | os.PathLike):
        return os.path.join(here, os.fsdecode(path))
    return ""
