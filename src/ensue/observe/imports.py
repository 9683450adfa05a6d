"""What functions inherit from the import of the build file, since each is a fork of the process that imported it."""

import os
from typing import NamedTuple

from ensue import observations
from ensue.execute.job import Trace
from ensue.fingerprint.states import MISSING
from ensue.observe.observer import Observer
from ensue.observe.tokens import Tokens


class Inherited(NamedTuple):
    """The digests of sets of observations. `execute.python_hooks` explains the phases of an import."""

    library: list[str]  # These count for every function.
    own: list[str]  # These count for a function that may see what the project's code did as it was imported.
    changed: list[str]  # What has changed since the import read it, or since the plan was made.
    asked_for_place: bool = False


def tokens_of(observer: Observer, trace: Trace, *phases: str) -> Tokens:
    """Return what some phases touched, less what the import wrote itself and the variables that are ignored."""
    view = observer.view(None)
    found: Tokens = {}
    for phase in phases:
        found.update(trace.phases.get(phase, {}))
    for path in trace.written:
        for kind in observations.OF_FILES:
            found.pop(kind + path, None)
    if any(pattern[0] == "$" for pattern in view.ignore_patterns()):
        for key in [key for key in found if key[0] == observations.VARIABLE and view.ignores_variable(key[1:])]:
            del found[key]
    return found


def files_left(trace: Trace) -> list[str]:
    """Return what an import has written. A file that came and went, as a semaphore does, is no matter."""
    return [path for path, before in trace.written.items() if before != MISSING or os.path.lexists(path)]


def inherited_from(observer: Observer, trace: Trace) -> Inherited:
    changed: list[str] = []
    in_project: Tokens = {}
    outside: Tokens = {}
    for key, token in tokens_of(observer, trace, "task", "library").items():
        if key[0] in observations.OF_PATHS and key[1] != "/":
            in_project[key] = token
        elif key != observations.ALL_VARIABLES:  # A library that copies them all does not seek the project's names.
            outside[key] = token
    library = observer.shared_set(outside, changed) + observer.shared_set(in_project, changed)
    own_tokens = tokens_of(observer, trace, "import")
    own = observer.shared_set(own_tokens, changed)
    # The build file may have been saved since it was planned, and the keys describe the old one.
    now = observer.probe.observe(observer.view(None), tokens_of(observer, trace, "plan", "import"), changed)
    planned = observer.project.graph.plan.basis.observed
    for key, state in now.items():
        if key[0] == observations.READ and planned.get(key, state) != state:
            changed.append(key[1:])
    return Inherited(library, own, changed, observations.PLACE_ASKED in own_tokens)
