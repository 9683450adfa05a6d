"""Finds the source files that match patterns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from ensue import paths
from ensue.observations import GLOB

Lister = Callable[[str], "tuple[str, ...] | None"]


def key_of(patterns: Iterable[str], exclude: Iterable[str]) -> str:
    return GLOB + "\0".join([*patterns, "", *exclude])


def find(key: str, entries: Lister, made: Callable[[str], bool]) -> tuple[str, ...]:
    """Return what a `glob` observation finds. All that it learns of the disk comes through `entries`."""
    words = key[1:].split("\0")
    patterns, excluded = words[: words.index("")], paths.matcher(words[words.index("") + 1 :])
    if any("{" in pattern for pattern in patterns):
        import bracex

        patterns = [one for pattern in patterns for one in bracex.expand(pattern)]
    found: set[str] = set()
    for pattern in patterns:
        *folders, last = pattern.split("/")
        if last == "**":
            folders, last = [*folders, last], "*"
        places = ["/" if pattern.startswith("/") else "."]
        for part in filter(None, folders):
            places = _descend(places, part, entries)
        for place in places:
            names = _matching([name for name in entries(place) or () if name[-1] != "/"], last)
            found.update([paths.child(place, name) for name in names])
    return tuple(sorted(path for path in found if not made(path) and not excluded(path)))


def _matching(names: list[str], pattern: str) -> list[str]:
    from fnmatch import filter

    hidden_too = pattern.startswith(".")
    matched = filter(names, pattern) or [name for name in names if name == pattern]
    return [name for name in matched if hidden_too or name[0] != "."]


def _descend(places: list[str], part: str, entries: Lister) -> list[str]:
    if part == "**":
        found = list(places)
        for place in found:  # grows as it goes; links to folders are not followed, so it ends
            names = entries(place) or ()
            if "pyvenv.cfg" in names and place not in places:
                found[found.index(place)] = os.devnull
                continue
            folders = [name[:-1] for name in names if name[-1] == "/" and name[0] != "."]
            found += [paths.child(place, name) for name in folders if not paths.is_unlisted(place, name)]
        return [place for place in found if place != os.devnull]
    if not any(mark in part for mark in "*?["):
        return [paths.child(place, part) for place in places]
    return [
        paths.child(place, name)
        for place in places
        for name in _matching([entry.rstrip("/") for entry in entries(place) or ()], part)
        if not paths.is_unlisted(place, name)
    ]
