"""Notices when a library takes something from a project module that it found in `sys.modules`.

No import shows that, and no fingerprint can foresee it, since the name may come from a data file.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any


def watch(modules: Iterable[ModuleType], taken: Callable[[FrameType, str, str], None]) -> None:
    """From now on, tell `taken` the frame that asks one of these modules for an attribute, and the two names."""
    plain_lookup = ModuleType.__getattribute__

    class ProjectModule(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            found = plain_lookup(self, name)
            if not name.startswith("__"):
                taken(sys._getframe(1), plain_lookup(self, "__name__"), name)
            return found

        def __reduce__(self) -> tuple[Any, ...]:
            """cloudpickle knows only plain modules, which it also stores by name."""
            return import_module, (self.__name__,)

    for module in modules:
        if type(module) is ModuleType:
            module.__class__ = ProjectModule
