"""`include`: declares the tasks of a build file in a folder below."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

from ensue import paths
from ensue.errors import Mistake
from ensue.graph.context import add_lowering, current


def include(folder: str | os.PathLike[str]) -> ModuleType:
    """Declare the tasks of a sub-project, whose paths start from its own folder, and return its build file's module."""
    if not isinstance(folder, str | os.PathLike):
        raise Mistake(f"include takes the path of a folder, not {folder!r}")
    if current.running:
        raise Mistake("include is called inside a task; call it in the build file")
    local = current.local(os.fspath(folder))
    if not paths.inside(local):
        raise Mistake(f"'{folder}' lies outside the project; include both from a build file in a folder above them")
    chain = [".", *current.including]
    if local in chain:
        cycle = " includes ".join(paths.child(one, paths.BUILD_FILE) for one in (*chain[chain.index(local) :], local))
        raise Mistake(f"the includes form a cycle: {cycle}; move what both need to a third sub-project")
    if local not in current.included:
        if not os.path.isfile(os.path.join(current.root, local, paths.BUILD_FILE)):
            raise Mistake(f"there is no {local}/{paths.BUILD_FILE} to include; name the folder that holds it")
        add_lowering(_check_module_names)
        current.included[local] = _import(local)
    return current.included[local]


def _import(folder: str) -> ModuleType:
    from importlib.util import spec_from_file_location

    place = os.path.join(current.root, folder)
    # A dot in the name would make it a module of a package.
    name = "ensuefile@" + folder.replace("%", "%25").replace(".", "%2E").replace(":", "%3A")
    spec = spec_from_file_location(name, os.path.join(place, paths.BUILD_FILE))
    bootstrap: Any = sys.modules["_frozen_importlib"]
    before = os.getcwd()
    current.including.append(folder)
    sys.path.insert(0, place)
    os.chdir(place)
    try:
        with current.within(folder):
            module: ModuleType = bootstrap._load_unlocked(spec)  # Ensue's hooks learn of a module through this.
    finally:
        os.chdir(before)
        current.including.pop()
        sys.path.remove(place)
        sys.path.append(place)  # Its functions may import its modules later.
    return module


def _check_module_names(handles: list[Any]) -> list[Any]:
    """Python has one module for each name, so a sub-project would silently get another's."""
    if current.running:
        return handles
    folders = {os.path.normpath(os.path.join(current.root, one)): one for one in (".", *current.included)}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not name.isidentifier() or name in ("__main__", "ensuefile"):
            continue
        home = os.path.dirname(file.removesuffix("/__init__.py"))
        for other in sorted(folders.keys() - {home}) if home in folders else ():
            if os.path.isfile(f"{other}/{name}.py") or os.path.isfile(f"{other}/{name}/__init__.py"):
                raise Mistake(
                    f"the folders '{folders[home]}' and '{folders[other]}' both have a module '{name}', and Python "
                    "can load only one of them; rename one"
                )
    return handles
