"""The keys of observations: one letter for the kind, then the subject. `observe.kinds` checks and describes each kind.

A task has thousands of these, so they are plain strings in plain dicts. The letters are stored, and must not change.
"""

from __future__ import annotations

READ = "r"  # PATH was read or executed.
EXAMINED = "s"  # PATH was examined with `stat`, or found missing.
LISTED = "d"  # The folder PATH was listed.
MODULE = "m"  # FOLDER/NAME: a Python module was sought in a folder.
PYTHON_PATH = "p"  # NAME: a module was sought on PYTHONPATH.
VARIABLE = "v"  # NAME: a variable was read.
PROGRAM = "w"  # NAME: a program was sought on PATH.
PLACED_PROGRAM = "W"  # The same, where its folder matters too.
GLOB = "g"  # PATTERNS: `glob` was called.
CODE = "c"  # =MODULE:NAME: project code was met in a value.
HEAD = "h"  # SIZE:PATH: the first bytes of a file were read.
PROCESSOR = "f"  # The processor's features mattered.
FROM_PROJECT = "e"  # Only in a trace: PATH lies outside the project, and was reached by a relative path.

OF_FILES = READ + EXAMINED
OF_PATHS = READ + EXAMINED + LISTED + MODULE

ALL_VARIABLES = VARIABLE + "*"  # Python code copied the environment, looped over it, or passed it to a program.
PLACE_ASKED = "@place"  # Only in a trace: the project's code asked where the project is.
NEVER_HOLDS = "?"


def path_in(key: str) -> str:
    """Return the file or folder that a key is about; or nothing, if it is about neither."""
    kind, subject = key[0], key[1:]
    if kind == MODULE:
        return subject.rpartition("/")[0] or "/"
    if kind == HEAD:
        return subject.partition(":")[2]
    return subject if kind in OF_PATHS or kind == FROM_PROJECT else ""


def with_path(key: str, path: str) -> str:
    """Return the key of the same observation, made of another file or folder."""
    if key[0] == MODULE:
        return f"{MODULE}{path.rstrip('/')}/{key.rpartition('/')[2]}"
    if key[0] == HEAD:
        return f"{key.partition(':')[0]}:{path}"
    return key[0] + path
