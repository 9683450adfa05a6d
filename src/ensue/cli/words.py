"""Reads the commonest calls without `argparse`, which takes longer to import than they take to answer."""

from __future__ import annotations

import os

from ensue.fingerprint import certificate

Plain = tuple[str, list[str], int, set[str]]  # the command, its targets and parameters, -j, the other flags


def plain(argv: list[str]) -> Plain | None:
    """Return the parts of a `run` or `get` for which a certificate can answer; None for any other call."""
    if not argv or argv[0] not in ("run", "get"):
        return None
    words: list[str] = []
    flags: set[str] = set()
    jobs, rest = "0", iter(argv[1:])
    for word in rest:
        if word[:2] == "-j":
            jobs = word[2:] or next(rest, "")
        elif word == "-k" or (word == "--json" and argv[0] == "run"):
            flags.add(word)
        elif word[:1] == "-":
            return None
        else:
            words.append(word)
    if not jobs.isdecimal() or (argv[0] == "get" and sum("=" not in word for word in words) != 1):
        return None
    return argv[0], words, int(jobs), flags


def call_of(parts: Plain, here: str) -> bytes:
    """The current folder must be the project root."""
    return certificate.identity((parts[0], parts[1], here if parts[1] and here != os.getcwd() else ""))


def identify(argv: list[str], here: str) -> bytes | None:
    """The same from the words themselves, if a certificate can answer for them."""
    return call_of(parts, here) if (parts := plain(argv)) else None
