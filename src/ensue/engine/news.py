"""Whether anything has changed that the last run rested on, for `--watch`. A task that stays due is no news."""

from __future__ import annotations

from ensue import observations
from ensue.certificate.check import Check
from ensue.engine.build import Build
from ensue.plan.task import Task
from ensue.reasons import Why
from ensue.records import Observed, Outcome

# A task that has one of these reasons would have it again straight after a run.
_NO_NEWS = (
    Why.FAILED,
    Why.INTERRUPTED,
    Why.EDITED,
    Why.PARTLY_TRACED,
    Why.HOLDS_SECRET,
    Why.INSIDE_A_TASK,
    Why.DEBUGGED,
    Why.MORE,
)


def differs_from(build: Build, observed: Observed) -> bool:
    observer = build.checker.observer
    build.loader.load_stored()  # It says which files `glob` leaves out.
    wanted = {key: state for key, state in observed.items() if key != observations.NEVER_HOLDS}
    return not observer.holds(observer.view(None), wanted)


def has_news(build: Build, call: bytes, check: Check | None, only_the_plan: bool) -> bool:
    """The build must be a dry one."""
    if check and not (check.paths or check.variables or check.head.due):
        return False
    if not build.loader.load_stored():
        return not build.project.graph.plan.table or differs_from(build, build.project.graph.plan.basis.observed)
    if only_the_plan:
        return False
    build.request = build.request._replace(keep_going=True, force=False, as_if_just_run=True)
    build.open(call, check).perform()
    return any(_has_changed(task) for task in build.summary.decided)


def _has_changed(task: Task) -> bool:
    if task.result is None or task.result.outcome not in (Outcome.WOULD_RUN, Outcome.FAILED):
        return False
    reasons = task.result.reasons
    if any(reason.kind in (Why.NEVER_RAN, Why.CUT_SHORT) for reason in reasons[:1]):  # The run stopped before it.
        return False
    return task.result.outcome is Outcome.FAILED or any(reason.kind not in _NO_NEWS for reason in reasons)
