"""What runs have consulted, for `--watch`. Unlike a certificate, it is there after a failure too."""

from __future__ import annotations

import contextlib
import marshal
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ensue import paths, settings
from ensue.certificate import check
from ensue.engine.build import Build
from ensue.fingerprint.files import listing_path, wait_out
from ensue.fingerprint.signature import UNKNOWN, of_path, unsettled
from ensue.observe.view import Consulted
from ensue.plan.task import Task, TaskResult

if TYPE_CHECKING:
    from ensue.certificate.check import Folder


class Footprint:
    """Each path is kept as a run first found it, so an edit made during the run shows afterwards.

    What the run wrote itself is kept as the run left it, so that no run sets off the next.
    """

    def __init__(self) -> None:
        self.signatures: dict[str, int] = {}
        self._sets: set[str] = set()
        self._written: set[str] = set()
        self.add_paths((paths.BUILD_FILE, *settings.FILES))  # A mistake in the settings comes before any run.

    def add_paths(self, wanted: Iterable[str]) -> None:
        for path in wanted:
            self.signatures.setdefault(path, of_path(path))

    def _add(self, consulted: Consulted) -> None:
        for path, signed in consulted.paths.items():
            if not paths.under(path, paths.STATE):
                self.signatures.setdefault(path, signed)
        self._sets |= consulted.sets

    def decided(self, task: Task, result: TaskResult, consulted: Consulted) -> None:
        self._add(consulted)

    def wrote(self, written: Iterable[str]) -> None:
        self._written.update(written)

    def complete(self, build: Build) -> None:
        """Add what the plan and the shared sets rest on, at the end of a run."""
        if build.loader.consulted:
            self._add(build.loader.consulted)
        for digest in list(self._sets):
            self._add(build.checker.observer.consulted_by_set(digest))
        self._sets.clear()
        # A task may have been refused, or never reached, for want of an input.
        self.add_paths(path for task in build.project.graph.loaded.values() for _, path in task.spec.inputs)
        for path in build.project.files.settle() & self.signatures.keys():
            self.signatures[path] = UNKNOWN
        for path in self._written & self.signatures.keys():
            self.signatures[path] = _settled(path)
        self._written.clear()

    def keep_only(self, folders: list[Folder]) -> None:
        """Take a new certificate's word for which paths matter."""
        known, self.signatures = self.signatures, {}
        for folder, joined, packed in folders:
            for name, signed in zip(joined.split("\0"), marshal.loads(packed), strict=True):
                path = _path_of(folder, name)
                if not paths.under(path, paths.STATE):
                    self.signatures[path] = known.get(path, signed)

    def folders(self) -> list[Folder]:
        grouped: dict[str, dict[str, int]] = {}
        for path, signed in self.signatures.items():
            folder, name = os.path.split(path)
            grouped.setdefault(folder or ".", {})[name] = signed
        return [(folder, "\0".join(rows), check.pack([*rows.values()])) for folder, rows in grouped.items()]

    def absorb(self, changed: list[tuple[str, str]]) -> list[str]:
        """Take these paths as they are now, and return them. Ensue's own output, if it goes to a file, is no change."""
        streams = {paths.normal(os.path.realpath(f"/dev/fd/{number}"), os.getcwd()) for number in (1, 2)}
        found = []
        for folder, name in changed:
            path = _path_of(folder, name)
            self.signatures[path] = _settled(path)
            if path not in streams:
                found.append(path)
        return found


def _path_of(folder: str, name: str) -> str:
    return listing_path(folder) if name == "." else paths.child(folder, name)


def _settled(path: str) -> int:
    """Return a signature that any later write will change. A listing without one is simply compared again."""
    with contextlib.suppress(OSError):
        stat = os.lstat(path)
        wait_out(stat)
        if unsettled(stat) and path.endswith("/."):
            return UNKNOWN
    return of_path(path)
