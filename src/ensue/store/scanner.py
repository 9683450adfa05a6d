"""Looks for secrets, and for the project's path, in what a task has made."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator

from ensue import paths
from ensue.fingerprint.files import chunks
from ensue.records import Spans
from ensue.secret_forms import forms_of
from ensue.store import signs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.store.unpacking import Finding


class Scanner:
    """`scan` and `scanned` search bytes as they are. The `unpack_` methods search what is compressed in them."""

    def __init__(self, root: str, secrets: list[str]) -> None:
        self._places = [os.fsencode(folder) for folder in (root, paths.source_folder(root)) if folder]
        self.secrets = secrets
        self._forms = forms_of(tuple(secrets))
        self.found_root = self.found_secret = False

    def scan(self, data: bytes) -> None:
        for place in self._places:
            if place in data:
                self.found_root = True
        if self.secrets and not self.found_secret and self._forms.found_in(data):
            self.found_secret = True

    def scanned(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        tail, overlap = b"", max(self._forms.reach, *map(len, self._places))
        for data in pieces:
            if tail:
                self.scan(tail + data[:overlap])
            self.scan(data)
            tail = data[-overlap:]
            yield data

    def scan_file(self, path: str) -> bool:
        """Search a file in both ways, and tell whether all of it could be read."""
        for _ in self.scanned(chunks(path)):
            if self.found_secret:
                break
        return self.unpack_file(path)

    def unpack_file(self, path: str) -> bool:
        """Tell whether all that is packed in a file could be read."""
        if not self.secrets or self.found_secret:
            return True
        with open(path, "rb", buffering=0) as file:
            head, size = file.read(signs.HEAD), os.fstat(file.fileno()).st_size
        if not signs.is_packed(head):
            return True
        from ensue.store import unpacking

        return self._note(unpacking.search_file(path, head, size, self._forms))

    def unpack_value(self, stored: str | bytes) -> bool:
        """Do the same for a value, given its file or its bytes."""
        if not self.secrets or self.found_secret:
            return True
        if isinstance(stored, bytes) and not any(sign in stored for sign in signs.INSIDE_ARCHIVES):
            return True
        from ensue.store import unpacking
        from ensue.values.stored import parts_without_arrays

        return self._note(unpacking.search_parts(parts_without_arrays(stored), self._forms))

    def unpack_bytes(self, data: bytes) -> bool:
        """Do the same for what a command has printed."""
        if not self.secrets or not signs.is_packed(data):
            return True
        from ensue.store import unpacking

        return self._note(unpacking.search_parts([memoryview(data)], self._forms))

    def _note(self, finding: Finding) -> bool:
        self.found_secret |= finding is finding.SECRET
        return finding is not finding.UNREADABLE

    def spans_in(self, path: str) -> Spans:
        """Return where a file holds secrets. One that may hold them in packed form has an empty span."""
        import re

        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # An empty file cannot be mapped.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                found = [(0, 0)] if signs.is_packed(data[: signs.HEAD]) else []
                for form in self._forms_in(path):
                    matches = re.finditer(self._forms.pattern([form]), data)
                    found += [(match.start(), match.end() - match.start()) for match in matches]
                return tuple(found)
        return ()

    def _forms_in(self, path: str) -> set[bytes]:
        found: set[bytes] = set()
        tail = b""
        for data in chunks(path):
            found.update(self._forms.found_in(tail + data))
            tail = data[-self._forms.reach :]
        return found
