"""Decides whether the process that imported the build file can be forked for each task, and prepares it for that."""

import atexit
import fcntl
import functools
import gc
import os
import stat
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Background threads that nothing waits for, by the names that Linux keeps for them.
_DISPENSABLE_THREADS = ("jemalloc_bg_thd", "polars-ooc-clea")
# Where threads cannot be listed, these libraries are assumed to have started some.
_THREADED_LIBRARIES = ("polars", "torch")
_PATIENCE = 0.05  # Seconds. A thread that has been joined is still listed for a moment.


class OpenFile(NamedTuple):
    """A descriptor, and what it leads to."""

    number: int
    inode: int
    kind: int  # One of the `S_IF…` constants of `stat`.
    is_writable: bool

    @property
    def is_regular(self) -> bool:
        return self.kind == stat.S_IFREG


def open_files() -> list[OpenFile]:
    """List this process's open files and pipes, apart from the standard streams."""
    return [file for file in open_descriptors() if file.kind in (stat.S_IFREG, stat.S_IFIFO)]


def open_descriptors() -> list[OpenFile]:
    """List all that this process has open, apart from the standard streams."""
    found = []
    for number in map(int, os.listdir("/dev/fd")):
        try:
            status, flags = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL)
        except OSError:  # The listing's own descriptor is closed by now.
            continue
        if number > 2:
            found.append(OpenFile(number, status.st_ino, stat.S_IFMT(status.st_mode), bool(flags & os.O_ACCMODE)))
    return found


class ReadPositions:
    """Forks share a file's position, so one task's read of a file that the import opened would move another's."""

    def __init__(self, files: list[OpenFile]) -> None:
        numbers = [file.number for file in files if file.is_regular and not file.is_writable]
        self._positions = {number: os.lseek(number, 0, os.SEEK_CUR) for number in numbers}

    def reopen(self) -> None:
        for number, position in self._positions.items():
            own = os.open(f"/dev/fd/{number}", os.O_RDONLY)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, number, inheritable=False)
            os.close(own)


class ForkSafety:
    """Watches the import for what a fork would lose or share. Make one before any of the project's code runs."""

    def __init__(self, is_project_file: Callable[[str], bool]) -> None:
        self._has_exit_handler = False
        register: Any = atexit.register

        @functools.wraps(register)
        def noting(handler: Any, /, *args: Any, **options: Any) -> Any:
            if is_project_file(sys._getframe(1).f_code.co_filename):
                self._has_exit_handler = True
            return register(handler, *args, **options)

        atexit.register = noting
        self.has_fork_handlers = False  # The project has some.
        register_at_fork = os.register_at_fork

        @functools.wraps(register_at_fork)
        def noting_at_fork(**handlers: Any) -> None:
            if is_project_file(sys._getframe(1).f_code.co_filename):
                self.has_fork_handlers = True
            register_at_fork(**handlers)

        noting_at_fork.__module__ = "os"  # Pickle must find it under its name.
        os.register_at_fork = noting_at_fork

    def is_safe(self) -> bool:
        """Tell whether a fork made now works as this process would."""
        # The project's exit handler may remove what the import made, which the other forks would still need.
        if self._has_exit_handler:
            return False
        processes = sys.modules.get("multiprocessing")
        if processes and processes.active_children():
            return False
        if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
            return False
        return not _has_python_threads() and not _has_native_threads()


def _has_python_threads() -> bool:
    threading = sys.modules.get("threading")
    if threading is None:
        return False
    return any(thread is not threading.main_thread() and not _is_monitor(thread) for thread in threading.enumerate())


def _is_monitor(thread: Any) -> bool:
    """tqdm's monitor only refreshes bars that have stalled."""
    return type(thread).__module__ == "tqdm._monitor"


def _has_native_threads() -> bool:
    if not os.path.isdir("/proc/self/task"):
        return any(name in sys.modules for name in _THREADED_LIBRARIES)
    if not _other_threads():
        return False
    # A library that is ready for forks, as OpenBLAS is, ends its threads before one and starts them when needed.
    pid = os.fork()
    if not pid:
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _PATIENCE
    while _other_threads():
        if time.monotonic() > deadline:
            return True
        time.sleep(0.002)
    return False


def _other_threads() -> list[int]:
    """List the threads, other than the main one, that a task might miss."""
    known = {os.getpid()}
    if "threading" in sys.modules:
        known.update(thread.native_id for thread in sys.modules["threading"].enumerate() if _is_monitor(thread))
    found = []
    for number in set(map(int, os.listdir("/proc/self/task"))) - known:
        try:
            with open(f"/proc/self/task/{number}/comm", "rb") as file:
                name = os.fsdecode(file.read().strip())
        except OSError:  # It has just ended.
            continue
        if name not in _DISPENSABLE_THREADS:
            found.append(number)
    return found


def prepare() -> None:
    """Get ready to be forked many times."""
    # Each task runs the libraries' exit handlers, but must not clean up what the other tasks share with it.
    if "weakref" in sys.modules:
        for finalizer in list(sys.modules["weakref"].finalize._registry):
            finalizer.atexit = False
    if "shutil" in sys.modules:
        atexit.unregister(sys.modules["shutil"].rmtree)
    gc.freeze()  # A collection in a fork would copy every page.
