"""The response file of an edge that runs untraced. Where a task writes one, its guard does the same."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ensue.project.removal import Remover


def write(path: str, content: str, warn: Callable[[str], None]) -> None:
    """Anything else that lies at the path may be the user's, and is rescued."""
    if os.path.lexists(path) and not _holds(path, content):
        remover = _remover()
        remover.rescue(path)
        warn(f"{path} was in the way of a response file: rescued to {os.path.abspath(remover.take_moves()[0].target)}")
    with open(path, "wb") as file:
        file.write(os.fsencode(content))


def remove(path: str, content: str) -> None:
    if _holds(path, content):
        _remover().remove_derived(path)


def _holds(path: str, content: str) -> bool:
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    wanted = os.fsencode(content)
    with open(path, "rb") as file:
        return file.read(len(wanted) + 1) == wanted


def _remover() -> Remover:
    from ensue import settings
    from ensue.fingerprint.files import Files
    from ensue.project.removal import Remover
    from ensue.store.local import Store

    found = settings.load(os.getcwd())
    return Remover(Store(found.cache_dir, found.cache_size), Files(), "response-files", lambda _: False)
