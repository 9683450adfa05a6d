"""Turns the registers of a stopped system call into a request, by reading the memory that they point to."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ensue.trace.calltable import AT_FDCWD, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, CALLS, Action, Call
from ensue.trace.syscalls import blocking_libc, libc

Registers = tuple[int, ...]  # the call's number, then its six arguments

PIECE = 256  # Nearly every path is shorter, so one read is enough.
_PAGE = 4096
_POINTER = struct.Struct("P")
_MOST_OPEN = 64
_ENCODING = sys.getfilesystemencoding()
_COMPILERS = ("cc", "++", "clang", "fortran", "rustc", "zig", "icx", "icpx", "ifx", "llc", "julia", "swift")
_ON_DESCRIPTORS = ("execute", "link", "touch", "chmod", "list")
_AF_UNIX = 1
_MS_BIND = 0x1000
_RESOLVE_IN_ROOT = 0x10
_NEW_LISTENER = 8
_FSCONFIG_SET_STRING = 1
O_PATH = 0o10000000
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Name(NamedTuple):
    """A path as the task gave it."""

    folder: int  # the descriptor at which a relative path starts, or AT_FDCWD
    text: str  # empty for the descriptor itself
    confined: bool = False  # the folder also serves as the root


class Request(NamedTuple):
    """What a call asks for, in the task's own terms."""

    action: Action
    name: Name | None = None
    follow: bool = True
    flags: int = 0
    target: Name | None = None  # of a rename or link
    native: bool = False  # a compiler is told to build for this very processor
    file_system: str = ""  # the type and the options of a mount
    options: str = ""


class Reader:
    """Reads another process's memory."""

    def __init__(self, may_block: bool = False) -> None:
        """With `may_block`, other threads run during a read: a page may have to come from the task's FUSE server."""
        self._read = (blocking_libc if may_block else libc).process_vm_readv
        self._buffer = ctypes.create_string_buffer(PIECE)
        self._here = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), PIECE)
        self._there = (ctypes.c_size_t * 2)()
        self._files: dict[int, int] = {}  # thread -> a descriptor of its /proc/PID/mem

    def short_text(self, pid: int, address: int) -> bytes | None:
        """Return the start of a string, or None if the quick way fails. It is whole if it is shorter than PIECE.

        This reads through a descriptor that stays open, so call `forget` when the thread ends or runs another program.
        """
        try:
            descriptor = self._files.get(pid) or self._open(pid)
            data = os.pread(descriptor, PIECE, address)
        except (OSError, OverflowError):
            return None
        if len(data) == PIECE:
            return data.partition(b"\0")[0]
        if not data:  # Another thread has run a program, and has taken over this id.
            self.forget(pid)
        return None

    def _open(self, pid: int) -> int:
        if len(self._files) >= _MOST_OPEN:
            self.forget_all()
        self._files[pid] = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        return self._files[pid]

    def forget(self, pid: int) -> None:
        if pid in self._files:
            os.close(self._files.pop(pid))

    def forget_all(self) -> None:
        for pid in list(self._files):
            self.forget(pid)

    def data(self, pid: int, address: int, size: int) -> bytes:
        """Return up to PIECE bytes, or fewer where the memory is not mapped."""
        self._there[0], self._there[1] = address, min(size, PIECE)
        count = self._read(pid, self._here, 1, self._there, 1, 0)
        if count < 0 and ctypes.get_errno() == errno.EPERM:
            raise PermissionError(errno.EPERM, "the process does not let its memory be read")
        return self._buffer.raw[: max(count, 0)]

    def text(self, pid: int, address: int) -> str:
        """Return a string, or nothing if the kernel would refuse it too."""
        data = b""
        while address and len(data) <= _PAGE:
            # A read must not cross into the next page, which may not be mapped.
            piece = self.data(pid, address, _PAGE - address % _PAGE)
            text, end, _ = piece.partition(b"\0")
            data += text
            if end:
                return data.decode(_ENCODING, "surrogateescape")
            if not piece:
                break
            address += len(piece)
        return ""

    def texts(self, pid: int, address: int) -> Iterator[str]:
        """Yield the strings of an array that ends in a null pointer, as a program's arguments do."""
        while len(piece := self.data(pid, address, _PAGE - address % _PAGE)) >= _POINTER.size:
            for (pointer,) in _POINTER.iter_unpack(piece[: len(piece) - len(piece) % _POINTER.size]):
                if not pointer:
                    return
                yield self.text(pid, pointer)
                address += _POINTER.size


def decode(reader: Reader, pid: int, registers: Registers, known_path: bytes | None = None) -> Request | None:
    """Return what a call asks for, or None if it reaches no file. `known_path` is a result of `short_text`."""
    call = CALLS[registers[0]]
    if call.action == "execute":
        reader.forget(pid)
    if call.action in ("bind", "mount", "fsopen", "fsconfig", "seccomp"):
        return _decode_special(reader, pid, call, registers)
    if not call.path and not call.folder:
        return Request(call.action)
    if known_path is not None and len(known_path) < PIECE:
        text = known_path.decode(_ENCODING, "surrogateescape")
    else:
        text = reader.text(pid, registers[call.path]) if call.path else ""
    name = Name(_folder(registers, call.folder), text)
    if not text and call.action in ("chdir", "enter"):
        return Request(call.action)
    if not text and (name.folder == AT_FDCWD or call.action not in _ON_DESCRIPTORS):
        return None  # The call fails, or examines a descriptor whose open was seen.
    flags = registers[call.flags] & 0xFFFFFFFF if call.flags else 0
    if call.action in ("open", "open2", "create"):
        return _decode_open(reader, pid, call, registers, name)
    follow = not text or _follows(call, flags)
    if call.target:
        target = Name(_folder(registers, call.target_folder), reader.text(pid, registers[call.target]))
        return Request(call.action, name, follow, flags, target) if target.text else None
    if call.action == "execute":
        return Request("execute", name, follow, native=_is_native(reader, pid, text, registers[call.path + 1]))
    return Request(call.action, name, follow, flags)


def _folder(registers: Registers, place: int) -> int:
    return registers[place] & 0xFFFFFFFF if place else AT_FDCWD


def _follows(call: Call, flags: int) -> bool:
    if call.follow == "unless AT_SYMLINK_NOFOLLOW":
        return not flags & AT_SYMLINK_NOFOLLOW
    if call.follow == "if AT_SYMLINK_FOLLOW":
        return bool(flags & AT_SYMLINK_FOLLOW)
    return call.follow == "always"


def _decode_open(reader: Reader, pid: int, call: Call, registers: Registers, name: Name) -> Request | None:
    if call.action == "create":
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    elif call.action == "open":
        flags = registers[call.flags] & 0xFFFFFFFF
    else:
        how = reader.data(pid, registers[call.flags], 24)
        if len(how) < 24:
            return None
        flags, _, resolve = struct.unpack("3Q", how)
        name = name._replace(confined=bool(resolve & _RESOLVE_IN_ROOT))
    exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    return Request("open", name, not (flags & os.O_NOFOLLOW or exclusive), flags)


def _decode_special(reader: Reader, pid: int, call: Call, registers: Registers) -> Request | None:
    """Decode the calls whose arguments fit no pattern."""
    _, first, second, third, fourth, fifth, _ = registers
    if call.action == "bind":
        address = reader.data(pid, second, third & 0xFFFFFFFF)
        path = address[2:].partition(b"\0")[0]  # The name of an abstract socket starts with NUL, and is no file.
        if path and int.from_bytes(address[:2], sys.byteorder) == _AF_UNIX:
            return Request("make", Name(AT_FDCWD, os.fsdecode(path)), follow=False)
        return None
    if call.action == "seccomp":  # libseccomp tests for the flag with no program.
        return Request("debug") if second & _NEW_LISTENER and third else None
    if call.action == "fsopen":
        return Request("mount", file_system=reader.text(pid, first))
    if call.action == "fsconfig":
        if second != _FSCONFIG_SET_STRING:
            return None
        return Request("mount", options=f"{reader.text(pid, third)}={reader.text(pid, fourth)}")
    if fourth & _MS_BIND:
        source = reader.text(pid, first)
        return Request("enter", Name(AT_FDCWD, source) if source else None)
    return Request("mount", file_system=reader.text(pid, third), options=reader.text(pid, fifth))


def _is_native(reader: Reader, pid: int, program: str, argv: int) -> bool:
    name = program.rpartition("/")[2]
    if not any(word in name for word in _COMPILERS):
        return False
    return any("=native" in word for word in reader.texts(pid, argv))
