"""Results as text, for `get` and for reports."""

from __future__ import annotations

from ensue.engine.session import Session
from ensue.execute.job import Job, text_of


def shown(session: Session, name: str) -> tuple[bool, str]:
    """Return whether a wanted result has a JSON form, and that or a description."""
    record = session.world.graph[name].source.record
    job = Job("show", "", None, {}, False, "", results=[session.answers[name]])
    if record and record.entry.value and record.entry.value.refs:  # only a host has the project's classes
        return session.planner.ask(job).reply["shown"]  # type: ignore[no-any-return]
    return text_of(job)
