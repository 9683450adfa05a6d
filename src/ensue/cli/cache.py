"""`ensue cache`: looks after the local cache."""

from __future__ import annotations

import argparse
import json
import os

from ensue import paths, settings
from ensue.errors import EnsueError
from ensue.store import eviction
from ensue.store.local import Store
from ensue.store.sizes import readable


def size(text: str) -> int:
    try:
        return settings.size(text)
    except ValueError as wanted:
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="ensue cache", description="Look after the local cache.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("info", help="say where it is and what it holds").add_argument("--json", action="store_true")
    trim = verbs.add_parser("trim", help="remove what was used least recently, until it fits its limit")
    trim.add_argument("--size", type=size, help="trim to this size instead, such as 2G; 0 empties it")
    verbs.add_parser("check", help="read everything, and remove what is damaged")
    options = parser.parse_args(argv)
    chosen = settings.load(paths.find_root(os.getcwd()))
    store = Store(chosen.cache_dir, chosen.cache_size)
    try:
        if options.verb == "info":
            _info(store, chosen.cache_dir, options.json)
        elif options.verb == "trim":
            store.limit = store.limit if options.size is None else options.size
            removed = eviction.trim(store)
            print(
                f"Removed {removed.files} files, {readable(removed.size)}; {readable(eviction.estimate(store))} left."
            )
        else:
            count, damaged = eviction.check(store)
            for path in damaged:
                print(f"damaged: {path}")
            print(f"Checked {count} files; " + (f"removed the damage in {len(damaged)}." if damaged else "all sound."))
    except OSError as error:
        raise EnsueError(
            f"the cache in {chosen.cache_dir} cannot be used ({error}); mend that, or set ENSUE_CACHE_DIR"
        ) from None
    return 0


def _info(store: Store, folder: str, as_json: bool) -> None:
    blobs, keys = (eviction.tally(eviction.listed(store, area)) for area in ("blobs", "keys"))
    total = blobs.size + keys.size
    if as_json:
        facts = {"folder": folder, "size": total, "limit": store.limit, "keys": keys.files, "files": blobs.files}
        print(json.dumps(facts))
    else:
        print(f"folder  {folder}\nsize    {readable(total)} of {readable(store.limit)}")
        print(f"keys    {keys.files}\nfiles   {blobs.files}")
