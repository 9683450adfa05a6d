"""Changes that one call makes to the task that it names."""

from __future__ import annotations

import re

from ensue.engine.events import Debug
from ensue.errors import Mistake
from ensue.fingerprint.digest import of_data
from ensue.formats import labels
from ensue.plan.graph import Graph
from ensue.plan.task import Task
from ensue.spec import Command

_WORDS = "words_after_dashes"  # The name of the argument that holds them.
_ENDS_IN_COMMENT = re.compile(r"""(^|\s)#[^'"\n]*\Z""")


def only_task(graph: Graph, chosen: list[str], purpose: str) -> Task:
    """Return the one task that the targets name."""
    if len(chosen) != 1:
        raise Mistake(f"{purpose} needs exactly one task as its target, and this call names {len(chosen)}")
    if chosen[0] not in graph.plan.tasks:
        raise Mistake(f"{purpose} needs a task of the build file, but '{chosen[0]}' is added by another task")
    return graph[chosen[0]]


def for_debugging(task: Task, debug: Debug) -> None:
    """Have a task run on the terminal. The added label keeps a later run from taking its result for a true one."""
    spec = task.spec
    if isinstance(spec.action, Command) and (debug.post_mortem or debug.profile):
        raise Mistake(f"--pdb and --profile are for functions, but '{task.name}' is a command; leave them out")
    options = spec.options._replace(
        interactive=True, service=False, always=True, trace=False, cache=False, optional=False, retries=0, timeout=0.0
    )
    task.replace_spec(spec._replace(options=options, fixed={**spec.fixed, "option debug": "on"}))


def add_words(task: Task, words: tuple[str, ...]) -> None:
    """Append words to a command. They are an argument, so they are quoted and are part of the key."""
    spec = task.spec
    if not isinstance(spec.action, Command):
        raise Mistake(f"'{task.name}' is a function, which takes no words after --; use a parameter, as name=value")
    if _WORDS in spec.tree:
        return
    text = spec.action.text.rstrip()
    if _ENDS_IN_COMMENT.search(text):
        raise Mistake(f"the command of '{task.name}' ends in a comment, which would hide the words after --; move it")
    task.replace_spec(
        spec._replace(
            action=Command(f"{text} {{{_WORDS}}}"),
            tree={**spec.tree, _WORDS: ("list", list(words))},
            fixed={**spec.fixed, labels.of_argument("after --"): of_data(words)[:32]},
        )
    )
