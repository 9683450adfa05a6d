"""Results as text, for `get`."""

from __future__ import annotations

from ensue.engine.build import Build
from ensue.execute.job import Job, text_of


def shown(build: Build, name: str) -> tuple[bool, str]:
    """Return whether a wanted result has a JSON form, and that or a description."""
    value = build.project.graph[name].final_result.value
    job = Job("show", "", None, {}, False, "", results=[build.answers[name]])
    if value and value.refs:  # Only a host has the project's classes.
        return build.hosts.ask(job).reply["shown"]  # type: ignore[no-any-return]
    return text_of(job)
