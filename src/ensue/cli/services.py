"""The services that `--watch` keeps alive between its runs. Each has a worker of its own, which ends it if we die."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable

from ensue.engine import waits
from ensue.engine.waits import Steps
from ensue.execute.job import Job, Report, Site
from ensue.execute.pool import Pending, Pool
from ensue.text import printable


class _Service:
    def __init__(self, name: str, basis: object, site: Site, job: Job) -> None:
        self.name, self.basis = name, basis
        self.report: Report | None = None
        self._folder = tempfile.mkdtemp(prefix="ensue-service-")  # Each run clears the project's scratch files.
        self._log, self._shown = f"{self._folder}/log", 0
        self._pool = Pool(site._replace(scratch=self._folder), 0)
        self._pool.submit(job._replace(log=self._log, capture=False), None).add_done_callback(self._ended)

    def _ended(self, pending: Pending) -> None:
        self.report = pending.result()

    def look(self, seconds: float = 0.0) -> None:
        """Notice whether it has ended."""
        self._pool.wait(seconds)

    def show_output(self) -> None:
        with contextlib.suppress(OSError), open(self._log, "rb") as file:
            file.seek(self._shown)
            for line in file:
                if not line.endswith(b"\n") and self.report is None:
                    break
                self._shown += len(line)
                sys.stderr.buffer.write(b"%s | %s\n" % (os.fsencode(printable(self.name)), line.rstrip(b"\n")))
            sys.stderr.buffer.flush()

    def stop(self) -> None:
        self._pool.stop(at_once=False)

    def close(self) -> None:
        self._pool.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class WatchedServices:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._running: dict[str, _Service] = {}
        self._replaced: list[_Service] = []  # Their last lines are still to be shown.

    def keep_running(self, name: str, basis: object, site: Site, job: Job) -> Steps[None]:
        if old := self._running.get(name):
            old.look()
            if old.report is None and old.basis == basis:
                return
            old.stop()
            while old.report is None:  # It must let go of its port first.
                yield waits.Pause()
                old.look()
            self._replaced.append(old)
        self._running[name] = _Service(name, basis, site, job)

    def attend(self) -> None:
        """Show what they have printed, and say which have ended. Call this between runs."""
        while self._replaced:
            self._finish(self._replaced.pop())
        for service in list(self._running.values()):
            service.look()
            service.show_output()
            if report := service.report:
                why = report.reply.get("error") or report.ending or report.exit
                self._say(f"the service '{printable(service.name)}' has ended ({why}); the next run starts it again")
                self._running.pop(service.name).close()

    def keep_only(self, names: set[str]) -> None:
        """Stop the other services, and wait until they have ended."""
        unwanted = [self._running.pop(name) for name in self._running.keys() - names]
        for service in unwanted:
            service.stop()
        for service in unwanted:
            while service.report is None:
                service.look(1.0)
            self._finish(service)
        self.attend()

    def _finish(self, service: _Service) -> None:
        service.show_output()
        service.close()
