"""Follows a task's processes with ptrace, and tells a recorder each path before the call on it goes ahead.

seccomp's own notifications would be cheaper, but they make a call fail with EINTR when a signal arrives, which changes
what shell scripts compute. The tracer calls `waitpid(-1)`, so it needs a process to itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from _signal import SIGTRAP  # type: ignore[import-not-found]
from collections.abc import Callable

from ensue.trace import syscalls
from ensue.trace.leash import Leash
from ensue.trace.recorder import MARKER, Recorder
from ensue.trace.syscalls import ARCH, NONE, TABLE, libc

_CONT, _SETOPTIONS, _GETEVENTMSG, _SEIZE, _LISTEN, _GET_SYSCALL_INFO = 7, 0x4200, 0x4201, 0x4206, 0x4208, 0x420E
_FORKS, _SECCOMP, _EXITKILL = 0x0E, 0x80, 0x100000
_SECCOMP_STOP = 7 << 16 | SIGTRAP << 8 | 0x7F
_ALL = 0x40000000
_SPINS = 300  # about 0.15 ms
_SHORT = 256
_LOOKS = ("open", "examine", "examine_link")
_AT_FDCWD = -100 & 0xFFFFFFFF
_NOFOLLOW = 0x100
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_O_PATH = 0o10000000
_INFO = struct.Struct("4xI16xQ6Q")
_COMPILERS = ("cc", "++", "clang", "fortran", "rustc", "zig", "icx", "icpx", "ifx", "llc", "julia", "swift")
_OWN_CWD = "/proc/self/cwd/"  # reproducible builds name their files so
_ENCODING = sys.getfilesystemencoding()


def seize(pid: int) -> None:
    if libc.ptrace(_SEIZE, pid, None, _FORKS | _SECCOMP | _EXITKILL):
        raise OSError(ctypes.get_errno(), "ptrace is refused")


class Tracer:
    def __init__(self) -> None:
        self.leash = Leash()
        self.live: set[int] = set()
        self._info = ctypes.create_string_buffer(88)
        self._text = ctypes.create_string_buffer(_SHORT + 1)  # so it always ends in NUL
        self._here = (ctypes.c_size_t * 2)(ctypes.addressof(self._text), _SHORT)
        self._there = (ctypes.c_size_t * 2)()
        self._message = ctypes.c_ulong()
        self._cwd: str | None = None

    def follow(
        self, launcher: int, recorder: Recorder | None, cwd: str, ended: Callable[[], None], spin: bool = False
    ) -> int | None:
        """Serve the process that the launcher starts next, until it and all that it started are gone.

        Returns its wait status, or None once it marks itself as ready. `ended` is called if it leaves others behind.
        With `spin`, a core is idle: looking for the next stop for a moment is then cheaper than being woken for it.
        """
        self._cwd = cwd
        live, root, told = self.live, 0, False
        gone: dict[int, int] = {}
        wait, ptrace, spins = os.waitpid, libc.ptrace, range(_SPINS * spin)
        while True:
            for _ in () if self.leash.held else spins:
                pid, status = wait(-1, _ALL | 1)
                if pid:
                    break
            else:
                pid, status = wait(-1, _ALL)
            if status == _SECCOMP_STOP:
                if pid != launcher and recorder and self._call(pid, recorder):
                    # Its later children must be free for other tracers to take.
                    self.leash.let_go()
                    ptrace(_SETOPTIONS, pid, None, _SECCOMP | _EXITKILL)
                    ptrace(_CONT, pid, None, None)
                    return None
                ptrace(_CONT, pid, None, None)
                continue
            if status & 0xFF != 0x7F:
                if pid == launcher:
                    raise ChildProcessError("the process that starts tasks has died")
                live.discard(pid)
                self.leash.died(pid)
                gone[pid] = status
            elif 1 <= (event := status >> 16) <= 3:
                ptrace(_GETEVENTMSG, pid, None, ctypes.byref(self._message))
                born = self._message.value
                self.leash.born(born, pid, is_thread=event == 3)
                ptrace(_CONT, pid, None, None)
                root = born if pid == launcher else root
                if born not in gone or (born != root and _exists(born)):
                    live.add(born)
            elif event == 128:  # a new process, or one stopped by job control, which must stay stopped
                self.leash.born(pid)
                ptrace(_CONT if status >> 8 & 0xFF == SIGTRAP else _LISTEN, pid, None, None)
            else:
                ptrace(_CONT, pid, None, status >> 8 & 0xFF)
            if root in gone:
                if not live:
                    return gone[root]
                if not told:
                    told = True
                    ended()
                # A thread that calls exec takes its leader's id, and its own ends unreported.
                live.difference_update([one for one in live if not _exists(one)])
                if not live:
                    return gone[root]

    def signal(self, number: int) -> None:
        for pid in list(self.live):
            with contextlib.suppress(OSError):
                if number == 9 or _leads(pid):
                    os.kill(pid, number)

    def _call(self, pid: int, recorder: Recorder) -> bool:
        if libc.ptrace(_GET_SYSCALL_INFO, pid, 88, self._info) <= 0:
            return False  # killed meanwhile
        args = _INFO.unpack_from(self._info)
        call = TABLE.get(args[1])
        if call is None or args[0] != ARCH:
            recorder.troubles.add("foreign")
            return False
        (action, at, where, flags_at), number, args = call, args[1], args[2:]
        try:
            # Most calls are on the same few system files, task after task. This is the tracer's hottest code.
            address, asked = args[where], None
            if action in _LOOKS and address & 4095 <= 4096 - _SHORT:
                self._there[0], self._there[1] = address, _SHORT
                if libc.process_vm_readv(pid, self._here, 1, self._there, 1, 0) == _SHORT:
                    asked = number, flags_at != NONE and args[flags_at], self._text.value
                    if asked in recorder.repeated and (at == NONE or args[at] & 0xFFFFFFFF == _AT_FDCWD):
                        return False
                    if asked in recorder.familiar:
                        if pid not in recorder.muted:
                            recorder.met[asked] = None
                        return False
            if where == NONE:
                self._without_path(pid, action, args[0], recorder)
                return False
            short = asked[2].decode(_ENCODING, "surrogateescape") if asked and len(asked[2]) < _SHORT else None
            path = self._absolute(pid, args, at, self._string(pid, address) if short is None else short)
            recorder.asked = asked if short and short[0] == "/" and path is short else None
            if path.startswith(MARKER):
                return recorder.mark(pid, path[len(MARKER) :])
            if not path or (pid in recorder.muted and action != "execute"):
                return False
            if path.endswith("/status"):  # in /proc, it shows the task's cores
                recorder.asked = None
                self.leash.let_go()
            elif asked and short and self._cwd and (at == NONE or args[at] & 0xFFFFFFFF == _AT_FDCWD):
                if action != "open" or not args[flags_at] & _WRITING:
                    recorder.repeated.add(asked)
            if action == "examine":
                recorder.look("s", path, flags_at == NONE or not args[flags_at] & _NOFOLLOW)
            elif action == "examine_link":
                recorder.look("s", path, False)
            elif action == "open":
                self._open(recorder, path, args[flags_at])
            elif action == "open2":
                self._open(recorder, path, int.from_bytes(self._read(pid, args[flags_at], 8), sys.byteorder))
            elif action == "execute":
                recorder.execute(pid, path)
                if any(word in path.rpartition("/")[2] for word in _COMPILERS) and self._is_native(
                    pid, args[where + 1]
                ):
                    recorder.native()
            elif action == "move":
                self._moved(recorder)
                recorder.look("s", path, True)
            elif action in ("rename", "link"):
                second = self._absolute(
                    pid, args, NONE if at == NONE else 2, self._string(pid, args[1 if at == NONE else 3])
                )
                getattr(recorder, action)(path, second)
            else:
                getattr(recorder, action)(path)
        except PermissionError:
            recorder.troubles.add("sealed")
        except (FileNotFoundError, ProcessLookupError):
            pass  # a bad descriptor, or the process was killed: the call does nothing
        return False

    def _moved(self, recorder: Recorder) -> None:
        """From now on a relative path means what its process's folder makes it mean."""
        self._cwd = None
        recorder.repeated.clear()

    def _without_path(self, pid: int, action: str, descriptor: int, recorder: Recorder) -> None:
        if action == "move":
            self._moved(recorder)
        elif action == "cores":
            self.leash.let_go()
        elif action == "debug":
            recorder.troubles.add("debugger")
        elif pid not in recorder.muted:
            recorder.listed(pid, os.readlink(f"/proc/{pid}/fd/{descriptor & 0xFFFFFFFF}"))

    @staticmethod
    def _open(recorder: Recorder, path: str, flags: int) -> None:
        follow = not flags & os.O_NOFOLLOW
        if flags & (_O_PATH | os.O_DIRECTORY):
            recorder.look("s", path, follow)
            if not os.access(path, os.R_OK) and os.path.isdir(path):  # refused, so no listing will follow
                recorder.listed(0, os.path.realpath(path))
        elif flags & _WRITING:
            recorder.asked = None
            recorder.write(path, flags)
        else:
            recorder.look("r", path, follow)

    def _read(self, pid: int, address: int, size: int) -> bytes:
        self._there[0], self._there[1] = address, size
        count = libc.process_vm_readv(pid, self._here, 1, self._there, 1, 0)
        if count < 0 and ctypes.get_errno() == 1:
            raise PermissionError
        return self._text[: max(count, 0)]  # type: ignore[return-value]

    def _is_native(self, pid: int, argv: int) -> bool:
        while address := int.from_bytes(self._read(pid, argv, 8), sys.byteorder):
            if "=native" in self._string(pid, address):
                return True
            argv += 8
        return False

    def _string(self, pid: int, address: int) -> str:
        data = b""
        while True:
            # A read must not cross into the next page, which may not be mapped.
            piece = self._read(pid, address, min(4096 - (address & 4095), _SHORT))
            text, end, _ = piece.partition(b"\0")
            data += text
            if end:
                break
            if not piece or len(data) > 4096:
                return ""
            address += len(piece)
        return data.decode(_ENCODING, "surrogateescape")

    def _absolute(self, pid: int, args: tuple[int, ...], at: int, path: str) -> str:
        """Return the absolute path that a call names, or nothing if the call will fail on it."""
        if path.startswith(_OWN_CWD):
            return os.readlink(f"/proc/{pid}/cwd") + path[len(_OWN_CWD) - 1 :]
        if not path or path[0] == "/":
            return path
        if at == NONE or args[at] & 0xFFFFFFFF == _AT_FDCWD:
            return f"{self._cwd or os.readlink(f'/proc/{pid}/cwd')}/{path}"
        return f"{os.readlink(f'/proc/{pid}/fd/{args[at] & 0xFFFFFFFF}')}/{path}"


def _exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _leads(pid: int) -> bool:
    """Tell a process from a thread, so that each process is asked to stop just once."""
    with open(f"/proc/{pid}/status", "rb") as status:
        return b"\nTgid:\t%d\n" % pid in status.read()


def refusal() -> str:
    """Trace a child that examines one path. Return why that failed, or nothing if it worked."""
    if not ARCH or sys.platform != "linux":
        return f"there is no tracer for {sys.platform} on {os.uname().machine}"
    gate, opener = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            os.close(opener)
            if os.read(gate, 1):
                syscalls.install_filter()
                os.access("/canary", os.F_OK)
        finally:
            os._exit(0)
    tracer, reason = Tracer(), "seccomp is refused, or system calls cannot be seen"
    try:
        seize(pid)
        os.write(opener, b"!")
    except OSError as error:
        reason = str(error.strerror)
    os.close(opener)
    os.close(gate)
    while (status := os.waitpid(pid, 0)[1]) & 0xFF == 0x7F:
        if status == _SECCOMP_STOP and libc.ptrace(_GET_SYSCALL_INFO, pid, 88, tracer._info) > 0:
            _, number, *args = _INFO.unpack_from(tracer._info)
            with contextlib.suppress(OSError):
                if tracer._string(pid, args[TABLE[number][2]]) == "/canary":
                    reason = ""
        libc.ptrace(_CONT, pid, None, None)
    return reason
