"""Looks for the project's path inside the compressed files and the value of a result.

Unpacking is slow, and most results are never wanted at another path. So a result that may hold something compressed is
tied to its place at first, and is searched only when another checkout asks for it or it is pushed.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from ensue.fingerprint import states
from ensue.records import Entry
from ensue.secret_forms import Forms
from ensue.store import signs, unpacking
from ensue.store.local import Store
from ensue.store.unpacking import Finding


def in_file(path: str, folders: Iterable[str]) -> Finding:
    return unpacking.search_file(path, _forms(folders))


def in_value(stored: str | bytes, folders: Iterable[str]) -> Finding:
    return unpacking.search_value(stored, _forms(folders))


def _forms(folders: Iterable[str]) -> Forms:
    return Forms(exact=tuple(map(os.fsencode, folders)))


def searched(store: Store, key: str, entry: Entry) -> Entry:
    """Return an entry of the local cache, without its place if nothing in it holds that. The cache keeps the answer."""
    with contextlib.suppress(OSError):  # If a file is lost, the entry stays tied to its place.
        is_clear = all(finding is Finding.NOTHING for finding in _findings(store, entry))
        entry = entry._replace(place="" if is_clear else entry.place, unsought_places=())
        store.add(key, entry)
    return entry


def _findings(store: Store, entry: Entry) -> Iterator[Finding]:
    stored = [state for path, state in entry.outputs.items() if path not in entry.temporary]
    for digest in {states.digest_in(state) for state in stored if states.is_file(state)}:
        if digest in entry.inline:
            if not signs.may_be_packed(entry.inline[digest]):
                continue
            store.put([entry.inline[digest]])  # Some formats can be read only from a file.
        yield in_file(store.blob_path(digest), entry.unsought_places)
    if entry.value:
        yield in_value(entry.value.data or store.blob_path(entry.value.blob), entry.unsought_places)
