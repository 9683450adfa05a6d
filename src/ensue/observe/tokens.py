"""Turns the tokens that a recorder took at first touch into observations, and finds what has changed since then."""

from __future__ import annotations

import os
from collections.abc import Container
from functools import lru_cache
from typing import Any

from ensue import observations, paths
from ensue.fingerprint import signature
from ensue.fingerprint.states import FOLDER, MISSING
from ensue.observations import EXAMINED, FROM_PROJECT, LISTED, MODULE, OF_FILES, OF_PATHS, PROGRAM, READ
from ensue.observe import kinds
from ensue.observe.view import View
from ensue.records import Observed

Tokens = dict[str, Any]  # By the key of an observation: a signature, a state, or a folder's entries.

_COMMON_FOLDERS = ("/", "/tmp", "/opt", "/usr", "/usr/local", "/home")
_CARRY_THEIR_STATE = observations.GLOB + observations.HEAD
_relative = lru_cache(maxsize=4096)(os.path.relpath)


def observe(view: View, tokens: Tokens, changed: list[str], done: Container[str] = ()) -> Observed:
    """Return the observations, but for the keys that are `done`.

    The names of what has changed since it was first touched are added to `changed`.
    """
    found: Observed = {}
    for key, token in tokens.items():
        if key in done:
            continue
        kind, subject = key[0], key[1:]
        if kind == FROM_PROJECT or (kind == EXAMINED and READ + subject in tokens) or key == observations.PLACE_ASKED:
            continue
        is_outside = kind in OF_PATHS and subject[0] == "/"
        spellings = spellings_of(view, key, FROM_PROJECT + subject in tokens) if is_outside else [key]
        if kind in OF_FILES and token == signature.ABSENT and len(spellings) == 1:
            path = spellings[0][1:]
            if view.is_missing_for_all(path) and (is_outside or signature.holds(path, token)):
                found[spellings[0]] = MISSING
                continue
        if kind in OF_FILES:
            # The files are remembered under each spelling, and what is recorded must not be an older look.
            for spelling in spellings:
                path = view.machine.places.local(spelling[1:])
                if is_outside and view.files.was_seen_with(path, token):  # The worker has checked it as the task ended.
                    continue
                if _file_has_changed(view, kind, path, token):
                    changed.append(subject)
        elif kind in (LISTED, MODULE):
            view.files.listing(observations.path_in(key), again=True)
        elif kind == PROGRAM:
            spellings = [_program_key(view, subject, token, tokens, changed)]
        state = ""
        for spelling in spellings:
            state = found[spelling] = kinds.state_now(view, spelling)
        if kind == LISTED and kinds.FOLDER_LISTED.state_of(view, subject, token) != state:
            changed.append(f"the list of files in {subject}")
        elif kind == MODULE and kinds.MODULE_SOUGHT.state_of(view, observations.path_in(key), token) != state:
            changed.append(subject)
        elif kind in _CARRY_THEIR_STATE and token != state:
            changed.append(subject.partition("\0")[0])
    return found


def _file_has_changed(view: View, kind: str, path: str, token: Any) -> bool:
    signed, state = view.files.fresh(path)
    if token in (signed, state):
        return False
    if not view.project:
        return True
    if kind == EXAMINED and view.task and view.project.ownership.producer(path):  # It is hidden, or was made first.
        return False
    return state != FOLDER or path not in view.project.graph.producers.above or not view.task


def spellings_of(view: View, key: str, from_project: bool) -> list[str]:
    """A file beside the project may have been found from the project's path; then another checkout has its own."""
    known = view.machine.spellings
    if (key, from_project) not in known:
        known[key, from_project] = _spell(view, key, from_project)
    return known[key, from_project]


def _spell(view: View, key: str, from_project: bool) -> list[str]:
    kind, path, root = key[0], key[1:], view.machine.root
    source = view.machine.places.source
    if source and kind in OF_FILES and path.startswith(source + "/"):  # The key says where that folder lies.
        folder, _, name = path.rpartition("/")
        return [f"{kind}{_relative(folder, root)}/{name}"]
    portable = view.machine.places.portable(path)
    is_beside = _lies_beside(path, root) or _lies_beside(path, source)
    if portable.startswith(("//env", "//python")) or not (from_project or is_beside):
        return [kind + portable]
    relative = kind + os.path.relpath(path, root)
    return [relative] if from_project else [relative, kind + portable]


def _lies_beside(path: str, root: str) -> bool:
    parent = root.rpartition("/")[0]
    if not path.startswith(parent + "/"):
        return False
    return bool(parent) and parent not in _COMMON_FOLDERS and parent != os.path.expanduser("~")


def _program_key(view: View, name: str, token: Any, tokens: Tokens, changed: list[str]) -> str:
    if token is None:
        return PROGRAM + name
    folder, first = token
    root = view.machine.root
    local = paths.normal(f"{folder}/{name}", root)
    view.files.forget(local)
    if first not in view.files.fresh(paths.normal(os.path.realpath(local), root)):
        changed.append(local)
    # A program that reads files near itself, as a virtual environment's Python does, is not the same elsewhere.
    near = tuple({os.path.dirname(one).rstrip("/") + "/" for one in (folder, os.path.realpath(folder))})
    if "/" in near or "/usr/" in near:
        near = (f"{folder}/", os.path.realpath(folder) + "/")
    reads_nearby = any(key[0] in OF_PATHS and key[1:].startswith(near) for key in tokens)
    return (observations.PLACED_PROGRAM if reads_nearby else PROGRAM) + name
