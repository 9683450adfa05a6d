"""What runs have looked at, for `--watch`. Unlike a certificate, it is there after a failure too.

Each path is kept as it was before a run first relied on it, so an edit made during the run shows afterwards. What the
run wrote itself is kept as the run left it, so that no run sets off the next.
"""

from __future__ import annotations

import contextlib
import marshal
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ensue import paths
from ensue.fingerprint import certificate
from ensue.fingerprint.files import Files, entries_of, module_entries, wait_out
from ensue.fingerprint.signature import UNKNOWN, of_path, unsettled
from ensue.graph import sources

if TYPE_CHECKING:
    from ensue.fingerprint.certificate import Folder

Entries = tuple[str, ...] | None


class Footprint:
    def __init__(self) -> None:
        self.signatures: dict[str, int] = {}  # as in a certificate, `folder/.` stands for a listing
        self._entries: dict[str, Entries] = {}
        self._purposes: dict[str, set[str]] = {}  # of a listing: the observations that it served
        self._states: dict[str, str] = {}  # of files outside the project
        self._own: set[str] = set()
        self.ignored: set[str] = set()  # patterns

    def saw(self, path: str, signature: int, state: str = "") -> None:
        if not paths.under(path, paths.STATE):
            self.signatures.setdefault(path, signature)
        if state and not paths.inside(path) and state[:2] != "t:":
            self._states[path] = state

    def listed(self, folder: str, entries: Entries, purpose: str) -> None:
        self.saw(folder + "/.", UNKNOWN)
        self._entries.setdefault(folder, entries)
        self._purposes.setdefault(folder, set()).add(purpose)

    def wrote(self, written: Iterable[str]) -> None:
        for path in written:
            for one in (path, *paths.parents(path)):
                self._own.add(one)
                if one in self.signatures:
                    self.signatures[one] = of_path(one)

    def doubt(self, path: str) -> None:
        if path in self.signatures and path not in self._own:
            self.signatures[path] = UNKNOWN

    def keep_only(self, folders: list[Folder]) -> None:
        """Take a new certificate's word for which paths matter."""
        known, self.signatures = self.signatures, {}
        for folder, joined, packed in folders:
            for name, signature in zip(joined.split("\0"), marshal.loads(packed), strict=True):
                path = folder + "/." if name == "." else paths.child(folder, name)
                self.saw(path, known.get(path, signature))
        for folder in [folder for folder in self._entries if folder + "/." not in self.signatures]:
            del self._entries[folder]
            self._purposes.pop(folder, None)

    def folders(self) -> list[Folder]:
        grouped: dict[str, dict[str, int]] = {}
        for path, signature in self.signatures.items():
            folder, name = os.path.split(path)
            grouped.setdefault(folder or ".", {})[name] = signature
        return [(folder, "\0".join(rows), certificate.pack([*rows.values()])) for folder, rows in grouped.items()]

    def absorb(self, changed: list[tuple[str, str]], at_rest: bool = True) -> list[str]:
        """Take these paths as they are now, and return the changes that call for a run."""
        found, files = [], Files()
        streams = {paths.normal(os.path.realpath(f"/dev/fd/{number}"), os.getcwd()) for number in (1, 2)}
        for folder, name in changed:
            if name == ".":
                found += self._list_again(folder)
            else:
                path = paths.child(folder, name)
                self.signatures[path] = _settled(path)
                # Installers make hard links to libraries, which changes their signatures and nothing else.
                if path not in streams and not (
                    at_rest and path in self._states and self._states[path] == files.state(path)
                ):
                    self._states.pop(path, None)
                    found.append(path)
        self._own.clear()
        return found

    def _list_again(self, folder: str) -> list[str]:
        self.signatures[folder + "/."] = _settled(folder + "/.")
        before, self._entries[folder] = self._entries.get(folder), entries_of(folder)
        now, purposes = self._entries[folder], self._purposes.get(folder, {""})
        if now == before:
            return []
        ignored = paths.matcher(self.ignored)
        found = [folder] if (now is None or before is None) and folder not in self._own else []
        for entry in sorted({*(before or ())} ^ {*(now or ())}):
            path = paths.child(folder, entry.rstrip("/"))
            if not (path in self._own or paths.ignored_by_name(path) or ignored(path)):
                found += [path] * any(self._concerns(purpose, folder, entry) for purpose in purposes)
        return found

    def _concerns(self, purpose: str, folder: str, entry: str) -> bool:
        """An editor's scratch file beside the sources changes no import and matches no pattern."""
        if purpose[:1] in ("m", "p"):
            return bool(module_entries((entry,), purpose[1:].rpartition("/")[2]))
        if purpose[:1] != "g" or entry[-1] == "/" or os.path.isdir(paths.child(folder, entry)):
            return True
        matches = sources.find(
            purpose, lambda at: (*(self._entries.get(at) or ()), *[entry] * (at == folder)), lambda path: False
        )
        return paths.child(folder, entry) in matches


def _settled(path: str) -> int:
    """Return a signature that any later write will change. A listing without one is simply compared again."""
    with contextlib.suppress(OSError):
        wait_out(stat := os.lstat(path))
        if unsettled(stat) and path.endswith("/."):
            return UNKNOWN
    return of_path(path)
