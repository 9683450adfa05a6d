"""Outputs that lie behind a link, or outside the project, are traced under their real paths."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ensue import paths


class Aliases:
    """Maps real paths to the ones that a task declared."""

    def __init__(self, outputs: Iterable[tuple[str, bool]], root: str) -> None:
        """Each output is a path, and whether it is a folder."""
        self.declared_by_real: dict[str, str] = {}
        for path, is_folder in outputs:
            folder, name = (path, "") if is_folder else os.path.split(path)
            real = paths.normal(os.path.join(os.path.realpath(folder), name), root)
            if real != path:
                self.declared_by_real[real] = path
                if not is_folder and folder and paths.inside(path) and not paths.inside(real):
                    self.declared_by_real[os.path.dirname(real)] = folder  # For what it writes beside the output.

    def __bool__(self) -> bool:
        return bool(self.declared_by_real)

    def declared_form(self, path: str) -> str:
        for real, declared in self.declared_by_real.items():
            if paths.under(path, real):
                return declared + path[len(real) :]
        return path
