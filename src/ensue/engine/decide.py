"""Why a task is due. Runs, dry runs and `why` all ask here, and nothing here changes anything."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ensue import paths
from ensue.engine.world import World
from ensue.fingerprint.files import FOLDER, MISSING, UNKNOWN
from ensue.records import Entry, Manifest, Observed, Record

MOST_REASONS = 8
OUTSIDE = " (outside the project)"


def reasons_to_run(record: Record | None, key: str, manifest: Manifest, left: bool, world: World) -> list[str]:
    """Return why the task is stale; an empty list means that it is up to date."""
    if record is None or not record.key:
        return [record.due if record else "its last run was cut short" if left else "it has never succeeded here"]
    found = list(changes(record.manifest, manifest, world)) if record.key != key else []
    found = found or observed_changes(record.entry, world)
    found += [record.due] if record.due else ["its last run was cut short"] if left else []
    if record.entry.place not in ("", world.root):
        found.append("the project has moved, and an output contains its path")
    found += output_changes(record.entry.outputs, world)
    return found if len(found) <= MOST_REASONS else [*found[:MOST_REASONS], f"and {len(found) - MOST_REASONS} more"]


def changes(old: Manifest, new: Manifest, world: World) -> Iterator[str]:
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    if len(names) > 1 and "the structure of the arguments" in names:
        names.remove("the structure of the arguments")
    # A file added to a list renumbers those after it, which is not news.
    files = [{_file_of(name): state for name, state in one.items() if name[:6] == "input "} for one in (old, new)]
    news = [
        name for name in names if name[:6] != "input " or files[0].get(_file_of(name)) != files[1].get(_file_of(name))
    ]
    for name in news or names:
        before, now = old.get(name), new.get(name)
        if news and name[:6] == "input ":
            if now is None and _file_of(name) in files[1]:
                continue
            before = files[0].get(_file_of(name))
        if before is None or now is None:
            yield f"{name} was {'added' if before is None else 'removed'}"
        elif before[:2] == now[:2] == "d:" and (was := world.find_set(before[2:])) is not None:
            tree = world.find_set(now[2:]) or {}
            for path in sorted(path for path in was.keys() | tree.keys() if was.get(path) != tree.get(path)):
                yield f"{path} {_verb(was.get(path, MISSING), tree.get(path, MISSING))} in {name}"
        else:
            yield f"{name} changed"


def _file_of(name: str) -> tuple[str, str]:
    leaf, _, path = name.partition(" (")
    return leaf.partition(".")[0], path


def _verb(before: str, now: str) -> str:
    return "appeared" if before == MISSING else "was removed" if now == MISSING else "changed"


def observed_changes(entry: Entry, world: World) -> list[str]:
    found = [_describe(key, entry.observed, world) for key in world.differences(entry.observed, MOST_REASONS)]
    for digest in entry.sets:
        found += [_describe(key, world.find_set(digest) or {}, world) for key in world.set_differences(digest)]
    return list(dict.fromkeys(found))


def holds(entry: Entry, world: World) -> bool:
    if entry.place not in ("", world.root) or world.differences(entry.observed):
        return False
    return not any(world.set_differences(digest) for digest in entry.sets)


def output_changes(outputs: dict[str, str], world: World) -> list[str]:
    now = {path: state for path, made in outputs.items() if (state := world.look(path)) != made}
    return [f"output {path} {'is missing' if state == MISSING else 'changed'}" for path, state in now.items()]


def _describe(key: str, observed: Observed, world: World) -> str:
    kind, name = key[0], key[1:]
    if kind in "rsdm":
        path = world.places.local(name)
        if path.startswith("../"):  # it may be on record in both spellings
            path = os.path.normpath(f"{world.root}/{path}")
        outside = OUTSIDE * (not paths.inside(path))
        if kind == "d":
            return f"the files in {path} changed{outside}"
        if kind == "m":
            return f"the module {os.path.basename(path)} in {os.path.dirname(path)} came or went{outside}"
        if (now := world.state(key)) == UNKNOWN:
            return f"{path} is made by '{world.stranger(path)}'"
        return f"{'folder' if FOLDER in (now, observed[key]) else 'file'} {path} {_verb(observed[key], now)}{outside}"
    if kind == "g":
        return f"the files that match {name.partition(chr(0))[0]} changed"
    if kind in "wW":
        return f"the program {name} on PATH changed{OUTSIDE}"
    texts = {
        "v": f"variable {name} changed",
        "p": f"PYTHONPATH leads to another {name}",
        "c": f"the code of {name[1:].replace(':', '.')} changed",
        "h": f"the start of {name.partition(':')[2]} changed",
        "f": "the processor changed",
    }
    return texts.get(kind, "what it observed is no longer on record")
