"""Has the kernel vouch that a file has not changed. Silence proves that only under conditions, which are all met here.

- The file itself is watched, not its folder, which hears nothing of a write through another hard link.
- A write through a memory map sends no event. So merely opening a file ends its watch, and none begins while anyone
  has the file open for writing, which a lease reveals.
- The file system is one on which every write goes through this kernel.
- A lost event or a change of mounts ends every watch.

What a path leads to is not this module's concern: files are known by their signatures.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import errno
import fcntl
import os
import select
import stat as modes
import struct
import sys
from collections.abc import Callable

from ensue.fingerprint.signature import of_stat

_MODIFY, _ATTRIB, _OPEN, _DELETE_SELF, _MOVE_SELF, _OVERFLOW, _ONCE = 2, 4, 0x20, 0x400, 0x800, 0x4000, 1 << 31
_WANTED = _MODIFY | _ATTRIB | _OPEN | _DELETE_SELF | _MOVE_SELF | _ONCE
_EVENT = struct.Struct("iI8x")  # events on files carry no name
_OVERLAY = 0x794C7630
_LOCAL = {
    0xEF53,
    0x58465342,
    0x9123683E,
    0xF2F52010,
    0x2FC12FC1,
    0x01021994,
    _OVERLAY,
}  # ext, XFS, Btrfs, F2FS, ZFS, tmpfs
_SHARE = 7 / 8  # of the user's watches; editors need some too
_NONE_LEFT = "the system has no file watches left, so the other files are polled; raise fs.inotify.max_user_watches"

_libc = ctypes.CDLL(None, use_errno=True)


class Watches:
    def __init__(self, say: Callable[[str], None], most: int | None = None) -> None:
        self.alive: set[int] = set()  # the signatures of the files that were unchanged at the last `drain`
        self.ended: set[int] = set()  # those that have left it; the reader clears this
        self._say = say
        self._said: set[str] = set()
        self._signatures: dict[int, int] = {}  # by watch
        self._unconfirmed: dict[int, tuple[int, int]] = {}  # signature -> its watch; its inode, if on an overlay
        self._refused: set[int] = set()
        self._kinds: dict[int, int] = {}  # of file system, by device
        self._most = 0
        self.descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        if self.descriptor < 0:
            self._notice("the system offers no file watches, so files are polled")
            return
        self._mounts = select.poll()
        self._mounts.register(os.open("/proc/self/mounts", os.O_RDONLY), select.POLLPRI)
        with open("/proc/sys/fs/inotify/max_user_watches") as limit:
            self._most = int(int(limit.read()) * _SHARE) if most is None else most

    def _notice(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)

    def is_full(self) -> bool:
        full = len(self._signatures) >= self._most
        if full and self.descriptor >= 0:
            self._notice(_NONE_LEFT)
        return full

    def wants(self, signature: int) -> bool:
        return not (signature in self.alive or signature in self._unconfirmed or signature in self._refused)

    def add(self, path: str) -> None:
        """Begin to watch a file, if that can be relied on. It counts as alive after `confirm`."""
        if self.is_full():
            return
        try:
            stat = os.lstat(path)
        except OSError:
            return
        try:
            if modes.S_ISREG(stat.st_mode) and self._is_local(path, stat.st_dev):
                return self._watch(path, stat.st_dev)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self._give_way()
        if len(self._refused) > 1 << 20:
            self._refused.clear()
        self._refused.add(of_stat(stat))

    def _is_local(self, path: str, device: int) -> bool:
        if device not in self._kinds:
            _libc.statfs(os.fsencode(path), facts := (ctypes.c_ulong * 32)())
            self._kinds[device] = facts[0] & 0xFFFFFFFF
        if self._kinds[device] not in _LOCAL and path[0] != "/":
            self._notice("files on this kind of disk can change unannounced, so they are polled")
        return self._kinds[device] in _LOCAL

    def _watch(self, path: str, device: int) -> None:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        watch = -1
        try:
            watch = _libc.inotify_add_watch(self.descriptor, b"/proc/self/fd/%d" % file, ctypes.c_uint32(_WANTED))
            if watch < 0:
                raise OSError(ctypes.get_errno(), "")
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # for a lease that is broken; the usual signal would kill
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)  # refused while there is a writer
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            stat = os.fstat(file)
        except OSError:
            _libc.inotify_rm_watch(self.descriptor, watch)
            raise
        finally:
            os.close(file)
        self._signatures[watch] = signature = of_stat(stat)
        self._unconfirmed[signature] = watch, stat.st_ino * (self._kinds[device] == _OVERLAY)

    def _give_way(self) -> None:
        """Other programs hold the rest of the user's watches, so leave them some room."""
        self._notice(_NONE_LEFT)
        self._most = int(len(self._signatures) * _SHARE)
        for watch in list(self._signatures)[self._most :]:
            _libc.inotify_rm_watch(self.descriptor, watch)
            self._end(watch)

    def confirm(self) -> None:
        """On an overlay, a map refers to the file underneath and does not stop a lease, so such maps are sought."""
        mapped = _shared_maps() if any(inode for _, inode in self._unconfirmed.values()) else set()
        for signature, (watch, inode) in self._unconfirmed.items():
            if inode and inode in mapped:
                self._refused.add(signature)
            elif watch in self._signatures:
                self.alive.add(signature)
        self._unconfirmed.clear()

    def _end(self, watch: int) -> None:
        if (signature := self._signatures.pop(watch, None)) in self.alive:
            self.alive.remove(signature)
            self.ended.add(signature)

    def drain(self) -> None:
        """The kernel queues an event before the call that caused it returns, so this hears of every finished edit."""
        if self.descriptor < 0:
            return
        lost = bool(self._mounts.poll(0))
        with contextlib.suppress(BlockingIOError):
            while True:
                for watch, mask in _EVENT.iter_unpack(os.read(self.descriptor, 1 << 16)):
                    lost |= bool(mask & _OVERFLOW)
                    self._end(watch)
        if lost:
            self.ended |= self.alive
            for known in (self.alive, self._signatures, self._kinds, self._refused):
                known.clear()


def _shared_maps() -> set[int]:
    """Return the inodes that some process has mapped in such a way that it could write to them."""
    found = set()
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{process}/maps", "rb") as maps:
            found.update([int(line.split()[4]) for line in maps if b"s " in line])
    return found
