"""Notices when a library takes something from a project module that it found in `sys.modules`.

No import shows that, and no fingerprint can foresee it, since the name may come from a data file.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any

# It is told the frame that asks a module for an attribute, and the two names. It returns whether that attribute now
# counts for the task, so that further lookups say nothing new.
Taken = Callable[[FrameType, str, str], bool]

_plain_lookup = ModuleType.__getattribute__


class _Watched(ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle knows only plain modules, which it also stores by name."""
        return import_module, (self.__name__,)


def watching_class(taken: Taken) -> type[ModuleType]:
    """Return the class to give a module that is to be watched.

    Watching a whole module costs nothing to set up, but slows every lookup. So one that is in use goes by name.
    """

    class ProjectModule(_Watched):
        def __getattribute__(self, name: str) -> Any:
            found = _plain_lookup(self, name)
            if not name.startswith("__") and taken(sys._getframe(1), self.__name__, name):
                if "__getattr__" not in vars(self):  # Otherwise its names cannot be listed.
                    others = [other for other in list(vars(self)) if other != name and not other.startswith("__")]
                    members = {other: _Attribute(other, taken) for other in others}
                    self.__class__ = type("ProjectModule", (_Watched,), members)
            return found

    return ProjectModule


class _Attribute:
    """Watches one global of a module, and removes itself once that counts."""

    def __init__(self, name: str, taken: Taken) -> None:
        self._name, self._taken = name, taken

    def __get__(self, module: ModuleType | None, owner: type) -> Any:
        if module is None:
            return self
        found = self._namespace_with_it(module)[self._name]
        if self._taken(sys._getframe(1), module.__name__, self._name):
            with contextlib.suppress(AttributeError):  # Another thread was quicker.
                delattr(owner, self._name)
        return found

    def __set__(self, module: ModuleType, value: Any) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: ModuleType) -> None:
        del self._namespace_with_it(module)[self._name]

    def _namespace_with_it(self, module: ModuleType) -> dict[str, Any]:
        if self._name not in vars(module):
            raise AttributeError(f"module {module.__name__!r} has no attribute {self._name!r}")
        return vars(module)
