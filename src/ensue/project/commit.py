"""Finds the Git commit that is checked out. It reads Git's files, since starting `git` would slow down short runs."""

from __future__ import annotations

import os


def checked_out(root: str) -> str | None:
    folder = _git_folder(root)
    if not folder:
        return None
    head = _text(f"{folder}/HEAD")
    if not head.startswith("ref:"):
        return head or None
    branch = head.removeprefix("ref:").strip()
    common = os.path.join(folder, _text(f"{folder}/commondir"))  # Linked work trees share their branches.
    loose = _text(f"{common}/{branch}")
    if loose:
        return loose
    for line in _text(f"{common}/packed-refs").splitlines():
        commit, _, name = line.partition(" ")
        if name == branch:
            return commit
    return None


def _git_folder(start: str) -> str:
    while not os.path.lexists(f"{start}/.git"):
        if start == "/":
            return ""
        start = os.path.dirname(start)
    if os.path.isdir(f"{start}/.git"):
        return f"{start}/.git"
    return os.path.join(start, _text(f"{start}/.git").removeprefix("gitdir:").strip())


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""
