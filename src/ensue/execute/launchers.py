"""Makes and keeps one worker's launchers: one for each way of starting a task that it has met."""

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import os
from typing import Any, NamedTuple

from ensue.execute import channel as channels
from ensue.execute import launcher
from ensue.execute.channel import Channel
from ensue.execute.job import Site
from ensue.execute.launcher import Launcher
from ensue.execute.output import Streams
from ensue.trace import probe, seccomp, syscalls


class Kind(NamedTuple):
    forked: bool  # It is a fork of a host, and forks functions. Otherwise it spawns programs.
    traced: bool
    hides_readlink: bool = False  # See `trace.compilers`.


class Launchers:
    """`host_end` is given only to the worker that starts a host, whose launcher hands it on."""

    def __init__(self, streams: Streams, hosts: dict[bool, Channel], host_end: int | None, site: Site) -> None:
        self._hosts = hosts  # by whether they are traced
        self.made: dict[Kind, Launcher] = {}
        self._variables: dict[Kind, dict[str, str]] = {}  # those that each has been sent last
        self._streams = streams
        self._host_end = host_end
        self._jobserver = site.jobserver
        self._may_notify = host_end is None or site.hosts_notify

    def make(self, kind: Kind) -> Launcher:
        filters = self._filters(kind) if kind.traced else (b"", b"")
        mine, theirs = channels.pair()
        if kind.forked:
            handed_on = [] if self._host_end is None else [self._host_end]
            self._hosts[kind.traced].send(os.getpid(), [theirs.fileno(), self._streams.stdout, *handed_on])
        elif not os.fork():
            self._become_launcher(theirs, kind.traced)
        theirs.close()
        made = self.made[kind] = launcher.connect(mine, self._streams.stderr, *filters)
        if kind.traced:
            syscalls.seize(made.pid)
        return made

    def starts_commands(self, kind: Kind) -> bool:
        """Tell it from a launcher that starts a host, or forks functions from one."""
        return not kind.forked and self._host_end is None

    def shortened(self, kind: Kind, request: Any) -> Any:
        """Return a request for a program that is about to be sent, without variables that its launcher already has."""
        program, argv, redirections, env, cwd = request
        known, self._variables[kind] = self._variables.get(kind), env
        if known is not None and list(known.items()) == list(env.items()):  # A program can see their order.
            return program, argv, redirections, None, cwd
        return request

    def _filters(self, kind: Kind) -> tuple[bytes, bytes]:
        """Return the filter that notifies, and the one that stops for ptrace if the first is empty or refused.

        A fork of a host adds a filter that notifies its own worker, which then goes before the host's filter.
        """
        fstats = probe.support().fstats
        notifying = stopping = b""
        if probe.notifications_help() and self._may_notify:
            for_host, cores = self._host_end is not None, self.starts_commands(kind)
            notifying = seccomp.program(True, fstats, not kind.hides_readlink, for_host, cores)
        if not kind.forked:
            stopping = seccomp.program(False, fstats, readlink=not kind.hides_readlink)
        return notifying, stopping

    def _become_launcher(self, channel: Channel, traced: bool) -> None:
        try:
            os.dup2(self._streams.stdout, 1)
            channels.close_all_but([channel.fileno(), self._host_end or 0, *self._jobserver])
            channel.send(os.getpid())
            launcher.serve(channel, traced, launcher.Spawner().start)
        finally:
            os._exit(1)

    def kill(self) -> None:
        for one in self.made.values():
            one.channel.close()
            with contextlib.suppress(OSError):
                os.kill(one.pid, signal.SIGKILL)
            if one.listener is not None:
                os.close(one.listener)
        self.made.clear()
        self._variables.clear()
