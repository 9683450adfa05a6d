"""The output of an edge with `deps = msvc`, in which a compiler such as clang-cl lists the headers that it read."""

from __future__ import annotations

import os

from ensue.ninja.text import canonical

_ENGLISH_PREFIX = "Note: including file: "
_SOURCE_ENDINGS = (b".c", b".cc", b".cxx", b".cpp", b".c++")


def split_output(output: bytes, prefix: str) -> tuple[list[str], bytes]:
    """Return the headers, and the output that is left to show. `prefix` is the edge's `msvc_deps_prefix`."""
    marker = os.fsencode(prefix or _ENGLISH_PREFIX)
    headers: dict[str, None] = {}
    shown = []
    for line in output.splitlines():
        header = line[len(marker) :].lstrip(b" ") if line.startswith(marker) else b""
        is_source_name = not headers and line.lower().endswith(_SOURCE_ENDINGS)  # The compiler starts by echoing it.
        if header:
            headers[canonical(os.fsdecode(header))] = None
        elif not is_source_name:
            shown.append(line + b"\n")
    return list(headers), b"".join(shown)
