"""`os.environ` for Python tasks: a name that is looked up gives the caller's value, and is noted."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from ensue.execute.environment import NEVER, PRIVATE, WHERE_OR_WHO
from ensue.fingerprint.certificate import variable_state

_PLUMBING = ("<frozen os>", "<frozen _collections_abc>", os.__file__, __file__)


class EnvironWatcher:
    def __init__(self, caller: dict[str, str], note: Callable[[str, str], None], owns: Callable[[str], bool]) -> None:
        self.caller, self._note, self._owns = caller, note, owns
        self.assigned: dict[str, str | None] = {}  # what code has set or deleted, which is no longer the caller's
        self.exempt: set[str] = set()
        self._copying: object = None
        watcher, plain = self, type(os.environ)
        self._plain: Any = plain

        class Environ(plain):  # type: ignore[misc,valid-type]
            def __getitem__(self, key: Any) -> Any:
                found = watcher._look_up(os.fsdecode(self.encodekey(key)))
                return super().__getitem__(key) if found is None else self.decodevalue(os.fsencode(found))

            def __setitem__(self, key: Any, value: Any) -> None:
                super().__setitem__(key, value)
                watcher.assigned[os.fsdecode(key)] = os.fsdecode(value)

            def __delitem__(self, key: Any) -> None:
                value = self[key]
                super().__setitem__(key, value)
                super().__delitem__(key)
                watcher.assigned[os.fsdecode(key)] = None

            def keys(self) -> Any:
                frame = sys._getframe(1)  # `dict(os.environ)` and `{**os.environ}` go on to look up every name
                watcher._copying = frame.f_code, frame.f_lasti
                return super().keys()

            def setdefault(self, key: Any, value: Any) -> Any:
                self[key] = found = self.get(key, value)  # C libraries must see it too
                return found

        os.environ.__class__ = os.environb.__class__ = Environ

    def _look_up(self, name: str) -> str | None:
        if name in self.assigned or name in NEVER or (name in ("COLUMNS", "LINES") and not self._asked_by_project()):
            return None
        if name in PRIVATE:
            return None
        value = self.caller.get(name)
        if name not in self.exempt and (name not in WHERE_OR_WHO or self._asked_by_project()):
            self._note("v" + name, variable_state(value))
        return None if name == "PYTHONPATH" and not self._asked_by_project() else value

    def _asked_by_project(self) -> bool:
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_filename in _PLUMBING:
            if frame.f_code.co_name in ("__iter__", "copy"):
                return False
            frame = frame.f_back
        if not frame or (frame.f_code, frame.f_lasti) == self._copying:
            return False
        return frame.f_globals.get("__name__") == "__main__" or self._owns(frame.f_code.co_filename)

    def enter_task(self, env: dict[str, str], caller: dict[str, str], secrets: list[str]) -> None:
        """Give this fork its task's variables. What the build file set as it was imported stays."""
        self.caller = caller
        self.exempt = {name for name, value in caller.items() if value in secrets} if secrets else set()
        own = {name: value for name, value in env.items() if name != "PYTHONPATH" and caller.get(name) != value}
        self.assigned = {**self.assigned, **own}
        wanted = {os.fsencode(k): os.fsencode(v) for k, v in {**env, **self.assigned}.items() if v is not None}
        data = os.environb._data  # type: ignore[attr-defined]
        for name in data.keys() - wanted.keys():
            self._plain.__delitem__(os.environb, name)
        for name, value in wanted.items():
            if data.get(name) != value:
                self._plain.__setitem__(os.environb, name, value)
