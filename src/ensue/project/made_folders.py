"""The folders that Ensue has made to hold outputs. An empty one that the user made may be needed, so it must stay."""

import contextlib
import os
from functools import cached_property

from ensue import paths
from ensue.formats import frames

_LIST = f"{paths.STATE}/folders"


class MadeFolders:
    @cached_property
    def paths(self) -> set[str]:
        return set(frames.read(_LIST))

    def add(self, folder: str) -> None:
        if folder in self.paths:
            return
        self.paths.add(folder)
        with contextlib.suppress(OSError), open(_LIST, "ab", buffering=0) as file:
            file.write(frames.frame(os.path.normpath(folder)))
