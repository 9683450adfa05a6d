"""Passes on what the command of `ensue do` prints, or printed when it ran."""

from __future__ import annotations

import contextlib
import sys

from ensue.project.locks import log_path, stderr_path

_PIECE = 1 << 16


class Replay:
    def __init__(self, task: str, stdout: str) -> None:
        """`stdout` is the file that gets the task's standard output."""
        self.task, self.stdout = task, stdout
        self._streams = {stdout: sys.stdout.buffer, stderr_path(log_path(task)): sys.stderr.buffer}
        self._shown: dict[str, int] = {}

    def rewind(self) -> None:
        self._shown.clear()

    def show_new(self) -> None:
        for path, stream in self._streams.items():
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                file.seek(self._shown.get(path, 0))
                while data := file.read(_PIECE):
                    stream.write(data)
                self._shown[path] = file.tell()
            stream.flush()
