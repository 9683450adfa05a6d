"""`ensue cache`: looks after the local cache."""

from __future__ import annotations

import argparse
import json
import os

from ensue import paths, settings
from ensue.errors import EnsueError
from ensue.project import trash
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
    root = paths.find_root(os.getcwd())
    chosen = settings.load(root)
    store = Store(chosen.cache_dir, chosen.cache_size)
    try:
        if options.verb == "info":
            _info(store, chosen, root, options.json)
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


def _info(store: Store, chosen: settings.Settings, root: str | None, as_json: bool) -> None:
    blobs, keys = (eviction.tally(eviction.listed(store, area)) for area in ("blobs", "keys"))
    total = blobs.size + keys.size
    facts = {"folder": chosen.cache_dir, "size": total, "limit": store.limit, "keys": keys.files, "files": blobs.files}
    lines = [f"folder  {chosen.cache_dir}", f"size    {readable(total)} of {readable(store.limit)}"]
    lines += [f"keys    {keys.files}", f"files   {blobs.files}"]
    if root:
        os.chdir(root)
        trashed = sum(batch.size for batch in trash.batches())
        facts |= {"trash": trashed, "trash_limit": chosen.trash_size}
        lines.append(f"trash   {readable(trashed)} of {readable(chosen.trash_size)}, in {root}/{trash.TRASH}")
    print(json.dumps(facts) if as_json else "\n".join(lines))
