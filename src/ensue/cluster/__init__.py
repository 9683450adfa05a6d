"""Runs tasks on Dask. The engine decides and records as it always does; only the execution is elsewhere.

    session ── errand ── link ══ scheduler ══ agent ── lane ── slot, host (as in `ensue.execute`)

An *errand* sees one job through, on the engine's thread. The *link* talks to Dask from a thread of its own. The *agent*
lives in a Dask worker and keeps its store of files. A *lane* is a process that runs one job at a time, in a *mirror* of
the part of the project that it has been sent, or in the project itself on a shared disk.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ensue.errors import missing_extra

if TYPE_CHECKING:
    from ensue.engine.session import Session


def session_class(address: str) -> type[Session]:
    """Return the kind of session that runs tasks at this address, if the address may be used."""
    from ensue.cluster.address import checked

    checked(address)
    try:
        from ensue.cluster.session import ClusterSession
    except ModuleNotFoundError:
        raise missing_extra("cluster", "Running tasks on a cluster") from None
    return ClusterSession
