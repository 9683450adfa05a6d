"""How the parts of the server refuse a request."""

from __future__ import annotations


class Refused(Exception):
    """The request gets this status, with the message as its body."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def too_large(limit: int) -> Refused:
    return Refused(413, f"An entry may have at most {limit} bytes; see --max-entry.")
