"""Lets a call from inside a sub-project find the project that includes it, which owns the sub-project's outputs."""

from __future__ import annotations

import contextlib
import os

from ensue import paths
from ensue.engine.build import Build
from ensue.engine.events import Mode
from ensue.errors import Mistake
from ensue.formats import frames


def remember(build: Build) -> None:
    """Keep the list of included folders that `paths.find_top` reads."""
    root, includes = build.project.root, build.project.graph.plan.includes
    nearest = paths.find_root(os.path.normpath(os.path.join(root, build.request.here))) or root
    folder = os.path.relpath(nearest, root)
    listed = paths.included_by(root)
    is_dropped = folder in listed and folder not in includes
    if listed != includes and (build.request.mode is not Mode.DRY or is_dropped):
        with contextlib.suppress(OSError):
            frames.replace(paths.INCLUDED, os.fsencode("\0".join(includes)))
    if is_dropped:
        raise Mistake(f"the project in {root} no longer includes '{folder}'; run again to build it by itself")
