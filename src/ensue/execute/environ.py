"""`os.environ` for Python tasks, which notes each name that is looked up."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ensue import observations, variables

_PLUMBING = ("<frozen os>", "<frozen _collections_abc>", os.__file__, __file__)
_STARTS_A_PROGRAM = frozenset({"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"})


class EnvironWatcher:
    def __init__(self, caller: dict[str, str], note: Callable[[str, str], None], owns: Callable[[str], bool]) -> None:
        """`owns` tells whether a source file is the project's."""
        self.caller, self._note, self._owns = caller, note, owns
        self.assigned: dict[str, str | None] = {}  # What code has set or deleted, which is no longer the caller's.
        self._tasks_own: dict[str, str] = {}  # What Ensue or the task's options have set.
        self._coerced = variables.coerced_locale(caller)  # A script that is run by hand sees this too.
        self._copying: object = None
        self._plain: Any = type(os.environ)
        os.environ.__class__ = os.environb.__class__ = self._watching_class()
        sys.addaudithook(self._on_event)

    def _watching_class(self) -> Any:
        watcher = self

        class Environ(self._plain):  # type: ignore[misc,name-defined]
            def __getitem__(self, key: Any) -> Any:
                name = os.fsdecode(self.encodekey(key))
                # The real value of PYTHONPATH starts with Ensue's hook.
                if watcher._look_up(name) and name == "PYTHONPATH":
                    return self.decodevalue(os.fsencode(watcher.caller[name]))
                return super().__getitem__(key)

            def __setitem__(self, key: Any, value: Any) -> None:
                super().__setitem__(key, value)
                watcher.assigned[os.fsdecode(key)] = os.fsdecode(value)

            def __delitem__(self, key: Any) -> None:
                super().__delitem__(key)
                watcher.assigned[os.fsdecode(key)] = None

            def __iter__(self) -> Iterator[Any]:
                watcher._saw_all()
                return super().__iter__()  # type: ignore[no-any-return]

            def keys(self) -> Any:
                frame = sys._getframe(1)  # `dict(os.environ)` and `{**os.environ}` go on to look up every name.
                watcher._copying = frame.f_code, frame.f_lasti
                return super().keys()

        return Environ

    def _on_event(self, event: str, _: object) -> None:
        if event in _STARTS_A_PROGRAM:
            self._saw_all()

    def _saw_all(self) -> None:
        """From here on a variable counts if the project's modules name it."""
        self._note(observations.ALL_VARIABLES, variables.UNSET)

    def _look_up(self, name: str) -> bool:
        """Note a lookup, and return whether it counts."""
        if name in self.assigned or name in self._tasks_own or (variables.never_counts(name) and name != "PWD"):
            return False
        asker = self._asker()
        if asker is None:
            return False
        if name == "PWD" or variables.says_where_or_who(name):
            if asker.f_globals.get("__name__") != "__main__" and not self._owns(asker.f_code.co_filename):
                return False
        if name == "PWD":
            self._note(observations.PLACE_ASKED, "")
        else:
            self._note(observations.VARIABLE + name, variables.state_of(self.caller.get(name)))
        return True

    def _asker(self) -> Any:
        """Return the frame that asked for a name; None if the lookup is only part of a copy or a loop."""
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_filename in _PLUMBING:
            if frame.f_code.co_name in ("__iter__", "copy"):
                return None
            frame = frame.f_back
        return None if not frame or (frame.f_code, frame.f_lasti) == self._copying else frame

    def move_temporary_folder(self, path: str) -> None:
        """Give a fork of a library host its own TMPDIR, unless code has set that variable."""
        if "TMPDIR" not in self.assigned:
            self._plain.__setitem__(os.environ, "TMPDIR", path)

    def use(self, env: dict[str, str], caller: dict[str, str]) -> None:
        """Take on a task's variables, and drop an earlier one's. What the build file set as it was imported stays."""
        self.caller = caller
        own = {name: value for name, value in env.items() if caller.get(name) != value}
        for name in ("PYTHONPATH", "PWD"):
            own.pop(name, None)
        self._tasks_own = own
        env = env | self._coerced
        wanted = {os.fsencode(k): os.fsencode(v) for k, v in (env | self.assigned | own).items() if v is not None}
        data = os.environb._data  # type: ignore[attr-defined]
        for key in data.keys() - wanted.keys():
            self._plain.__delitem__(os.environb, key)
        for key, value in wanted.items():
            if data.get(key) != value:
                self._plain.__setitem__(os.environb, key, value)
