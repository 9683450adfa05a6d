"""The states of files and the entries of folders, each read once for as long as its signature holds."""

from __future__ import annotations

import contextlib
import os
import stat as modes
import time
from collections.abc import Callable, Iterable, Iterator

from ensue.fingerprint import signature
from ensue.fingerprint.digest import blake3, of_data
from ensue.fingerprint.memo import Memo

MISSING, FOLDER, SPECIAL, UNREADABLE, UNKNOWN = "-", "d", "s", "u", "?"
CHUNK = 1 << 20


def chunks(path: str) -> Iterator[bytes]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = 1 << 16
        while data := os.read(descriptor, size):
            yield data
            size = CHUNK if len(data) == size else size
    finally:
        os.close(descriptor)


def digest_file(path: str) -> str:
    hasher = blake3()
    for data in chunks(path):
        hasher.update(data)
    return hasher.hexdigest()


def file_state(digest: str, mode: int) -> str:
    return digest + "x" if mode & 0o100 else digest


def entries_of(folder: str) -> tuple[str, ...] | None:
    """Return the sorted names in a folder, with "/" after each folder, or None if it cannot be listed."""
    try:
        with os.scandir(folder) as found:
            return tuple(sorted([e.name + "/" if e.is_dir(follow_symlinks=False) else e.name for e in found]))
    except OSError:
        return None


def _package_of(metadata_folder: str) -> str:
    """`Ruamel.Yaml-0.18.dist-info/` gives `ruamel_yaml`."""
    name = metadata_folder.rpartition(".")[0].partition("-")[0].lower()
    return "_".join(filter(None, name.replace(".", "_").split("_")))


def module_entries(entries: tuple[str, ...] | None, name: str) -> tuple[str, ...]:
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


class Files:
    """One run's view of the disk. What it has seen stays as seen until `forget` is called."""

    def __init__(self, by_mtime: Callable[[str], bool] | None = None) -> None:
        self.by_mtime = by_mtime
        self.seen: dict[str, tuple[int, str]] = {}
        self._listed: dict[str, tuple[int, tuple[str, ...] | None]] = {}
        self._current: set[str] = set()  # the listings that need no new look at their folder
        # Seen within one clock tick of a write: the signature does not yet vouch for the content.
        self._young: dict[str, tuple[int, object]] = {}
        self._doubted: set[str] = set()
        self._memo = Memo()

    def look(self, path: str) -> tuple[int, str]:
        """Return the signature and the state of a path, without following a final link."""
        found = self.seen.get(path)
        if found is None:
            found = self.seen[path] = self._look(path)
        return found

    def state(self, path: str) -> str:
        return self.look(path)[1]

    def fresh(self, path: str) -> tuple[int, str]:
        found = self.seen[path] = self._look(path)
        return found

    def forget(self, path: str) -> None:
        """Note that a path may have been written, which may also have made the folders above it."""
        self._current.discard(".")
        while path:
            self._current.discard(path)
            self.seen.pop(path, None)
            path = path.rpartition("/")[0]

    def forget_all(self) -> None:
        self.seen.clear()
        self._current.clear()

    def learn(self, path: str, stat: os.stat_result, state: str, young: bool) -> None:
        """Take the state of a file that the caller has just read or written."""
        self.seen[path] = found = (signature.of_stat(stat), state)
        self._age(path, found, young)
        if not young:
            self._memo.put(path, found)

    def vouch(self, path: str, state: str) -> None:
        """Take the state of a file that Ensue has just written, without having to read it again.

        Its mtime is set just before the present clock tick, so any later write changes its signature.
        """
        past = signature.tick() - 1
        os.utime(path, ns=(past, past))
        stat = os.lstat(path)
        if not (self.by_mtime and self.by_mtime(path)):
            self.learn(path, stat, state, young=stat.st_mtime_ns != past)

    def _age(self, path: str, found: tuple[int, object], young: bool) -> None:
        before = self._young.pop(path, found)
        if before[0] == found[0] and before != found:
            self._doubted.add(path)
        if young:
            self._young[path] = found

    def expire(self, paths: Iterable[str]) -> None:
        """Look again, next time, at these paths and these listings (`folder/.`)."""
        for path in paths:
            if path.endswith("/."):
                self.listing(path[:-2], again=True)
            else:
                self.seen.pop(path, None)

    def _look(self, path: str) -> tuple[int, str]:
        try:
            stat = os.lstat(path)
            if modes.S_ISDIR(stat.st_mode):
                return signature.A_FOLDER, FOLDER
            signed = signature.of_stat(stat)
            if modes.S_ISLNK(stat.st_mode):
                return signed, "l:" + os.readlink(path)
        except (OSError, ValueError):
            return signature.ABSENT, MISSING
        if not modes.S_ISREG(stat.st_mode):
            return signed, SPECIAL
        if self.by_mtime and self.by_mtime(path):
            return signed, f"t:{stat.st_size}:{stat.st_mtime_ns}"
        known = self._memo.get(path)
        if known and known[0] == signed:
            return known
        young = is_young(stat)
        try:
            state = file_state(digest_file(path), stat.st_mode)
        except OSError:
            return signed, UNREADABLE
        self.learn(path, stat, state, young)
        return signed, state

    def listing(self, folder: str, again: bool = False) -> tuple[int, tuple[str, ...] | None]:
        found = self._listed.get(folder)
        if found and not again and folder in self._current:
            return found
        self._current.add(folder)
        try:
            stat = os.stat(folder + "/.")
        except (OSError, ValueError):
            found = self._listed[folder] = (signature.ABSENT, None)
            return found
        signed = signature.of_stat(stat)
        if not found or found[0] != signed or folder + "/." in self._young:
            young = signature.unsettled(stat) > 0
            found = self._listed[folder] = (signed, entries_of(folder))
            self._age(folder + "/.", found, young)
        return found

    def settle(self) -> set[str]:
        """Read again what was too young to be vouched for, and return the paths of which that is still so."""
        for path in list(self._young):
            with contextlib.suppress(OSError):
                wait_out(os.lstat(path))
            self.listing(path[:-2], again=True) if path.endswith("/.") else self._look(path)
        return self._doubted | self._young.keys()

    def save(self) -> None:
        self._memo.save()


def wait_out(stat: os.stat_result) -> None:
    """Let the clock tick of a file's last write pass, if that is a matter of milliseconds."""
    while 0 < signature.unsettled(stat) < 30_000_000:
        time.sleep(0.0005)


def is_young(stat: os.stat_result) -> bool:
    """Call before reading a file. Waiting out the tick is cheaper than reading a large one twice."""
    if stat.st_size > 4 * CHUNK:
        wait_out(stat)
    return signature.unsettled(stat) > 0


def names_state(names: tuple[str, ...] | None) -> str:
    return MISSING if names is None else of_data(names)[:32]
