"""The states of files and the entries of folders, each read once for as long as its signature holds."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import fcntl
import os
import stat as modes
import time
from collections.abc import Callable, Iterable, Iterator

from ensue.fingerprint import signature, states
from ensue.fingerprint.digest import blake3, of_data
from ensue.fingerprint.memo import Memo
from ensue.fingerprint.states import FOLDER, MISSING, SPECIAL, UNREADABLE

CHUNK = 1 << 20

Entries = tuple[str, ...] | None  # The sorted names in a folder, with "/" after each folder; None if there is none.


def chunks(path: str) -> Iterator[bytes]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = 1 << 16
        while data := os.read(descriptor, size):
            yield data
            if len(data) == size:
                size = CHUNK
    finally:
        os.close(descriptor)


def digest_of(pieces: Iterable[bytes]) -> str:
    hasher = blake3()
    for data in pieces:
        hasher.update(data)
    return hasher.hexdigest()


def digest_file(path: str) -> str:
    return digest_of(chunks(path))


def entries_of(folder: str) -> Entries:
    try:
        with os.scandir(folder) as found:
            return tuple(sorted([e.name + "/" if e.is_dir(follow_symlinks=False) else e.name for e in found]))
    except OSError:
        return None


def _package_of(metadata_folder: str) -> str:
    """`Ruamel.Yaml-0.18.dist-info/` gives `ruamel_yaml`."""
    name = metadata_folder.rpartition(".")[0].partition("-")[0].lower()
    return "_".join(filter(None, name.replace(".", "_").split("_")))


def module_entries(entries: Entries, name: str) -> tuple[str, ...]:
    """Return those entries of a folder that could change the import of `name`, or that end like `*name`."""
    from bisect import bisect_left

    if not entries:
        return ()
    if name.startswith("*-info:"):  # The metadata of one installed package, whose name follows in its normal form.
        found = (entry for entry in module_entries(entries, "*-info") if entry[:1].lower() == name[7:8])
        return tuple(entry for entry in found if _package_of(entry) == name.removeprefix("*-info:"))
    if name.startswith("*"):
        return tuple(entry for entry in entries if entry.rstrip("/").endswith(name[1:]))
    near = entries[bisect_left(entries, name) : bisect_left(entries, name + "0")]
    return tuple(
        entry
        for entry in near
        if entry in (name, name + "/") or (entry[len(name)] == "." and entry.endswith((".py", ".pyc", ".so")))
    )


def listing_path(folder: str) -> str:
    """Return the name under which a folder's entries are signed, apart from the folder itself."""
    return folder + "/."


class Files:
    """One run's view of the disk. What it has seen stays as seen until it is told to forget.

    A file is *racy* if its signature does not vouch for its content: it was read within one clock tick of a write, or a
    process has it mapped for writing. Its state is then not remembered beyond this run.
    """

    def __init__(self, by_mtime: Callable[[str], bool] | None = None) -> None:
        self.by_mtime = by_mtime
        self.seen: dict[str, tuple[int, str]] = {}
        self._listed: dict[str, tuple[int, Entries]] = {}
        self._current: set[str] = set()  # The listings that need no new look at their folder.
        self._racy: dict[str, tuple[int, object]] = {}
        self._changed_unsigned: set[str] = set()  # Their content changed while their signature stayed.
        self._assumed: dict[str, str] = {}
        self._assumed_in: dict[str, dict[str, str]] = {}  # The same by folder and name.
        self._memo = Memo()

    def look(self, path: str) -> tuple[int, str]:
        """Return the signature and the state of a path, without following a final link."""
        found = self.seen.get(path)
        if found is None:
            found = self.seen[path] = self._read(path)
        if self._assumed and path in self._assumed:
            return found[0], self._assumed[path]
        return found

    def state(self, path: str) -> str:
        return self.look(path)[1]

    def was_seen_with(self, path: str, signed: object) -> bool:
        """Tell whether this run knows the state that goes with this signature of a path."""
        return path in self.seen and self.seen[path][0] == signed and path not in self._racy

    def new_signature_if_same(self, path: str, old_signature: int) -> int | None:
        """Return a file's signature, if it is known to have the state that it had under an older one."""
        before = self._memo.get(path)
        if before is None or before[0] != old_signature:
            return None
        signed, state = self._read(path)
        self.seen.pop(path, None)  # Its tasks may be decided much later, and must look again then.
        return signed if state == before[1] and path not in self._racy else None

    def fresh(self, path: str) -> tuple[int, str]:
        """Look at the disk again."""
        found = self.seen[path] = self._read(path)
        return found

    def forget(self, path: str) -> None:
        """Note that a path may have been written, which may also have made the folders above it."""
        if path in self._assumed:
            del self._assumed[path]
            folder, _, name = path.rpartition("/")
            del self._assumed_in[folder or "."][name]
        self._current.discard(".")
        while path:
            self._current.discard(path)
            self.seen.pop(path, None)
            path = path.rpartition("/")[0]

    def forget_all(self) -> None:
        self.seen.clear()
        self._current.clear()

    def assume(self, path: str, state: str) -> None:
        """Answer as if a path had this state, which a dry run would restore."""
        self._assumed[path] = state
        folder, _, name = path.rpartition("/")
        self._assumed_in.setdefault(folder or ".", {})[name] = state
        if folder and state != MISSING and self.state(folder) == MISSING:
            self.assume(folder, FOLDER)

    def learn(self, path: str, signed: int, state: str, racy: bool) -> None:
        """Take the state of a file that the caller has just read or written."""
        self.seen[path] = found = (signed, state)
        self._note_raciness(path, found, racy)
        if not racy:
            self._memo.put(path, found)

    def written(self, path: str, state: str, mtime: int) -> None:
        """Take the state of a file that Ensue has just written and given a time in the past, without reading it.

        Any later write gives it a later time, and so another signature.
        """
        self.forget(path)
        stat = os.lstat(path)
        if not (self.by_mtime and self.by_mtime(path)):
            racy = stat.st_mtime_ns != mtime or mtime >= signature.tick()
            self.learn(path, signature.of_stat(stat), state, racy)

    def _note_raciness(self, path: str, found: tuple[int, object], racy: bool) -> None:
        before = self._racy.pop(path, found)
        if before[0] == found[0] and before != found:
            self._changed_unsigned.add(path)
        if racy:
            self._racy[path] = found

    def expire(self, signed_paths: Iterable[str]) -> None:
        """Look again, next time, at these paths and listings."""
        for path in signed_paths:
            if path.endswith("/."):
                self.listing(path[:-2], again=True)
            else:
                self.seen.pop(path, None)

    def signature_of(self, signed_path: str) -> int:
        """Return the signature that this run knows for a path or a listing."""
        return self.listing(signed_path[:-2])[0] if signed_path.endswith("/.") else self.look(signed_path)[0]

    def _read(self, path: str) -> tuple[int, str]:
        try:
            stat = os.lstat(path)
            if modes.S_ISDIR(stat.st_mode):
                return signature.A_FOLDER, FOLDER
            signed = signature.of_stat(stat)
            if modes.S_ISLNK(stat.st_mode):
                return signed, states.of_link(os.readlink(path))
        except (OSError, ValueError):
            return signature.ABSENT, MISSING
        if not modes.S_ISREG(stat.st_mode):
            return signed, SPECIAL
        if self.by_mtime and self.by_mtime(path):
            return signed, states.by_time(stat.st_size, stat.st_mtime_ns)
        known = self._memo.get(path)
        if known and known[0] == signed:
            return known
        racy = is_racy(stat) or is_open_for_writing(path)
        try:
            state = states.of_file(digest_file(path), stat.st_mode)
        except OSError:
            return signed, UNREADABLE
        self.learn(path, signed, state, racy)
        return signed, state

    def listing(self, folder: str, again: bool = False) -> tuple[int, Entries]:
        found = self._listed.get(folder)
        if not found or again or folder not in self._current:
            found = self._listed[folder] = self._list(folder, found)
            self._current.add(folder)
        if self._assumed and folder in self._assumed_in:
            return found[0], self._with_assumed(folder, found[1])
        return found

    def _list(self, folder: str, known: tuple[int, Entries] | None) -> tuple[int, Entries]:
        try:
            stat = os.stat(listing_path(folder))
        except (OSError, ValueError):
            return signature.ABSENT, None
        signed = signature.of_stat(stat)
        if known and known[0] == signed and listing_path(folder) not in self._racy:
            return known
        racy = signature.unsettled(stat) > 0
        found = signed, entries_of(folder)
        self._note_raciness(listing_path(folder), found, racy)
        return found

    def _with_assumed(self, folder: str, entries: Entries) -> Entries:
        assumed = self._assumed_in[folder]
        kept = [entry for entry in entries or () if entry.rstrip("/") not in assumed]
        added = [name + "/" if state == FOLDER else name for name, state in assumed.items() if state != MISSING]
        return None if entries is None and not added else tuple(sorted(kept + added))

    def settle(self) -> set[str]:
        """Read again what was racy, and return the paths for which no signature vouches even now."""
        for path in list(self._racy):
            with contextlib.suppress(OSError):
                wait_out(os.lstat(path))
            if path.endswith("/."):
                self.listing(path[:-2], again=True)
            else:
                self._read(path)
        return self._changed_unsigned | self._racy.keys()

    def withhold(self, secrets: list[str]) -> None:
        """Keep the names that hold these out of what is saved."""
        self._memo.secrets.update(secrets)

    def save(self) -> None:
        self._memo.save()


def wait_out(stat: os.stat_result) -> None:
    """Let the clock tick of a file's last write pass, if that is a matter of milliseconds."""
    while 0 < signature.unsettled(stat) < 30_000_000:
        time.sleep(0.0005)


def is_racy(stat: os.stat_result) -> bool:
    """Call before reading a file. Waiting out the tick is cheaper than reading a large one twice."""
    if stat.st_size > 4 * CHUNK:
        wait_out(stat)
    return signature.unsettled(stat) > 0


def is_open_for_writing(path: str) -> bool:
    """A write through a memory map moves no time. The kernel refuses a lease on a file that has such a writer."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # A broken lease would otherwise kill this process.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def names_state(names: tuple[str, ...] | None) -> str:
    return MISSING if names is None else of_data(names)[:32]
