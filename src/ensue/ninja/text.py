"""Ninja's rules for paths, shell words, numbers and near misses."""

from __future__ import annotations

from os.path import commonprefix, normpath

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_SHELL_SAFE = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+-./"
_MOST_TYPOS = 3


def canonical(path: str) -> str:
    """Remove `.`, `name/..` and needless slashes, without looking at the disk. The path must not be empty."""
    if not path.startswith("/"):
        return normpath(path)
    # Unlike `normpath`, Ninja keeps `..` at the root, and does not keep a second leading slash.
    relative = normpath(path.lstrip("/"))
    return "/" if relative == "." else "/" + relative


def shell_quote(word: str) -> str:
    """Quote a word for `sh`, in the same cases and the same way as Ninja does."""
    if word.isascii() and not word.encode().translate(None, delete=_SHELL_SAFE):
        return word
    return "'" + word.replace("'", "'\\''") + "'"


def leading_integer(text: str) -> int:
    """Read the number that the text starts with, as C's `atoi` does. That is 0 if there is none."""
    text = text.lstrip(" \t\n\v\f\r")
    sign = -1 if text.startswith("-") else 1
    if text.startswith(("+", "-")):
        text = text[1:]
    digits = text[: len(text) - len(text.lstrip("0123456789"))]
    return sign * int(digits.lstrip("0")[:18] or "0")


def version_numbers(text: str) -> tuple[int, int]:
    """Return the major and the minor number of a version."""
    major, _, rest = text.partition(".")
    return leading_integer(major), leading_integer(rest)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return the end of a message that suggests the nearest known word, or nothing if none is near."""
    suggestion = ""
    most_edits = _MOST_TYPOS
    for candidate in known:
        while _within(word, candidate, most_edits):
            suggestion = f", did you mean '{candidate}'?"
            most_edits -= 1
    return suggestion


def _within(one: str, other: str, edits: int) -> bool:
    """Tell whether so many insertions, deletions and replacements can turn one word into the other."""
    if abs(len(one) - len(other)) > edits:
        return False
    if edits == 0:
        return one == other
    same = len(commonprefix((one, other)))
    one = one[same:]
    other = other[same:]
    if not one or not other:
        return True
    edits -= 1
    return _within(one[1:], other[1:], edits) or _within(one[1:], other, edits) or _within(one, other[1:], edits)
