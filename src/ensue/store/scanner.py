"""Looks for secrets, and for the project's path, in what a task has made."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator

from ensue import paths
from ensue.fingerprint.files import chunks
from ensue.records import Spans
from ensue.secret_forms import Sought, forms_of, with_seams
from ensue.store import signs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.store.unpacking import Finding


def places_of(root: str) -> tuple[str, ...]:
    """Return the folders whose paths tie a result to the project's place."""
    source = paths.source_folder(root)
    return (root, source) if source else (root,)


class Scanner:
    """The `scan` methods search bytes as they are. The `unpack_` methods search what is compressed for secrets.

    The search for the project's path in what is compressed is left to `packed_place`.
    """

    def __init__(self, root: str, secrets: list[str], peels: bool = False) -> None:
        """With `peels`, a secret is also found below several encodings."""
        self._places = [os.fsencode(folder) for folder in places_of(root)]
        self.secrets = secrets
        self._forms = forms_of(tuple(secrets))
        self._sought: Sought = self._forms
        if peels:
            from ensue.store.peeling import Peeling

            self._sought = Peeling(self._forms)
        self.found_root = self.found_secret = self.found_packed = False

    def scan(self, data: bytes) -> None:
        for place in self._places:
            if place in data:
                self.found_root = True
        if self.secrets and not self.found_secret and self._sought.found_in(data):
            self.found_secret = True

    def scanned(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for seam, data in with_seams(pieces, max(self._sought.reach, *map(len, self._places))):
            self.scan(seam)
            self.scan(data)
            yield data

    def scanned_file(self, path: str) -> Iterator[bytes]:
        for number, data in enumerate(self.scanned(chunks(path))):
            if number == 0:
                self.scan_head(path, data)
            yield data

    def scan_head(self, path: str, head: bytes) -> None:
        self.found_packed = self.found_packed or signs.is_packed_file(path, head)

    def scan_value(self, data: bytes) -> None:
        self.scan(data)
        self.found_packed = self.found_packed or signs.are_inside(data)

    def scan_file(self, path: str) -> bool:
        """Search a file in both ways, and tell whether all of it could be read."""
        for _ in self.scanned(chunks(path)):
            if self.found_secret:
                break
        return self.unpack_file(path)

    def unpack_file(self, path: str) -> bool:
        """Tell whether all that is packed in a file could be read."""
        if not self.secrets or self.found_secret or not _is_packed(path):
            return True
        from ensue.store import unpacking

        return self._note(unpacking.search_file(path, self._sought))

    def unpack_value(self, stored: str | bytes) -> bool:
        """Do the same for a value, given its file or its bytes."""
        if not self.secrets or self.found_secret or (isinstance(stored, bytes) and not signs.are_inside(stored)):
            return True
        from ensue.store import unpacking

        return self._note(unpacking.search_value(stored, self._sought))

    def unpack_bytes(self, data: bytes) -> bool:
        """Do the same for what a command has printed."""
        if not self.secrets or not signs.is_packed(data):
            return True
        from ensue.store import unpacking

        return self._note(unpacking.search_parts([memoryview(data)], self._sought))

    def _note(self, finding: Finding) -> bool:
        self.found_secret |= finding is finding.FOUND
        return finding is not finding.UNREADABLE

    def spans_in(self, path: str) -> Spans:
        """Return where a file holds secrets. One that may hold them packed or in layers has an empty span."""
        import re

        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # An empty file cannot be mapped.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                found = [(0, 0)] if _is_packed(path) else []
                windows = (window for piece in with_seams(chunks(path), self._forms.reach) for window in piece)
                for form in {form for window in windows for form in self._forms.found_in(window)}:
                    matches = re.finditer(self._forms.pattern([form]), data)
                    found += [(match.start(), match.end() - match.start()) for match in matches]
                if not found and self._sought is not self._forms:
                    found = [(0, 0)] if any(map(self._sought.found_in, chunks(path))) else []
                return tuple(found)
        return ()


def _is_packed(path: str) -> bool:
    with open(path, "rb", buffering=0) as file:
        return signs.is_packed_file(path, file.read(signs.HEAD))
