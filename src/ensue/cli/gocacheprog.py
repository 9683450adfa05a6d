"""`ensue gocacheprog`: Go's build cache, kept in Ensue's. Go starts it for every command, so it imports little."""

from __future__ import annotations

import os
import sys

from ensue import settings
from ensue.errors import Mistake
from ensue.store.gocache import GoCache
from ensue.store.local import Store

USAGE = 'Go runs this itself, without arguments: export GOCACHEPROG="ensue gocacheprog"'


def main(argv: list[str]) -> int:
    if argv in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if argv or sys.stdin.isatty():
        raise Mistake(USAGE)
    # `go build` promises to trust nothing in a checkout, whose settings could name a program or where the token goes.
    chosen = settings.load(None)
    store = Store(chosen.cache_dir, chosen.cache_size, grain=60)
    try:
        cache = GoCache(chosen, store, sys.stdout.fileno(), _warn)
    except OSError as error:
        _warn(f"the cache in {chosen.cache_dir} cannot be written ({error.strerror}); nothing is kept this time")
        _serve_from_temporary_folder(chosen)
        return 0
    try:
        cache.serve(sys.stdin.buffer)
    except BrokenPipeError:
        return 1
    finally:
        if store.added:
            from ensue.store.eviction import keep_bounded

            keep_bounded(store)
        # Go waits for the pipe to close, and need not wait for Python to exit as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _serve_from_temporary_folder(chosen: settings.Settings) -> None:
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="ensue-go-") as folder:
        GoCache(chosen, Store(folder, chosen.cache_size), sys.stdout.fileno(), _warn).serve(sys.stdin.buffer)


def _warn(message: str) -> None:
    print(f"ensue: warning: {message}", file=sys.stderr)
