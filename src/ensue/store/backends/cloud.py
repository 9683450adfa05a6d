"""A shared cache in S3, Google Cloud Storage or Azure. Credentials come from each cloud's usual variables."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, cast

import obstore
from obstore import exceptions
from obstore.store import from_url

from ensue.store.backends import ANY, PIECE, Found, Upload

_PART, _PARTS = 5 << 20, 9_000  # S3 takes at most 10,000 parts, none smaller than this


class Cloud:
    def __init__(self, address: str, timeout: float) -> None:
        self._store = from_url(
            address,
            client_options={
                "allow_http": True,  # only an endpoint that the user names can be plain HTTP
                "timeout": timedelta(days=1),  # The default allows a whole transfer 30 s. The pool ends stalls.
            },
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=timeout)},
        )

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Found | None]:
        try:
            result = obstore.get(self._store, name)
        except FileNotFoundError:
            yield None
        else:
            version = {"e_tag": result.meta["e_tag"], "version": result.meta["version"]}
            yield Found(map(bytes, result.stream(PIECE)), {name: one for name, one in version.items() if one} or ANY)

    def has(self, name: str) -> bool:
        try:
            obstore.head(self._store, name)
        except FileNotFoundError:
            return False
        return True

    def put(self, name: str, upload: Upload, expected: object) -> bool:
        mode: Any = "overwrite" if expected is ANY else expected or "create"
        part = max(_PART, upload.size // _PARTS)
        try:
            obstore.put(self._store, name, cast(Any, upload), mode=mode, chunk_size=part, max_concurrency=3)
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            return False
        return True

    def close(self, patience: float) -> None:
        """Connections end with the store."""
