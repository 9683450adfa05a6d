"""Why a task ran, or must run. A reason becomes text only to be shown, and no code reads that text."""

from enum import Enum
from typing import NamedTuple

MOST_REASONS = 8


class Why(Enum):
    """The kinds of reason, each with its wording."""

    NOTHING_CHANGED = "nothing that it depends on has changed"
    NEVER_RAN = "it has never succeeded here"
    FORCED = "it was forced"
    EFFECT = "it is an effect, and so runs every time"
    ALWAYS = "it always runs"

    # The subject is a part of the declaration, or something that the task observed.
    CHANGED = "{subject} changed"
    ADDED = "{subject} was added"
    REMOVED = "{subject} was removed"
    APPEARED = "{subject} appeared"
    CAME_OR_WENT = "{subject} came or went"
    ARGUMENT_CHANGED = "argument {subject} changed"
    IN_FOLDER = "{subject} in {detail}"
    MADE_BY_ANOTHER = "{subject} is made by '{detail}'"
    OTHER_MODULE = "PYTHONPATH leads to another {subject}"
    NOT_ON_RECORD = "what it observed is no longer on record"
    PROJECT_MOVED = "the project has moved from {subject}, and the result depends on its path"

    OUTPUT_MISSING = "output {subject} is missing"
    OUTPUT_CHANGED = "output {subject} changed"

    # These come from its last run.
    CUT_SHORT = "its last run was cut short"
    FAILED = "its last run failed"
    INTERRUPTED = "its last run was interrupted"
    CHANGED_DURING_RUN = "{subject} changed while it ran"
    EDITED = "it edited {subject}, which is not its output; declare, ignore or delete that file"
    PARTLY_TRACED = "a program that it runs cannot be traced in full; declare its inputs and give it trace=False"
    INSIDE_A_TASK = "it ran inside another task, where it cannot be traced by itself"
    DEBUGGED = "its last run stopped at a breakpoint"
    HOLDS_SECRET = "its result contains a secret, so it is never kept"
    STATE_WAS_STALE = "it ran on the state {subject}, which proved stale"
    RECORDED = "{subject}"  # An earlier release kept only the text.

    # Another task needs it to run again.
    VALUE_LOST = "its result is no longer in the cache"
    EXTENSION_LOST = "the tasks that it returned are no longer on record"
    OUTPUT_WANTED = "'{detail}' needs its output {subject}, which no cache holds"
    STATE_WANTED = "'{detail}' needs what it leaves in the state {subject}"

    # What the cache had to offer.
    IN_CACHE = "the cache has its result"
    IN_SHARED_CACHE = "the shared cache has its result"
    NEAR_MISS = "a cached result does not fit: {subject}"
    MADE_ELSEWHERE = "a cached result does not fit: it depends on the project's path, which was {subject}"

    # Why it was not decided, or not run.
    NEEDS_FAILED = "it needs '{subject}', which did not succeed"
    NEEDS_DUE = "it needs '{subject}', which {detail} run"
    RUN_INTERRUPTED = "the run was interrupted"
    RUN_STOPPED = "the run stopped when '{subject}' failed"
    ACCEPTED = "accepted, although {subject}"
    MORE = "and {subject} more"


class Reason(NamedTuple):
    kind: Why
    subject: str = ""
    detail: str = ""
    outside: bool = False  # It concerns something outside the project, such as a compiler.

    def __str__(self) -> str:
        text = self.kind.value
        if "{" in text:
            text = text.format(subject=self.subject, detail=self.detail)
        return f"{text} (outside the project)" if self.outside else text


def shortened(reasons: list[Reason]) -> list[Reason]:
    if len(reasons) <= MOST_REASONS:
        return reasons
    return [*reasons[:MOST_REASONS], Reason(Why.MORE, str(len(reasons) - MOST_REASONS))]
