"""Says why an execution does not count as a success, and what may help."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ensue import paths
from ensue.execute.job import Report
from ensue.fingerprint.states import FOLDER, MISSING, UNKNOWN
from ensue.observations import LISTED, OF_FILES, READ
from ensue.plan.task import Task
from ensue.project.context import Project
from ensue.project.removal import Claim
from ensue.records import Observed
from ensue.spec import Command

INTERRUPTED = "it was interrupted"

_TROUBLES = {
    "debugger": "it runs a debugger or a leak checker, which cannot work under Ensue's tracer; give it trace=False",
    "setuid": "sudo and its like cannot work under Ensue's tracer; give it trace=False",
}
_LOG_TAIL = 1 << 16


def error_of(task: Task, report: Report) -> str:
    if report.ending == "timeout":
        return f"it ran past its timeout of {task.spec.options.timeout:g} s"
    if report.ending:  # Whatever its exit status, it may have tidied up and left half its work.
        return INTERRUPTED if report.ending == "stopped" else report.ending
    if report.status or (not isinstance(task.spec.action, Command) and "done" not in report.reply):
        hints = [text for trouble, text in _TROUBLES.items() if trouble in report.trace.troubles]
        return "; ".join([report.reply.get("error") or (report.exit if report.status else "it left no result"), *hints])
    return ""


def overlap(task: Task, path: str, other: str) -> str:
    return f"'{other}' and '{task.name}' both write {path}; give each its own path"


def lacks_dependency(reader: str, path: str, producer: str, verb: str = "reads") -> str:
    return (
        f"'{reader}' {verb} {path}, which '{producer}' makes, without depending on it; pass it that task's handle, or "
        "name the task in its option after"
    )


def missing_dependency(project: Project, task: Task, observed: Observed, listed: Iterable[str]) -> str:
    """Explain a use of what another task makes. `listed` are the project's folders that the task listed."""
    ownership, graph = project.ownership, project.graph
    for key, state in observed.items():
        if state == UNKNOWN and key[0] == READ and (producer := ownership.missing_dependency(key[1:], task)):
            return lacks_dependency(task.name, key[1:], producer)
    for _, path in task.spec.inputs if graph.producers.folders else ():
        if path not in graph.producers.files and (producer := ownership.missing_dependency(path, task)):
            if os.path.isfile(path):
                return lacks_dependency(task.name, path, producer)
    for folder in () if task.spec.options.lenient else listed:
        is_filled = folder in graph.producers.above or folder in graph.producers.folders
        if is_filled and folder not in task.spec.output_folders and _names(task, folder):
            for path, producer in graph.producers.below(folder):
                if _are_unrelated(project, task, producer):
                    return lacks_dependency(task.name, path, producer, verb=f"lists {folder}, and so")
    return ""


def _names(task: Task, folder: str) -> bool:
    """Tell whether a command's text or arguments name a folder, as opposed to a tool coming across it."""
    if not isinstance(task.spec.action, Command):
        return False
    import re

    words = re.split(r"""[\s'"=;|&()<>]+""", task.spec.action.text)
    words += [node for node in task.spec.tree.values() if type(node) is str]
    words += [path for _, path in task.spec.inputs]
    # A pattern such as `site/*.html` names its folder too.
    folders = (os.path.dirname(word) if "*" in os.path.basename(word) else word for word in words if word)
    return folder in {os.path.normpath(os.path.join(task.spec.options.cwd, word)) for word in folders}


def _are_unrelated(project: Project, task: Task, other: str) -> bool:
    graph = project.graph
    return other != task.name and not graph.is_upstream(other, task) and not graph.is_upstream(task.name, graph[other])


def hints_for_failure(project: Project, task: Task, observed: Observed) -> list[str]:
    """A task may have failed because it looked for an output before its producer had run."""
    hints = []
    for key, state in observed.items():
        if state == MISSING and key[0] in OF_FILES and key[1] != "/":
            for producer in project.graph.producers.of(key[1:]):
                if producer != task.name and not project.graph.is_upstream(producer, task):
                    hints.append(lacks_dependency(task.name, key[1:], producer))
    return hints


def misleading_folders(
    report: Report, old: Mapping[str, Claim], last: Iterable[str], log: str, failed: bool
) -> list[str]:
    """Return the task's old folders of by-products that it may have taken for work already done.

    `old` are all its earlier by-products, and `last` those of its last run. A folder to which it added a new name is
    one in which runs pile up, and one that it filled again has not misled it.
    """
    met, written = report.interventions.met, report.trace.written
    new = [path for path, before in written.items() if before == MISSING and path not in old] if met else []
    found = []
    for folder, how in met.items():
        if folder in written or any(paths.under(path, folder) for path in new) or _has_new_sibling(folder, how, new):
            continue
        files = [path for path in last if path in old and old[path].state != FOLDER and paths.under(path, folder)]
        lost_one = any(path not in written and paths.under(path, folder) for path in report.interventions.removed)
        if failed:
            is_untouched = not any(paths.under(path, folder) for path in written)
            is_misleading = (lost_one and how != "make") or (is_untouched and _log_mentions(log, folder))
        else:
            is_stamp = not files and os.path.isdir(folder) and not os.listdir(folder)
            is_misleading = how != "make" and (is_stamp or any(path not in written for path in files))
        if is_misleading:
            found.append(folder)
    return found


def _has_new_sibling(folder: str, how: str, new: list[str]) -> bool:
    """Tools number their run folders by looking at those that are there: `version_0`, `version_1`; `exp`, `exp2`."""
    parent, stem = os.path.dirname(folder), folder.rstrip("0123456789_-.")
    siblings = [path for path in new if os.path.dirname(path) == parent and os.path.isdir(path)]
    return any((how == "list" and parent) or path.rstrip("0123456789_-.") == stem for path in siblings)


def _log_mentions(log: str, folder: str) -> bool:
    """As in "mkdir: cannot create directory 'cache': File exists"."""
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL))
            lines = file.read().splitlines()
    except OSError:
        return False
    name = os.fsencode(os.path.basename(folder))
    return any(name in line and b"exist" in line.lower() for line in lines)


def listed_folders(report: Report) -> list[str]:
    tokens = report.trace.phases.get("task", {})
    return [key[1:] for key in tokens if key[0] == LISTED and key[1] != "/" and key != LISTED + "."]
