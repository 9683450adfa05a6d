"""What the edges that generate a build file rested on when they were last found up to date.

A call with nothing to do reads this beside its certificate, so it imports next to nothing.
"""

from __future__ import annotations

import os

from ensue import paths
from ensue.fingerprint import signature
from ensue.formats import frames

Signatures = dict[str, int]
NEVER_CURRENT: Signatures = {".": signature.UNKNOWN}


class Stamp:
    """The signatures of one generator's files."""

    def __init__(self, outputs: Signatures, inputs: Signatures, traced: Signatures) -> None:
        self.outputs = outputs
        self.inputs = inputs  # Those that the edge and its depfile name.
        self.traced = traced  # What it was seen to use. This is empty until it has run under the tracer.


def sign(files: list[str]) -> Signatures:
    return dict(zip(files, signature.of_names(files), strict=True))


def hold(signatures: Signatures) -> bool:
    return sign(list(signatures)) == signatures


def _path_for(build_file: str) -> str:
    return f"{paths.STATE}/generators/{frames.crc32(os.fsencode(build_file)):08x}"


def read(build_file: str) -> dict[str, Stamp] | None:
    """Return the stamp of each generator, by its name; or None if they were never written, or are damaged."""
    found = frames.read(_path_for(build_file))
    return {name: Stamp(**fields) for name, fields in found[0].items()} if found else None


def write(build_file: str, stamps: dict[str, Stamp]) -> None:
    frames.replace(_path_for(build_file), frames.frame({name: vars(stamp) for name, stamp in stamps.items()}))


def are_current(build_file: str) -> bool:
    stamps = read(build_file)
    if stamps is None:
        return False
    return all(hold(one.outputs) and hold(one.inputs) and hold(one.traced) for one in stamps.values())
