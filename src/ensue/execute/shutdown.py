"""Ends a task's process as a script ends, but without the cost of taking the interpreter apart where that is safe."""

from __future__ import annotations

import _io
import atexit
import contextlib
import ctypes
import gc
import os
import struct
import sys
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

from ensue.execute.forks import OpenFile, open_files
from ensue.graph.context import current

_libc = ctypes.CDLL(None)
_flush_c_streams, _poll = _libc.fflush, _libc.poll
_POLL_REQUEST = struct.Struct("ihh")  # A descriptor, the events of interest, and those that were found.
_POLLED = range(3, 256)  # A descriptor is given a higher number only while all of these are taken.


class Shutdown:
    """Make one when the build file has been imported. It flushes what the import wrote, or each fork would again."""

    def __init__(self, is_project_file: Callable[[str], bool], ensues_files: list[OpenFile]) -> None:
        self._is_project_file = is_project_file
        self._open_at_start = open_files()
        self.inherited = [file for file in self._open_at_start if file not in ensues_files]
        has_writers = any(file.is_writable and file.is_regular for file in self.inherited)
        self._streams = _streams() if has_writers else []
        flush(self._streams)
        self._polled = ctypes.create_string_buffer(b"".join(_POLL_REQUEST.pack(number, 0, 0) for number in _POLLED))
        self._closed_at_start = self._closed()

    def _closed(self) -> bytes:
        """Return bytes that tell which descriptors are closed.

        Listing the open ones, or a list from `select.poll`, would make a small task copy a tenth more pages.
        """
        _poll(self._polled, len(_POLLED), 0)
        return self._polled.raw

    def enter_task(self) -> None:
        self._closed_at_start = self._closed()

    def exit(self, status: int, tell_end: Callable[[], None] | None = None) -> NoReturn:
        """Write out what is still in a buffer, and end the process.

        `tell_end` is called if it has nothing open, so that no lock or device is still taken when the next task starts.
        """
        try:
            flush(self._streams)
            if not self.inherited and self._closed() == self._closed_at_start:
                if tell_end:
                    tell_end()
                os._exit(status)
            opened = [file for file in open_files() if file.is_writable and file not in self._open_at_start]
            if any(file.is_regular for file in opened):
                # A flush is not enough for gzip, zip or HDF5 files. Only a real exit closes them, in the right order.
                self._release_globals()
                ctypes.pythonapi.Py_Exit(status)
            if opened:
                flush(_streams())
        finally:
            os._exit(status)

    def _release_globals(self) -> None:
        """Let go of the project's objects while libraries still work. Ensue's references would keep them for longer."""
        namespaces = [getattr(task.__wrapped__, "__globals__", {}) for task in current.tasks.values()]
        namespaces += [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
        for namespace in {id(one): one for one in namespaces}.values():
            if namespace.get("__name__") == "__main__" or self._is_project_file(namespace.get("__file__") or "<"):
                _release(namespace)
        gc.unfreeze()
        gc.collect()


def _release(namespace: dict[str, Any]) -> None:
    """Drop the newest first, since their finalizers may need the older ones."""
    for name in reversed(list(namespace)):
        kind = type(namespace[name])
        if issubclass(kind, type) and namespace[name].__module__ == namespace["__name__"]:
            for attribute in [key for key, value in vars(namespace[name]).items() if _may_hold_files(key, type(value))]:
                with contextlib.suppress(AttributeError, TypeError):
                    setattr(namespace[name], attribute, None)
        elif _may_hold_files(name, kind):
            namespace[name] = None


def _may_hold_files(name: str, kind: type) -> bool:
    is_code = issubclass(kind, type | ModuleType | FunctionType | BuiltinFunctionType | classmethod | staticmethod)
    return not (is_code or name.startswith("__") or issubclass(kind, str | int | float | property | os.PathLike))


def run_exit_handlers() -> None:
    """Wait for threads, and then call what `atexit` holds."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()


def flush(streams: Iterable[Any] = ()) -> None:
    """Flush some files, the standard streams and all that C's stdio holds."""
    for stream in (*streams, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            try:
                stream.flush()
            except Exception:
                continue
    _flush_c_streams(None)


def _streams() -> list[Any]:
    """Find Python's buffered files. The collector does not list the objects that a fork has inherited."""
    kinds = (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)
    return [item for item in gc.get_objects() if issubclass(type(item), kinds)]
