"""Reads the Make-style files in which compilers list what they read, such as those of `cc -MD`.

Names come back as they are written, less their escapes. In particular `..` is not collapsed, because after a link only
the file system knows where it leads.

Make and Ninja read a few forms differently, and each such form gets the meaning that loses no input:

- The colon of a rule is the first one before a blank, so a target may hold colons. If there is none, as in `out:in`, it
  is the first colon of the line.
- `#` starts a comment where a name would start. Inside a name it is part of that name, since rustc does not escape it.
- The prerequisites of all rules count, and so do those after `|`.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ensue.errors import EnsueError

# A line ends at a line break, unless a backslash continues it. Backslashes pair up from the left.
_LINE = re.compile(r"(?:[^\\\n]++|\\.?)++", re.DOTALL)
_WORD = re.compile(r"(?:[^\\ \t\r\n\0]++|\\[^\r\n\0])++")
_ESCAPE = re.compile(r"\\++[ \t#:]?|\$\$")
_BEFORE_COLON = re.compile(r"(?:[^\\:]++|\\.)*+(?=:)")
_ASSIGNMENT_OPERATORS = frozenset(("=", ":=", "::=", "+=", "?="))
_SPECIAL_TARGETS = frozenset((".PHONY", ".PRECIOUS", ".SECONDARY", ".INTERMEDIATE", ".SUFFIXES"))


class DepfileError(EnsueError):
    """The text is not a depfile. The caller adds the file's name to the message."""


class Depfile(NamedTuple):
    """The names in a depfile, each once, in the order in which they first appear."""

    targets: list[str]  # without the empty rules that `-MP` adds for each header
    inputs: list[str]


def read(path: str) -> Depfile:
    """Read a depfile from the disk. Raises OSError and DepfileError."""
    with open(path, "rb") as file:
        return parse(file.read())


def parse(data: bytes) -> Depfile:
    """Parse the bytes of a depfile. An empty one names nothing. Raises DepfileError."""
    targets: dict[str, None] = {}
    inputs: dict[str, None] = {}
    has_words = has_rule = False
    for line in _LINE.findall(os.fsdecode(data).replace("\r\n", "\n")):
        words = _words(line)
        if not words or (len(words) > 1 and words[1] in _ASSIGNMENT_OPERATORS):
            continue
        has_words = True
        rule = _split_rule(words)
        if rule is None:
            continue
        has_rule = True
        if not _SPECIAL_TARGETS.isdisjoint(rule.targets):
            continue
        for name in rule.targets:
            if name not in inputs:
                targets[name] = None
        inputs.update(dict.fromkeys(rule.inputs))
    if has_words and not has_rule:
        raise DepfileError("expected ':' in depfile")
    return Depfile(list(targets), list(inputs))


def _words(line: str) -> list[str]:
    """Return the words before the line's comment, with their escapes."""
    words: list[str] = _WORD.findall(line)
    if "#" in line:
        for index, word in enumerate(words):
            if word.startswith("#"):
                return words[:index]
    return words


def _split_rule(words: list[str]) -> Depfile | None:
    """Divide a line at its colon. Return None if it has none."""
    for index, word in enumerate(words):
        if word.endswith(":"):
            return Depfile(_names([*words[:index], word.rstrip(":")]), _names(words[index + 1 :]))
    for index, word in enumerate(words):
        before = _BEFORE_COLON.match(word)
        if before:
            after = word[before.end() :].lstrip(":")
            return Depfile(_names([*words[:index], before[0]]), _names([after, *words[index + 1 :]]))
    return None


def _names(words: list[str]) -> list[str]:
    return [_ESCAPE.sub(_unescape, word) for word in words if word not in ("", "|")]


def _unescape(match: re.Match[str]) -> str:
    text = match[0]
    last = text[-1]
    if text == "$$":
        return "$"
    if last in " \t":
        # Compilers double the backslashes before a blank, and add one more for the blank itself.
        return "\\" * (len(text) // 2 - 1) + last
    if last in "#:":
        return text[1:]
    return text
