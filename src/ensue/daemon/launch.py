"""Starts the resident process, detached from whoever asked for it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat as modes
import traceback
from collections.abc import Callable
from typing import NoReturn

from ensue import paths
from ensue.daemon import client
from ensue.errors import EnsueError
from ensue.execute.channel import close_all_but
from ensue.formats import frames

CRASH = f"{paths.STATE}/daemon.log"


def launch(serve: Callable[[socket.socket], None]) -> bool:
    """Serve the current folder from a new process, unless one does already. Its socket is ready on return."""
    root = os.getcwd()
    address = client.address(root)
    folder = _private_folder(os.path.dirname(address))
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # of two who start one at once, the second finds the first
        if running := client.connect(root):
            running.close()
            return False
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            os.chmod(address, 0o600)
            listener.listen()
            if not os.fork():
                _reside(listener, serve)
        return True
    finally:
        os.close(folder)


def _private_folder(path: str) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    stat = os.lstat(path)
    if not modes.S_ISDIR(stat.st_mode) or stat.st_uid != os.getuid() or stat.st_mode & 0o077:
        raise EnsueError(f"{path} is for the daemon's socket, but is not a folder that only you can open; remove it")
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _reside(listener: socket.socket, serve: Callable[[socket.socket], None]) -> NoReturn:
    try:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in (0, 1, 2):
            os.dup2(nothing, number)
        close_all_but([listener.fileno()])
        serve(listener)
    except Exception:
        frames.replace(CRASH, traceback.format_exc().encode(errors="backslashreplace"))
        os.unlink(listener.getsockname())
    finally:
        os._exit(0)
