"""The resident process. It has one thread, runs no task itself, and keeps no caller waiting for another's work."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import os
import select
import time
from collections.abc import Callable, Iterator
from socket import socket
from typing import Any, NamedTuple

from ensue.certificate.check import Check
from ensue.daemon import client, runner
from ensue.daemon.compatibility import Compatibility
from ensue.daemon.preload import Heads, Preloader
from ensue.daemon.statcache import StatCache
from ensue.daemon.watches import Watches
from ensue.execute import channel as channels
from ensue.execute.channel import Channel
from ensue.fingerprint.signature import of_path
from ensue.frontends.preloaded import Preloaded

_TICK = 1.0  # seconds between looks at whether there is still a reason to stay
_MANY = 3000  # paths; to poll more than these, a plain check with its several processes is quicker


class Commands(NamedTuple):
    """What the command line means, which the server does not know."""

    identify: Callable[[list[str], str], bytes | None]  # the call that a certificate may answer, from words and folder
    idle: Callable[[list[str], Check], str]  # the whole answer, if there is nothing to do
    carry_out: Callable[[list[str], str, Callable[[], Check | None], Preloaded], int]


class Server:
    """The current folder must be the project root."""

    def __init__(self, listener: socket, commands: Commands, most_idle: float, loading_since: int) -> None:
        self._listener, self._commands, self._most_idle = listener, commands, most_idle
        self._root, self._address = os.getcwd(), listener.getsockname()
        self._bound = of_path(self._address)
        self._notices: list[str] = []
        self._told = self._calls = 0
        self._preloader, self._heads, self._statcache = Preloader(), Heads(), StatCache(Watches(self._notices.append))
        self._compatibility = Compatibility(loading_since)
        self._runners: dict[int, Channel] = {}
        self._background: Iterator[None] | None = self._prepare()
        self._started = self._last_call = time.monotonic()
        self._leaving = False
        self._poll = select.poll()
        for descriptor in (listener.fileno(), self._statcache.watches.descriptor):
            if descriptor >= 0:
                self._poll.register(descriptor, select.POLLIN)

    def serve(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: self._leave())
        next_look = 0.0
        while not self._leaving:
            ready = dict(self._poll.poll(0 if self._background else _TICK * 1000))
            if heard := ready.keys() & self._runners.keys():
                for descriptor in heard:
                    self._hear(descriptor)
            elif self._listener.fileno() in ready:
                self._accept()
            elif self._background and next(self._background, True):
                self._background = None
            self._statcache.watches.drain()
            if (now := time.monotonic()) >= next_look:
                next_look = now + _TICK
                idle = not self._runners and now - self._last_call > self._most_idle
                self._leaving |= idle or not self._is_in_place()
        self._leave()

    def _leave(self) -> None:
        self._leaving = True
        if of_path(self._address) == self._bound:
            os.unlink(self._address)

    def _is_in_place(self) -> bool:
        try:
            return os.getcwd() == self._root and of_path(self._address) == self._bound
        except OSError:
            return False

    def _prepare(self) -> Iterator[None]:
        """Get ready for the next call, in steps between which it may come."""
        self._preloader.refresh()
        yield
        yield from self._statcache.watch(self._heads.folders())

    def _hear(self, descriptor: int) -> None:
        channel, message = self._runners[descriptor], None
        with contextlib.suppress(TimeoutError):
            message = channel.receive()
        if message is None:
            self._poll.unregister(descriptor)
            self._runners.pop(descriptor).close()
            self._last_call, self._background = time.monotonic(), self._prepare()
        else:
            self._preloader.hear(message, channel.descriptors)

    def _accept(self) -> None:
        # A caller who has gone, or is too slow, costs only its own call.
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            connection.settimeout(client.PATIENCE)
            process, user = client.peer(caller := Channel(connection))
            if user == os.getuid() and (question := caller.receive()):
                self._answer(question, caller, process)

    def _objection(self, question: dict[str, Any], process: int) -> str:
        if self._compatibility.is_outdated() or not self._is_in_place():
            self._leave()
            return "Ensue or the project has changed since it started"
        if question["root"] != self._root:
            return f"it knows this project as {self._root}"
        if question["interpreter"] != client.interpreter():
            return "it runs on another Python, or with other PYTHON* variables or another encoding"
        return self._compatibility.difference(process)

    def _answer(self, question: dict[str, Any], caller: Channel, process: int) -> None:
        argv, objection = question["argv"], self._objection(question, process)
        if argv[0] == "daemon":
            return caller.send(self._manage(argv[1], objection))
        if objection:
            return caller.send((client.DECLINED, objection, ""))
        self._calls, self._last_call = self._calls + 1, time.monotonic()
        notices, self._told = "".join(f"ensue: {one}\n" for one in self._notices[self._told :]), len(self._notices)
        _adopt(question["variables"])
        call = self._commands.identify(argv, question["here"])
        head, check = self._heads.of(call) if call else None, None
        if head and self._statcache.polled(head.folders) <= max(_MANY, head.path_count // 2):
            check = Check(head, self._statcache.changed(head.folders))
            if text := self._commands.idle(argv, check):
                self._background = self._background or self._prepare()
                return caller.send((client.ANSWERED, text, notices))

        def command(preloaded: Preloaded) -> int:
            if check and (bundles := preloaded.bundles()):
                seen = self._statcache.outside(check.head.folders)
                for bundle in bundles.values():
                    bundle.take_as_seen(seen)
            return self._commands.carry_out(
                argv, question["here"], lambda: check or (Check(head) if head else None), preloaded
            )

        self._preloader.refresh()
        mine, theirs = channels.pair()
        if not (pid := os.fork()):
            for descriptor in (
                self._listener.fileno(),
                self._statcache.watches.descriptor,
                mine.fileno(),
                *self._runners,
            ):
                os.closerange(descriptor, descriptor + 1)  # a long run must not keep them open after the server's end
            runner.become(question, caller, theirs, self._preloader, command)
        theirs.close()
        mine.socket.settimeout(client.PATIENCE)
        self._runners[mine.fileno()] = mine
        self._poll.register(mine, select.POLLIN)
        caller.send((client.RUNNING, pid, notices))

    def _manage(self, verb: str, objection: str) -> dict[str, Any] | None:
        if verb == "stop":
            self._leave()
        elif self._leaving:
            return None
        else:
            for _ in self._prepare():
                pass
        self._told = len(self._notices)
        return {
            "pid": os.getpid(),
            "seconds": time.monotonic() - self._started,
            "calls": self._calls,
            "watched": len(self._statcache.watches.alive),
            "polled": self._statcache.polled(self._heads.folders()),
            "imported": bool(self._preloader.hosts.hosts),
            "libraries": self._preloader.hosts.has_libraries,
            "notices": self._notices,
            "objection": objection,
        }


def _adopt(variables: dict[bytes, bytes]) -> None:
    if list(os.environb.items()) != list(variables.items()):
        os.environb.clear()
        os.environb.update({name: value for name, value in variables.items() if name})
