"""The services that `--watch` keeps alive between its runs. Each has a worker of its own, which ends it if we die."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Callable

from ensue.engine import waits
from ensue.engine.events import ServiceChange
from ensue.engine.waits import Steps
from ensue.execute.job import Job, Report, Site
from ensue.execute.pool import Pending, Pool
from ensue.formats import frames
from ensue.text import printable


class _Service:
    def __init__(self, name: str, basis: object, site: Site, job: Job) -> None:
        self.name, self.basis = name, basis
        self.report: Report | None = None
        self._folder = tempfile.mkdtemp(prefix="ensue-service-")  # Each run clears the project's scratch files.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(job.log)
        self._log, self._shown = open(frames.create(job.log), "wb"), 0
        fcntl.flock(self._log, fcntl.LOCK_SH)  # By this, `ensue log --follow` knows that more may come.
        self._log_path = job.log
        self._pool = Pool(site._replace(scratch=self._folder, jobserver=()), 0)
        self._pool.submit(job._replace(capture=False), None).add_done_callback(self._ended)

    def _ended(self, pending: Pending) -> None:
        self.report = pending.result()

    def look(self, seconds: float = 0.0) -> None:
        """Notice whether it has ended."""
        self._pool.wait(seconds)

    def new_lines(self) -> bytes:
        """Return what it has printed since the last call, with its name before each line."""
        lines = []
        with contextlib.suppress(OSError), open(self._log_path, "rb") as file:
            file.seek(self._shown)
            for line in file:
                if not line.endswith(b"\n") and self.report is None:
                    break
                self._shown += len(line)
                lines.append(b"%s | %s\n" % (os.fsencode(printable(self.name)), line.rstrip(b"\n")))
        return b"".join(lines)

    def stop(self) -> None:
        self._pool.stop(at_once=False)

    def close(self) -> None:
        self._pool.close()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class WatchedServices:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._running: dict[str, _Service] = {}
        self._last_lines = b""  # Those of the services that a run has replaced. They wait until it is over.

    def keep_running(self, name: str, basis: object, site: Site, job: Job) -> Steps[ServiceChange]:
        if old := self._running.get(name):
            old.look()
            if old.report is None and old.basis == basis:
                return ServiceChange.LEFT_RUNNING
            old.stop()
            while old.report is None:  # It must let go of its port first.
                yield waits.Pause()
                old.look()
            self._last_lines += old.new_lines()
            old.close()
        self._running[name] = _Service(name, basis, site, job)
        return ServiceChange.RESTARTED if old else ServiceChange.STARTED

    def attend(self) -> None:
        """Show what they have printed, and say which have ended. Call this between runs."""
        _show(self._last_lines)
        self._last_lines = b""
        for service in list(self._running.values()):
            service.look()
            _show(service.new_lines())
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
            self._last_lines += service.new_lines()
            service.close()
        self.attend()


def is_writing(log: str) -> bool:
    """Tell whether a log is that of a service which `--watch` is keeping alive."""
    try:
        with open(log, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _show(lines: bytes) -> None:
    with contextlib.suppress(OSError):  # Nobody may be reading, which is no reason to stop the services.
        sys.stderr.buffer.write(lines)
        sys.stderr.buffer.flush()
