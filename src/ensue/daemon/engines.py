"""The caller's side of `daemon.session`: the engines that a script keeps between its calls of `ensue.run`."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
from typing import Any

from ensue.execute import channel as channels

ACCEPTED = "accepted"  # The engine says this before it does anything that has an effect.
_MOST_IDLE = 3


class _Engine:
    """A child process that answers one question at a time. It ends when its channel is closed."""

    def __init__(self, root: str, env: dict[str, str], surroundings: object) -> None:
        self.surroundings = surroundings
        self.is_new = True
        self.channel, theirs = channels.pair()
        self.channel.socket.settimeout(None)
        with contextlib.closing(theirs):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from ensue.cli.api_child import main; main()", str(theirs.fileno())],
                cwd=root,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def ask(self, question: object, relay: bool) -> dict[str, Any] | None:
        """Return the answer; None if the engine has left, and so has done nothing.

        With `relay`, what the run prints goes through `sys.stderr`.
        """
        reader, writer = os.pipe()
        with open(reader, "rb") as printed:
            try:
                with contextlib.suppress(ConnectionError):
                    self.channel.send(question, [writer if relay or not _is_open(2) else 2])
            finally:
                os.close(writer)
            answer = self.channel.receive()
            if answer is None and not self.is_new:
                return None
            self.is_new = False
            if answer == ACCEPTED:
                for line in printed if relay else ():
                    sys.stderr.write(line.decode(errors="replace"))
                answer = self.channel.receive()
        return answer or {"error": "Ensue's process was killed", "failed": True, "mistake": False}

    def close(self) -> None:
        """Stop its run, if there is one, and wait for its end."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        self.channel.close()
        self._process.wait()

    def disown(self) -> None:
        """Call this in a fork of the caller, whose child it is not."""
        self.channel.close()
        self._process.returncode = 0


def _is_open(descriptor: int) -> bool:
    return os.path.exists(f"/dev/fd/{descriptor}")


class Engines:
    """Calls from several threads each get an engine of their own."""

    def __init__(self) -> None:
        self._idle: list[_Engine] = []
        self._lock = threading.Lock()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._disown)

    def ask(self, root: str, env: dict[str, str], question: object, relay: bool) -> dict[str, Any]:
        """Have an engine answer that is as one would be that started now, in `root` and with `env`."""
        place = os.stat(root)
        surroundings = root, place.st_dev, place.st_ino, env
        while True:
            engine = self._take(surroundings) or _Engine(root, env, surroundings)
            answer = None
            try:
                answer = engine.ask(question, relay)
            finally:
                if answer is None:
                    engine.close()
            if answer is not None:
                self._put_back(engine)
                return answer

    def _take(self, surroundings: object) -> _Engine | None:
        with self._lock:
            for engine in reversed(self._idle):
                if engine.surroundings == surroundings:
                    self._idle.remove(engine)
                    return engine
        return None

    def _put_back(self, engine: _Engine) -> None:
        with self._lock:
            self._idle.append(engine)
            if len(self._idle) > _MOST_IDLE:
                self._idle.pop(0).close()

    def _close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _disown(self) -> None:
        self._lock = threading.Lock()
        while self._idle:
            self._idle.pop().disown()
