"""The variables with which a task's process starts."""

from __future__ import annotations

import os
from functools import lru_cache

from ensue import variables
from ensue.spec import Options

# In these modes ccache skips the preprocessor, and so misses a new header that hides an old one.
_SOUND_CACHES = {"CCACHE_NODIRECT": "1", "CCACHE_NODEPEND": "1", "SCCACHE_DIRECT": "false"}


def base(caller: dict[str, str]) -> dict[str, str]:
    """Return what every task gets, from the variables that the caller has for tasks."""
    return {"PATH": os.defpath, "PYTHONHASHSEED": "0", **caller, **_SOUND_CACHES}


def for_task(common: dict[str, str], options: Options, cpus: int, gpus: list[str]) -> dict[str, str]:
    """Add what a task's options set to the answer of `base`. Without such options, return that very dict."""
    if options.cpus is None and options.gpus is None and not options.set_variables and not options.wrap:
        return common
    env = dict(common)
    if options.cpus is not None:
        for name in variables.THREAD_COUNTS:
            env.setdefault(name, common.get("OMP_NUM_THREADS", "").partition(",")[0] or str(cpus))
    if options.submitter == "srun":
        env |= _for_srun(options)
    elif options.gpus is not None and not options.submitter:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return env | options.set_variables


def _for_srun(options: Options) -> dict[str, str]:
    """Return the variables from which srun takes a reservation, unless its flags give another."""
    env = {}
    if options.cpus:  # Versions of SLURM differ in which name they read.
        env["SLURM_CPUS_PER_TASK"] = env["SRUN_CPUS_PER_TASK"] = str(options.cpus)
    if options.memory:
        env["SLURM_MEM_PER_NODE"] = str(-(-options.memory >> 20))  # In MiB, rounded up.
    if options.gpus:
        env["SLURM_GRES"] = f"gpu:{options.gpus}"
    return env


@lru_cache(maxsize=32)
def search_path(path: str, root: str) -> list[str]:
    return list(dict.fromkeys(os.path.join(root, entry).rstrip("/") for entry in path.split(os.pathsep)))
