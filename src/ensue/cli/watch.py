"""`ensue run --watch`: runs again whenever something changes that the last run rested on."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import time
from collections.abc import Callable

from ensue import paths
from ensue.certificate import check as certificates
from ensue.cli.display import Display
from ensue.cli.invocation import Invocation
from ensue.cli.screen import display_for
from ensue.cli.services import WatchedServices
from ensue.daemon.footprint import Footprint
from ensue.daemon.hosts import HostKeeper
from ensue.daemon.statcache import StatCache
from ensue.daemon.watches import Watches
from ensue.engine import news
from ensue.engine.build import Build
from ensue.engine.events import Listener, Mode, Request
from ensue.errors import EnsueError
from ensue.records import Observed
from ensue.text import printable

_PAUSE = 0.05  # Seconds between looks. It is also the time that an editor gets to finish saving.
_MOST_PAUSES = 20  # To wait for a burst of changes to end.

Perform = Callable[[Invocation, Build, Display], int]


def watch(invocation: Invocation, request: Request, perform: Perform) -> int:
    watcher = _Watcher(invocation, request, perform)
    try:
        while watcher.run() != 130:
            sys.stdout.flush()
            _tidy()
            changed = watcher.wait()
            more = f" and {len(changed) - 1:,} more" if len(changed) > 1 else ""
            _say(f"{printable(changed[0].removesuffix('/.'))}{more} changed")
    finally:
        watcher.services.keep_only(set())
    return 130


class _Watcher:
    def __init__(self, invocation: Invocation, request: Request, perform: Perform) -> None:
        self._invocation, self._request, self._perform = invocation, request, perform
        invocation.preloaded = HostKeeper()
        self._call = certificates.identity(
            ("watch", request.targets, tuple(request.source), request.here, request.words)
        )
        self._footprint, self._statcache, self._stop = Footprint(), StatCache(Watches(_say)), _Stop()
        self.services = WatchedServices(_say)
        self._has_begun = False  # The call's names have been found in the plan at least once.
        self._failed_plan: Observed | None = None  # What the build file had observed when its import failed.
        self._was_refused = False  # The last run ended on a mistake, before it could decide its tasks.

    def _check(self) -> certificates.Check | None:
        is_plain = self._request.mode is Mode.RUN and not self._request.force
        head = certificates.read_head(self._call) if is_plain else None
        return certificates.Check(head) if head else None

    def run(self) -> int:
        self._stop.at_once, self._failed_plan, self._was_refused = True, None, False
        try:
            with display_for(self._request) as display:
                display.leaves_services = True
                with self._invocation.build(self._request, display, self._footprint, self.services) as build:
                    status = self._run_build(build, display)
            if not status:
                self.services.keep_only({task.name for task in build.summary.decided})
            return status
        except BrokenPipeError:
            raise
        except _WrongCall as wrong:
            raise wrong.error from None
        except (EnsueError, OSError) as error:
            self._was_refused = True
            _say(str(error))
            return 1
        finally:
            self._stop.at_once = False

    def _run_build(self, build: Build, display: Display) -> int:
        try:
            return self._perform(self._invocation, build.open(self._call, self._check()), display)
        except EnsueError as error:
            self._failed_plan = build.loader.failed_on
            if self._failed_plan is None and not self._has_begun and not build.has_begun:
                raise _WrongCall(error) from None
            raise
        finally:
            self._has_begun |= build.has_begun
            self._footprint.complete(build)
            head = certificates.read_head(self._call)
            if head and head.run == build.project.run:
                self._footprint.keep_only(head.folders)

    def wait(self) -> list[str]:
        """Return what has changed, once that calls for a run."""
        changed = self._look(self._footprint.folders())
        if self._calls_for_a_run(changed, even_if_unchanged=True):
            return changed or ["an input"]
        for _ in self._statcache.watch(self._footprint.folders()):
            self._stop.heed()
        _say("watching for changes; Ctrl-C ends this")
        while not self._calls_for_a_run(changed := self._next_burst()):
            pass
        files = [path for path in changed if not path.endswith("/.")]
        return list(filter(paths.inside, files)) or files or changed

    def _look(self, folders: list[certificates.Folder]) -> list[str]:
        return self._footprint.absorb(self._statcache.changed(folders))

    def _next_burst(self) -> list[str]:
        changed: list[str] = []
        folders, pause, pauses = self._footprint.folders(), _PAUSE, 0
        while pauses < _MOST_PAUSES:
            time.sleep(pause)
            self._stop.heed()
            self.services.attend()
            began, differing = time.monotonic(), self._statcache.changed(folders)
            more = self._footprint.absorb(differing)
            if differing:
                folders = self._footprint.folders()
            if changed and not more:
                break
            changed += more
            pauses += bool(changed)
            # While nothing changes, looking takes at most a twentieth of a core.
            pause = _PAUSE if changed else min(max(_PAUSE, 20 * (time.monotonic() - began)), 1.0)
        os.getcwd()  # This fails once the project is deleted.
        return list(dict.fromkeys(changed))

    def _calls_for_a_run(self, changed: list[str], even_if_unchanged: bool = False) -> bool:
        """A new signature may mean no more than an editor's scratch file beside the sources, so ask the engine."""
        if not changed and (self._was_refused or not even_if_unchanged):
            return False
        if self._was_refused and any(not path.endswith("/.") for path in changed):
            return True
        try:
            with self._invocation.build(self._request._replace(mode=Mode.DRY), Listener()) as build:
                if self._failed_plan is not None:
                    return news.differs_from(build, self._failed_plan)
                return news.has_news(build, self._call, self._check(), only_the_plan=self._was_refused)
        except (EnsueError, OSError):
            return bool(changed)
        finally:
            _tidy()


class _WrongCall(Exception):
    """A mistake in the call itself, which no edit is expected to cure."""

    def __init__(self, error: EnsueError) -> None:
        self.error = error


class _Stop:
    """Remembers a request to stop. An exception alone would be lost if it were raised inside a finaliser."""

    def __init__(self) -> None:
        self.at_once = self._asked = False
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._ask)

    def _ask(self, *_: object) -> None:
        self._asked = True
        if self.at_once:
            self.heed()

    def heed(self) -> None:
        if self._asked:
            raise KeyboardInterrupt


def _say(text: str) -> None:
    print(f"ensue: {text}", file=sys.stderr, flush=True)


def _tidy() -> None:
    """A run expects its process to end soon after it."""
    gc.unfreeze()
    gc.collect()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
