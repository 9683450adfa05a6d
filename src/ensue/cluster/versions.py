"""The caller, the scheduler and the workers must have the same versions, or their messages mean different things."""

from __future__ import annotations

import platform
from typing import Any

import distributed

from ensue import __version__

# This is sent as text, since neither a pickled function nor a reference to Ensue can be trusted to load over there.
WORKER_QUESTION = """(
    __import__("platform").python_version(),
    __import__("importlib.util").util.find_spec("ensue") and getattr(__import__("ensue"), "__version__", "?"),
    next((w.name for w in __import__("distributed").Worker._instances if w.address == {address!r}), ""),
)"""


def ensue_mismatch(python: str, ensue: str | None) -> str:
    own = platform.python_version()
    if (python, ensue) == (own, __version__):
        return ""
    theirs = f"Ensue {ensue}" if ensue else "no Ensue"
    return f"has {theirs} on Python {python}, but this is Ensue {__version__} on Python {own}; install the same"


def dask_mismatch(versions: dict[str, Any]) -> str:
    """`versions` is Dask's own answer to the request of that name."""
    own = distributed.versions.get_versions()["packages"]
    for package in ("distributed", "dask"):
        theirs = versions["packages"].get(package)
        if theirs != own[package]:
            return f"has another version of Dask ({package} {theirs}, not {own[package]} as here); install the same"
    return ""
