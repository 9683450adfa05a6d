"""Whether Git tracks a file. Only a due task with by-products asks, so a run with nothing to do never does."""

from __future__ import annotations

import os

from ensue.fingerprint import signature


class Git:
    def __init__(self) -> None:
        self._repositories: dict[str, str] = {}  # For each real folder, the top of the nearest work tree, or "".
        self._real: dict[str, str] = {}
        self._listed: dict[str, tuple[int, frozenset[str] | None]] = {}

    def forget(self) -> None:
        """A task may have made or removed a repository."""
        self._repositories.clear()
        self._real.clear()

    def tracks(self, path: str) -> bool:
        """The nearest repository decides: a submodule or a nested one has an index of its own."""
        folder, name = os.path.split(path)
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder)
        real = self._real[folder]
        top = self._top_above(real)
        if not top:
            return False
        tracked = self._tracked_in(top)
        # Where Git cannot answer, the safe answer is that the file is the user's.
        return tracked is None or f"{real}/{name}"[len(top) + 1 :] in tracked

    def tracked_below(self, folder: str) -> list[str]:
        """Return the files at or below a path that the repository around it tracks."""
        real = os.path.realpath(folder)
        top = self._top_above(os.path.dirname(real))
        if not top:
            return []
        inner, tracked = real[len(top) + 1 :], self._tracked_in(top)
        if tracked is None:
            return []
        return [folder + path[len(inner) :] for path in tracked if path == inner or path.startswith(inner + "/")]

    def _top_above(self, folder: str) -> str:
        passed = []
        while folder not in self._repositories:
            passed.append(folder)
            if os.path.lexists(f"{folder}/.git"):
                self._repositories[folder] = folder
            elif folder == "/":
                self._repositories[folder] = ""
            else:
                folder = os.path.dirname(folder)
        self._repositories.update(dict.fromkeys(passed, self._repositories[folder]))
        return self._repositories[folder]

    def _tracked_in(self, top: str) -> frozenset[str] | None:
        index = _index_of(top)
        signed = signature.of_path(index)
        if top not in self._listed or self._listed[top][0] != signed:
            self._listed[top] = signed, frozenset() if signed == signature.ABSENT else _list_files(top, index)
        return self._listed[top][1]


def _index_of(top: str) -> str:
    """In a linked work tree or a submodule, `.git` is a file that names the real folder."""
    try:
        with open(f"{top}/.git", "rb") as file:
            folder = os.fsdecode(file.read(8192).removeprefix(b"gitdir:").strip())
    except OSError:
        folder = ".git"
    return os.path.join(top, folder, "index")


def _list_files(top: str, index: str) -> frozenset[str] | None:
    import subprocess

    # Naming the folder skips Git's check of its owner, so no program that its settings name may run. A hook's
    # variables would point at another repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    command = ["git", f"--git-dir={os.path.dirname(index)}", "-c", "core.fsmonitor=false", "ls-files", "-z"]
    try:
        listed = subprocess.run(command, cwd=top, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return frozenset(os.fsdecode(listed.stdout).split("\0"))
