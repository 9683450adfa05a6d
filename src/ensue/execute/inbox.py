"""A worker's end of its channel to the engine. Jobs may arrive while another is running."""

from __future__ import annotations

import contextlib
from collections import deque

from ensue.execute.channel import Channel
from ensue.execute.job import HANDED_BACK, Job, Order, Report


class Inbox:
    def __init__(self, engine: Channel) -> None:
        self._engine = engine
        self.fileno = engine.fileno
        self.is_orphaned = False  # The engine has died.
        self.hosts: dict[bool, Channel] = {}  # Those that have come with jobs, by whether they are traced.
        self._jobs: deque[Job] = deque()
        self._env: dict[str, str] = {}
        self._caller: dict[str, str] = {}

    def has_news(self) -> bool:
        """Tell whether `next_job` would return at once."""
        return bool(self._jobs) or self.is_orphaned

    def next_job(self) -> Job | None:
        """Wait for a job. An order to stop that arrives meanwhile has come too late."""
        while not self.has_news():
            self.read()
        return None if self.is_orphaned else self._jobs.popleft()

    def read(self) -> Order | None:
        """Take one message, and return it if it is an order. The engine's death counts as "stop"."""
        message = self._engine.receive()
        if message is None:
            self.is_orphaned = True
            return "stop"
        if isinstance(message, tuple):
            self._add(Job._make(message))
            return None
        self.hand_back()
        order: Order = message
        return order

    def _add(self, job: Job) -> None:
        """The engine leaves out the variables that it has sent with an earlier job."""
        self._env, self._caller = job.env or self._env, job.caller or self._caller
        if self._engine.descriptors:
            self.hosts[job.traced] = Channel(self._engine.descriptors[0])
        self._jobs.append(job._replace(env=self._env, caller={} if job.kind == "command" else self._caller))

    def hand_back(self) -> None:
        """Give up the jobs that have not started."""
        while self._jobs:
            self.answer(Report(1, 0.0, HANDED_BACK, number=self._jobs.popleft().number))

    def answer(self, report: Report) -> None:
        with contextlib.suppress(ConnectionError):
            self._engine.send(report.flat())
