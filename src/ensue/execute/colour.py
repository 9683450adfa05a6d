"""Which commands get a pseudo-terminal as their standard error, so that they print in colour.

GCC has no variable that turns colour on, and a flag would change the command. Other programs keep a pipe: on a
terminal many of them redraw whole screens, which a log cannot show.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ensue.execute.job import Job

_PROGRAMS = r"cc|c\+\+|gcc|g\+\+|gfortran|clang|clang\+\+|flang|mpicc|mpicxx|rustc|cargo|make|gmake|cmake"
_VARIABLES = r"\$\{?(?:CC|CXX|FC|MAKE)\b"
# A program may have a folder or a target before its name, and a version after it: `/opt/bin/arm-none-eabi-gcc-13`.
_COMPILER = re.compile(rf"""(?<![\w.])(?:{_PROGRAMS})(?:-[\d.]+)?(?![^\s;&|)"'])|{_VARIABLES}""")


def names_a_compiler(job: Job) -> bool:
    """Tell whether a command or one of its arguments names a compiler, or a tool that runs compilers."""
    texts = [job.action, *filter(None, job.variables), *_first_words(job.tree)]
    return any(map(_COMPILER.search, texts))


def _first_words(tree: dict[str, Any]) -> Iterator[str]:
    """Yield the arguments that may be a program: a text, a path, or the start of a list such as `["ccache", "cc"]`."""
    for node in tree.values():
        is_list = type(node) is tuple and node[0] in ("list", "tuple")
        for item in node[-1][:2] if is_list else [node]:
            if type(item) is str:
                yield item
            elif type(item) is tuple and item[0] == "path":
                yield item[1]
