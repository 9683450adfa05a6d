"""Takes each stopped system call of one task to its recorder, before the call goes ahead."""

from __future__ import annotations

from ensue.trace import access, syscalls
from ensue.trace.access import Access
from ensue.trace.affinity import Affinity
from ensue.trace.calltable import AT_FDCWD, CALLS
from ensue.trace.decode import PIECE, Name, Reader, Registers, Request, decode
from ensue.trace.observations import RawCall
from ensue.trace.recorder import MARKER, Recorder
from ensue.trace.view import Namespaces, Translation

# For each call that may only look at a path: the places of its folder, its flags and its path.
_LOOKS = {
    number: (call.folder, call.flags, call.path) for number, call in CALLS.items() if call.action in ("open", "examine")
}


class Dispatcher:
    """Decodes one task's calls, places their paths, and skips those that can say nothing new."""

    def __init__(self, recorder: Recorder, cwd: str, reader: Reader, affinity: Affinity) -> None:
        self.recorder = recorder
        self.for_tracer: dict[int, str] = {}  # by thread: the marker that the tracer is to act on at its next stop
        self.namespaces: Namespaces | None = None  # set once a process may see other mounts than the tracer
        self.may_block = False  # The task serves a file system itself, so `translate` may have to wait for the task.
        self._seen = recorder.observations
        self._cwd: str | None = cwd  # the folder of every process, until one of them changes its own
        self._seen.start_in(cwd)
        self._reader = reader
        self._affinity = affinity

    def handle(self, pid: int, registers: Registers) -> None:
        """Record a call. Most are on the same few system files, task after task, so this is the hottest code."""
        if self.namespaces:
            self.apply(pid, self.translate(pid, registers))
            return
        raw = path = None
        places = _LOOKS.get(registers[0])
        if places:
            seen, (folder, flags, address) = self._seen, places
            path = self._reader.short_text(pid, registers[address])
            raw = registers[0], registers[folder], registers[flags], path
            notes = seen.familiar.get(raw)
            if notes is not None:
                if pid not in self.recorder.muted:
                    seen.met[raw] = notes
                return
            if raw in seen.repeated:
                return
            known = seen.nearby.get(raw)
            if known and self._cwd and pid not in self.recorder.muted and seen.repeat(raw, known):
                return
        try:
            request = decode(self._reader, pid, registers, path)
            if request:
                self._handle_new(pid, registers, request, raw if path and len(path) < PIECE else None)
        except PermissionError:
            self.recorder.troubles.add("sealed")
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            pass  # The descriptor is bad, or the process was killed, so the call does nothing.

    def _handle_new(self, pid: int, registers: Registers, request: Request, raw: RawCall | None) -> None:
        name = request.name
        if request.action in ("mount", "enter") or (name and name.confined):
            self.namespaces = Namespaces()
            self._affinity.release()
            self.handle(pid, registers)
            return
        counts = self._note(pid, request)
        if self.recorder.supplier and name and not name.text.startswith(MARKER):
            self._supply(pid, access.on_host(pid, request, name, self._cwd), counts)
        if not counts or not name:
            return
        if name.text.rpartition("/")[2] == "status":  # In /proc, that file shows the task's cores.
            self._affinity.release()
            raw = None
        placed = access.on_host(pid, request, name, self._cwd)
        if not (raw and access.only_looks(request) and self._is_fixed(name, placed)):
            raw = None
        self._seen.begin_call(pid, raw, absolute=placed.path is name.text)
        access.record(self.recorder, pid, placed)
        self._seen.end_call()

    def _supply(self, pid: int, placed: Access, counts: bool) -> None:
        """A call needs its files even if it does not count."""
        if supplier := self.recorder.supplier:
            self._seen.begin_call(pid, None, absolute=False)
            supplier.supply(placed.path, placed.follow, placed.action, counts)
            if placed.target:
                supplier.supply(placed.target, False, placed.action, counts)

    def _is_fixed(self, name: Name, placed: Access) -> bool:
        """Tell whether a name means the same to every process of the task."""
        return placed.path is name.text or (self._cwd is not None and name.folder == AT_FDCWD)

    def _note(self, pid: int, request: Request) -> bool:
        """Take in all of a request but its paths, and return whether those count."""
        recorder, action = self.recorder, request.action
        if request.name and request.name.text.startswith(MARKER):
            if recorder.mark(pid, text := request.name.text.removeprefix(MARKER)):
                self.for_tracer[pid] = text
                syscalls.interrupt(pid)
            return False
        if action == "chdir" and self._cwd:
            # From now on a relative path means what the folder of its own process makes it mean.
            self._cwd = None
            self._seen.repeated.clear()
            self._seen.nearby = {}
        elif action in ("cores", "choose cores"):
            self._affinity.release(to_choose=action == "choose cores")
        elif action == "debug":
            recorder.troubles.add("debugger")
        elif action == "hidden":
            recorder.troubles.add("sealed")
        if request.native:
            recorder.native()
        return action == "execute" or pid not in recorder.muted

    def translate(self, pid: int, registers: Registers) -> Translation:
        """The first half of `handle` where mounts may differ. With `may_block`, it runs on a thread of its own."""
        assert self.namespaces
        try:
            request = decode(Reader(may_block=True) if self.may_block else self._reader, pid, registers)
            return self.namespaces.translate(pid, request) if request else Translation(None, [])
        except PermissionError:
            return Translation(Request("hidden"), [])
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            return Translation(None, [])

    def apply(self, pid: int, translation: Translation) -> None:
        """The second half, which touches only this machine's own files."""
        request = translation.request
        if request is None:
            return
        if translation.program:
            self.recorder.began(pid, translation.program)
        if request.file_system.startswith("fuse"):
            self.may_block = True
        counts = self._note(pid, request)
        for placed in translation.accesses:
            self._supply(pid, placed, counts)
        if counts:
            self._seen.begin_call(pid, None, absolute=False)
            for placed in translation.accesses:
                access.record(self.recorder, pid, placed)
