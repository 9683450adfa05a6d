"""A shared cache in S3, Google Cloud Storage or Azure. Credentials come from each cloud's usual variables."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, cast

import obstore
from obstore import exceptions
from obstore.store import from_url

from ensue.store.backends.base import ABSENT, PIECE, Download, Upload, Version
from ensue.store.errors import ConditionRefused

# S3 takes at most 10,000 parts of an upload, and none but the last may be smaller than 5 MB.
_SMALLEST_PART = 5 << 20
_MOST_PARTS = 9_000
_PARTS_AT_ONCE = 3

# obstore gives the server's status and error code only within its message.
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")
_NO_CONDITIONS = re.compile("NotImplemented|501 Not Implemented|400 Bad Request")


class Cloud:
    """A bucket, or a prefix in one."""

    buffer_size = _PARTS_AT_ONCE * _SMALLEST_PART

    def __init__(self, address: str, timeout: float) -> None:
        self._store = from_url(
            address,
            client_options={
                "allow_http": True,  # Only an endpoint that the user names can be plain HTTP.
                "timeout": timedelta(days=1),  # The default allows a whole transfer 30 s. The watchdog ends stalls.
            },
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=timeout)},
        )

    @contextlib.contextmanager
    def get(self, name: str) -> Iterator[Download | None]:
        try:
            result = obstore.get(self._store, name)
        except FileNotFoundError as error:
            _check_bucket(error)
            yield None
        else:
            tag = result.meta["e_tag"]
            version = Version(tag, result.meta["version"]) if tag else None
            yield Download(map(bytes, result.stream(PIECE)), version)

    def has(self, name: str) -> bool:
        try:
            obstore.head(self._store, name)
        except FileNotFoundError:
            return False
        return True

    def put(self, name: str, upload: Upload, expected: Version | None) -> bool:
        part_size = max(_SMALLEST_PART, upload.size // _MOST_PARTS)
        try:
            obstore.put(
                self._store,
                name,
                cast(Any, upload),
                mode=_write_mode(expected),
                chunk_size=part_size,
                max_concurrency=_PARTS_AT_ONCE,
            )
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            return False
        except FileNotFoundError as error:
            _check_bucket(error)
            raise
        except (NotImplementedError, exceptions.BaseError) as error:
            if expected is not None and (isinstance(error, NotImplementedError) or _NO_CONDITIONS.search(str(error))):
                raise ConditionRefused from None
            raise
        return True

    def close(self, timeout: float) -> None:
        """Do nothing: the connections end with the store."""


def _write_mode(expected: Version | None) -> Any:
    if expected is None:
        return "overwrite"
    if expected == ABSENT:
        return "create"
    if expected.generation is None:
        return {"e_tag": expected.tag}
    return {"e_tag": expected.tag, "version": expected.generation}


def _check_bucket(error: FileNotFoundError) -> None:
    """Raise if it is the whole bucket that is missing, since that has the same status as a miss."""
    if _NO_BUCKET.search(str(error)):
        raise OSError("the bucket does not exist; create it, or correct its name in the setting remote") from None
