"""Whether a command or a script asks where the project is. Its result is then reused only at the same path."""

from __future__ import annotations

import re
from functools import lru_cache

from ensue.fingerprint import states

SCRIPTS = (".sh", ".bash", ".mk", "Makefile", "makefile", ".py", ".js", ".mjs", ".ts", ".R", ".pl", ".rb", ".jl")
_LARGEST_SCRIPT = 1 << 20
# Telling a compiler to leave the path out is the opposite of depending on it.
_PREFIX_MAP = r"(?:-f[\w-]*prefix-map=|--remap-path-prefix[= ])(?:\$\([^)]*\)|`[^`]*`|\S)+"
_ASKS = r"\$[{(]?(?:PWD|CURDIR)\b|(?:^|[`(;&|]|shell)\s*pwd\b(?![.=])|\bget(?:cwd|wd)\(|\b(?:Path|process)\.cwd\("


@lru_cache(maxsize=1024)
def text_asks(text: str) -> bool:
    if not any(word in text for word in ("PWD", "pwd", "CURDIR", "cwd", "getwd")):
        return False
    return re.search(_ASKS, re.sub(_PREFIX_MAP, "", text), re.MULTILINE) is not None


def script_asks(path: str, state: str) -> bool:
    if not states.is_file(state) or not (path.endswith(SCRIPTS) or states.is_executable(state)):
        return False
    return "node_modules/" not in path and "site-packages/" not in path and _file_asks(path, state)


@lru_cache(maxsize=4096)
def _file_asks(path: str, _state: str) -> bool:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_SCRIPT)
    except OSError:
        return False
    return b"\0" not in data and text_asks.__wrapped__(data.decode("latin-1"))
