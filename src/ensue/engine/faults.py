"""Says why an execution does not count as a success, and what may help."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ensue.engine.graph import Node
from ensue.engine.harvest import Harvest
from ensue.engine.locks import log_path
from ensue.engine.world import World
from ensue.execute.job import Report
from ensue.fingerprint.files import FOLDER, MISSING
from ensue.records import Observed

if TYPE_CHECKING:
    from ensue.engine.session import Session

_TROUBLES = {
    "debugger": "it runs a debugger or a leak checker, which cannot work under Ensue's tracer; give it trace=False",
    "setuid": "sudo and its like cannot work under Ensue's tracer; give it trace=False",
}


def error_of(node: Node, report: Report) -> str:
    if report.ending == "timeout":
        return f"it ran past its timeout of {node.spec.options['timeout']:g} s"
    if report.ending:  # whatever its exit status: it may have tidied up and left half its work
        return "it was interrupted" if report.ending == "stopped" else report.ending
    if report.status or (not node.spec.command and "done" not in report.reply):
        hints = [text for trouble, text in _TROUBLES.items() if trouble in report.troubles]
        return "; ".join([report.reply.get("error") or (report.exit if report.status else "it left no result"), *hints])
    return ""


def overlap(node: Node, made: list[str], world: World) -> str:
    for path in made:
        other = world.maker(path)
        if other and other != node.name and os.path.lexists(path) and not os.path.isdir(path):
            if world.is_claimed(path, other):
                return f"'{other}' and '{node.name}' both write {path}; give each its own path"
    return ""


def unmet(
    session: Session, node: Node, harvest: Harvest, observed: Observed, undeclared: dict[str, str], failed: bool
) -> str:
    """Explain a read of what another task makes, whichever of the two ran first."""
    world = session.world
    for path in undeclared:
        for reader in session.vain_reads.pop(path, ()):
            if undeclared[path] != FOLDER and reader is not node:
                session.fail_late(reader, _lacks(reader.name, path, node.name))
    found = harvest.unmet(observed)
    for _, path in node.spec.inputs:
        if path not in world.graph.makers.files and (maker := world.stranger(path)) and os.path.isfile(path):
            found = path, maker
    for key, state in observed.items():
        if state == MISSING and key[0] in "rs" and key[1] != "/":
            if key[0] == "r":
                session.vain_reads.setdefault(key[1:], []).append(node)
            for maker in world.graph.makers.of(key[1:]) if failed and not found else ():
                if maker != node.name and not world.graph.is_upstream(maker, node):
                    node.hints.append(_lacks(node.name, key[1:], maker))
    return _lacks(node.name, *found) if found else ""


def _lacks(reader: str, path: str, maker: str) -> str:
    return (
        f"'{reader}' reads {path}, which '{maker}' makes, without depending on it; pass it that task's handle, or "
        "name the task in its option after"
    )


def hidden_variables(node: Node, session: Session) -> list[str]:
    import re

    with open(log_path(node.name), "rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - 65536))
        words = set(map(os.fsdecode, re.findall(rb"\b[A-Za-z_]\w+", log.read())))
    hidden = sorted(words & session.manifests.caller.keys() - session.manifests.env(node).keys())
    return [
        f"{name} is set here, but hidden from the task; to pass it, give the option env=[{name!r}]"
        for name in hidden[:3]
    ]
