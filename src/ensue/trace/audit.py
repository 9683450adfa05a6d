"""The fallback where nothing can be traced: Python's audit hooks, which miss `stat`, C libraries and other programs."""

from __future__ import annotations

import contextlib
import os
import sys
from _thread import RLock, get_ident
from typing import Any

from ensue.trace.recorder import Recorder, source_of

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EVENTS = frozenset(
    "open os.listdir os.scandir os.remove os.rmdir os.mkdir os.rename os.link os.symlink os.truncate os.chmod "
    "sqlite3.connect ctypes.dlopen import subprocess.Popen os.exec os.posix_spawn".split()
)


class Auditor:
    """Feeds this process's own events to whichever recorder is set."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._busy = False
        self._lock = RLock()
        sys.addaudithook(self._event)

    def tell(self, text: str) -> None:
        self._event("mark", (text,))

    def _event(self, event: str, args: tuple[Any, ...]) -> None:
        if self.recorder is None or (event not in _EVENTS and event != "mark"):
            return
        with self._lock:
            if self._busy:
                return
            self._busy = True
            here = os.getcwd()
            try:
                paths = [_absolute(one, here) for one in args[:2]]
                os.chdir(self.recorder.root)  # the recorder's paths are relative to it
                self._record(self.recorder, event, args, paths)
            except (OSError, ValueError):
                pass  # the call itself will fail in the same way
            finally:
                os.chdir(here)
                self._busy = False

    @staticmethod
    def _record(recorder: Recorder, event: str, args: tuple[Any, ...], paths: list[str]) -> None:
        thread, path = get_ident(), paths[1 if event in ("import", "os.symlink") else 0]
        if event == "mark":
            recorder.mark(thread, args[0])
        elif thread in recorder.muted or not path:
            return
        elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
            recorder.programs.add(os.path.basename(path))
        elif event in ("os.listdir", "os.scandir"):
            recorder.listed(thread, os.path.realpath(path))
        elif event in ("os.rename", "os.link"):
            getattr(recorder, event[3:])(*paths)
        elif event in ("os.remove", "os.rmdir"):
            recorder.remove(path)
        elif event in ("os.mkdir", "os.symlink"):
            (recorder.make if event == "os.mkdir" else recorder.make_link)(path)
        elif event in ("os.truncate", "os.chmod", "sqlite3.connect") or (event == "open" and args[2] & _WRITING):
            recorder.write(path, args[2] if event == "open" else os.O_CREAT)
        else:
            recorder.look("r", source_of(path), True)


def replay(recorder: Recorder, path: str) -> None:
    """Take in the opens that an untraced command's Python processes have listed."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        opens = dict.fromkeys(os.fsdecode(file.read()).split("\0")[:-1])
        for one in opens:
            if "w" + one[1:] not in opens:
                recorder.look("r", source_of(one[1:]), True)


def _absolute(path: object, here: str) -> str:
    return os.path.join(here, os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else ""
