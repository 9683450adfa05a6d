"""Makes the numeric libraries that a fork has inherited obey its task's OMP_NUM_THREADS and the like.

Each library reads these variables once, as it loads, and that happened before the fork.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

_OPENMP = "OMP_NUM_THREADS"
# The variable that each library reads before OpenMP's, by threadpoolctl's name for the library or by its module.
_VARIABLES = {
    "openmp": _OPENMP,
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
    "numba": "NUMBA_NUM_THREADS",
}


class ThreadCounts:
    """Make one before the build file is imported."""

    def __init__(self) -> None:
        self._at_import: dict[str, int] = {}
        self._torch_default = 0
        self._is_needed = False
        self._pools: list[Any] | None = None

    def module_loaded(self, name: str) -> None:
        if name == "torch":
            self._torch_default = sys.modules[name].get_num_threads()

    def imported(self) -> None:
        self._at_import = _counts(_environment())

    def prepare(self, env: Mapping[str, str], quietly: Callable[[Any], Any]) -> None:
        """Call this before the fork. It finds the loaded libraries, once, if a task with these variables needs that."""
        self._is_needed = _counts(env) not in ({}, self._at_import)
        if self._is_needed and self._pools is None:
            self._pools = quietly(_find_pools)

    def apply(self) -> None:
        """Call this in the fork, once it has its task's variables."""
        if not self._is_needed:
            return
        counts = _counts(_environment())
        torch = sys.modules.get("torch")
        torch_count = torch.get_num_threads() if torch else 0
        for pool in self._pools or ():
            count = _count_for(pool.internal_api, counts)
            if count and count != pool.num_threads:
                pool.set_num_threads(count)
        if torch:
            # As by hand, a count that the build file has set itself outranks the variables.
            is_default = torch_count == self._torch_default
            torch.set_num_threads((is_default and _count_for("mkl", counts)) or torch_count)
        if "pyarrow" in sys.modules and _OPENMP in counts:
            sys.modules["pyarrow"].set_cpu_count(counts[_OPENMP])
        numexpr = sys.modules.get("numexpr")
        if numexpr and _count_for("numexpr", counts):
            numexpr.set_num_threads(min(_count_for("numexpr", counts), numexpr.MAX_THREADS))
        if "numba" in sys.modules and _VARIABLES["numba"] in counts:
            sys.modules["numba"].config.reload_config()


def _environment() -> dict[str, str]:
    """Return the variables without looking them up, which would make them count."""
    data = os.environb._data  # type: ignore[attr-defined]
    return {name: os.fsdecode(data.get(name.encode(), b"")) for name in _VARIABLES.values()}


def _counts(env: Mapping[str, str]) -> dict[str, int]:
    return {name: int(env[name]) for name in _VARIABLES.values() if env.get(name, "").isdecimal()}


def _count_for(library: str, counts: dict[str, int]) -> int:
    """Return the number of threads that a library would take from the variables, or 0 if they say nothing."""
    return counts.get(_VARIABLES.get(library, _OPENMP)) or counts.get(_OPENMP, 0)


def _find_pools() -> list[Any]:
    # Importing threadpoolctl sets a variable, and a task that imports it itself must be seen to do so.
    was_loaded, environ = "threadpoolctl" in sys.modules, os.environ
    os.environ = {}  # type: ignore[assignment]  # noqa: B003
    try:
        from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]
    finally:
        os.environ = environ  # noqa: B003
    if not was_loaded:
        del sys.modules["threadpoolctl"]
    return list(ThreadpoolController().lib_controllers)
