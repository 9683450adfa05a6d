"""The engine that a script keeps between its calls of `ensue.run`. Each call that has work to do runs in a fork of it.

A script that has nothing to do is answered before the engine proper is loaded, so this module imports little.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import gc
import marshal
import os
import select
import sys
from _blake2 import blake2s

from ensue.certificate.check import Check, Head, changed_in, identity, read_head
from ensue.daemon import client
from ensue.execute import channel as channels
from ensue.execute.channel import Channel
from ensue.fingerprint.signature import of_path
from ensue.paths import HISTORY, note_no_work

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from ensue.daemon.compatibility import Compatibility
    from ensue.daemon.preload import Preloader
    from ensue.daemon.statcache import StatCache
    from ensue.frontends.preloaded import Preloaded

    # It takes a question, whether to be quiet, the call, how things differ from its certificate, and what is in memory.
    Perform = Callable[[Any, bool, bytes, Check | None, Preloaded], dict[str, Any]]

_MOST_IDLE = 1800.0  # Seconds. A notebook may stay open for days.
_MOST_REMEMBERED = 500
_LOOKS_BEFORE_WATCHING = 10
_WORTH_WATCHING = 600  # Paths.


class _Certificates:
    """A certificate on disk lapses once another call has written history. Those of pure calls stay valid here.

    A pure call only computes values, and stores them in the cache. So it changes nothing that another call rests on.
    """

    def __init__(self) -> None:
        self._heads: dict[bytes, Head] = {}
        self._history = of_path(HISTORY)
        self._statcache: StatCache | None = None
        self._looks = 0  # Since the last run.

    def answers(self, call: bytes) -> dict[str, Any]:
        """Return a call's results if they are remembered and still hold, and otherwise nothing."""
        if self._history != of_path(HISTORY):  # Another process may have replaced or removed a result.
            self._heads.clear()
        head = self._heads.get(call)
        return head.answers if head and Check(head, self._changed(head)).idle else {}

    def _changed(self, head: Head) -> list[tuple[str, str]]:
        """Watching files takes as long as ten looks at them, so it begins only after a series of hits."""
        from ensue.daemon.statcache import StatCache
        from ensue.daemon.watches import Watches

        self._looks += 1
        if self._looks == _LOOKS_BEFORE_WATCHING and head.path_count > _WORTH_WATCHING:
            self._statcache = self._statcache or StatCache(Watches(say=lambda _: None))
            for _ in self._statcache.watch(head.folders):
                pass
        return self._statcache.changed(head.folders) if self._statcache else changed_in(head.folders)

    def after_run(self, call: bytes, is_pure: bool) -> None:
        from ensue.plan.stored import PLANS

        self._looks = 0
        self._heads.pop(call, None)
        head = read_head(call) if is_pure else None
        if head is None:
            self._heads.clear()
            return
        # Only the latest few plans stay on disk, and an answer needs none.
        head.folders = [folder for folder in head.folders if folder[0] != PLANS]
        self._history, self._heads[call] = head.history, head
        if len(self._heads) > _MOST_REMEMBERED:
            del self._heads[next(iter(self._heads))]


class Session:
    """The current folder must be the project's root. `load` imports what runs need, and returns how to do one."""

    def __init__(self, caller: Channel, load: Callable[[], Perform]) -> None:
        self._caller, self._load = caller, load
        self._certificates = _Certificates()
        self._loaded: tuple[Perform, Preloader, Compatibility | None] | None = None

    def serve(self) -> None:
        """Answer until the caller has gone, or until a fresh engine would differ from this one."""
        is_first = True
        while select.select([self._caller], [], [], _MOST_IDLE)[0] and (message := self._caller.receive()):
            question, quiet, umask = message
            (stderr,) = self._caller.descriptors
            call = identity(blake2s(marshal.dumps(question[:-1], 2)).digest())  # The last field changes no result.
            check, results = None, self._certificates.answers(call)
            if not results:
                head = read_head(call)
                check = Check(head) if head else None
                results = check.head.answers if check and check.idle else {}
            if results:
                os.close(stderr)
                note_no_work()
                self._caller.send({"results": results})
            else:
                os.umask(umask)
                if not self._run(question, quiet, call, check, stderr, is_first):
                    return
            is_first = False

    def _engine(self) -> tuple[Perform, Preloader, Compatibility | None]:
        """Load it, if that has not been done. Only on Linux can it be compared with its caller."""
        if self._loaded is None:
            from ensue.daemon.compatibility import Compatibility
            from ensue.daemon.preload import Preloader

            perform, preloader = self._load(), Preloader()
            self._loaded = perform, preloader, Compatibility(client.BEGAN) if sys.platform == "linux" else None
            gc.freeze()  # A collection in a fork would copy every page.
        return self._loaded

    def _run(self, question: Any, quiet: bool, call: bytes, check: Check | None, stderr: int, is_first: bool) -> bool:
        """Returns False, and does nothing, if a fresh engine would differ. That is checked while the fork starts."""
        from ensue.daemon.engines import ACCEPTED
        from ensue.daemon.preload import ForOneCall

        perform, preloader, compatibility = self._engine()
        mine, theirs = channels.pair()
        pid = os.fork()
        if not pid:
            self._caller.close()
            mine.close()
            preloaded = ForOneCall(preloader, theirs)
            _be_runner(lambda: perform(question, quiet, call, check, preloaded), theirs, stderr)
        theirs.close()
        os.close(stderr)
        with contextlib.closing(mine):
            if not is_first and not _is_like_a_fresh_one(compatibility):
                return False
            self._caller.send(ACCEPTED)
            with contextlib.suppress(ConnectionError):
                mine.send(ACCEPTED)
            answer = self._attend(pid, mine, preloader)
        self._certificates.after_run(call, answer.pop("is_pure", False))
        self._caller.send(answer)
        os.waitpid(pid, 0)
        return True

    def _attend(self, pid: int, runner: Channel, preloader: Preloader) -> dict[str, Any]:
        """Wait for a run's answer, which is empty if the run was killed."""
        listening = [runner, self._caller]
        while True:
            if runner not in select.select(listening, [], [])[0]:  # The caller has gone, or was interrupted.
                listening.pop()
                os.kill(pid, signal.SIGTERM)
                continue
            message = runner.receive()
            if message is None or isinstance(message, dict):
                return message or {}
            preloader.hear(message, runner.descriptors)


def _is_like_a_fresh_one(compatibility: Compatibility | None) -> bool:
    return compatibility is not None and not (compatibility.is_outdated() or compatibility.difference(os.getppid()))


def _be_runner(perform: Callable[[], dict[str, Any]], session: Channel, stderr: int) -> NoReturn:
    try:
        if session.receive() is None:
            os._exit(0)
        os.dup2(stderr, 2)
        os.close(stderr)
        answer = perform()
        sys.stderr.flush()
        os.close(2)  # The caller may be reading it to its end.
        session.send(answer)
    except Exception:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(0)
