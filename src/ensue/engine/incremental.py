"""When a task may go on from what it made before: `Changes`, and output folders that resume."""

from __future__ import annotations

from ensue import paths
from ensue.engine import decide
from ensue.engine.graph import Node
from ensue.engine.manifest import inputs_of
from ensue.engine.world import World
from ensue.fingerprint.files import FOLDER
from ensue.records import Manifest, Observed

THERE = "\0\0"  # in the journal: what was in an untraced task's output folders when it began
Lists = tuple[list[str], list[str], list[str], bool]  # added, modified, removed, incremental


def changes(node: Node, manifest: Manifest, world: World, forced: bool) -> tuple[str, Lists]:
    """Return the digest of the set of the task's input files, and how they differ from its last run's."""
    now: dict[str, str] = {}
    for leaf, path, _ in inputs_of(node, world):
        state = manifest[f"input {leaf} ({path})"]
        files = (world.find_set(state[2:]) or {}) if state[:2] == "d:" else {path: state}
        now |= {f"{leaf.partition('.')[0]}\0{one}": found for one, found in files.items() if found != FOLDER}
    digest, record = world.history.intern(now), node.record
    before = world.find_set(record.files) if record and record.files and not forced else None
    if record and before is not None and _only_files_differ(node, manifest, before.keys() != now.keys(), world):
        added, removed = _paths(now.keys() - before.keys()), _paths(before.keys() - now.keys())
        modified = _paths({key for key in now if before.get(key, now[key]) != now[key]})
        if (added or modified or removed) and not set(added) & set(removed):
            return digest, (added, modified, removed, True)
    return digest, (_paths(set(now)), [], [], False)


def _paths(keys: set[str]) -> list[str]:
    return sorted({key.partition("\0")[2] for key in keys})


def _only_files_differ(node: Node, manifest: Manifest, came_or_went: bool, world: World) -> bool:
    record = node.record
    assert record
    if record.due or world.history.left(node.name):
        return False
    differing = {
        name for name in manifest.keys() | record.manifest.keys() if manifest.get(name) != record.manifest.get(name)
    }
    others = {name for name in differing if not name.startswith("input ")}
    if others - ({"the structure of the arguments"} if came_or_went else set()):
        return False
    return decide.holds(record.entry, world) and not decide.output_changes(record.entry.outputs, world)


def resumable(node: Node, key: str, folders: list[str], world: World) -> tuple[dict[str, str], Observed]:
    """Return what an unfinished try left in these folders, and what it observed, if its inputs are still the same."""
    left = world.history.left(node.name)
    observed = {name[1:]: state for name, state in left.items() if name[0] == "\0" and name not in ("\0", THERE)}
    if left.get("\0") != key or world.differences(observed):
        return {}, {}
    return {
        path: state for path, state in left.items() if any(paths.under(path, folder) for folder in folders)
    }, observed
