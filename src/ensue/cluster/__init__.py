"""Runs tasks on Dask. The engine decides and records as it always does; only the execution is elsewhere.

    caller:  executor ── execution ── exchange ── connection
                                                      ║  Dask's scheduler
    worker:                    mirror ── slot ── agent

The *agent* lives in a Dask worker and keeps its store of files. A *slot* is a process that runs one job at a time. It
does so in a *mirror* of the files that its tasks have declared or asked for, or in the project itself on a shared disk.
`protocol` has their messages. With `--cluster slurm`, `slurm` starts the scheduler and the workers.
"""

from __future__ import annotations

from collections.abc import Callable

from ensue.cluster.address import checked
from ensue.engine.executor import Executor, ExecutorParts
from ensue.errors import missing_extra
from ensue.settings import SLURM


def executor_for(address: str) -> Callable[[ExecutorParts], Executor]:
    """Return what makes the executor for SLURM or a scheduler's address, if that address may be used."""
    full_address = address if address == SLURM else checked(address)
    try:
        from ensue.cluster.executor import ClusterExecutor
    except ModuleNotFoundError:
        raise missing_extra("cluster", "Running tasks on a cluster") from None
    return lambda parts: ClusterExecutor(parts, full_address)
