"""A *state* says what is at a path, in a short text that is cheap to store and compare.

A file's state is its digest, then "x" if it is executable, then "p" if only its owner may read it. The other states are
the constants below, a link's target, or the size and time of a file that the setting `by_mtime` covers.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

MISSING = "-"
FOLDER = "d"
SPECIAL = "s"  # A pipe, a socket or a device.
UNREADABLE = "u"
UNKNOWN = "?"  # It equals nothing that can be found on a disk.
EMPTY_FILE = "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"

_LINK, _BY_TIME, _TREE = "l:", "t:", "d:"


def of_file(digest: str, mode: int) -> str:
    state = digest + "x" if mode & 0o100 else digest
    return state if mode & 0o044 else state + "p"


def is_file(state: str) -> bool:
    return len(state) >= 64 and state[1] != ":"


def digest_in(state: str) -> str:
    return state[:64]


def is_executable(state: str) -> bool:
    return is_file(state) and state[64:65] == "x"


def is_private(state: str) -> bool:
    return is_file(state) and state[-1] == "p"


def usual_mode(state: str) -> int:
    """Return the permissions of a file or folder with this state, unless its entry gives others."""
    mode = 0o755 if state == FOLDER or is_executable(state) else 0o644
    return mode & 0o700 if is_private(state) else mode


def of_link(target: str) -> str:
    return _LINK + target


def is_link(state: str) -> bool:
    return state[:2] == _LINK


def link_target(state: str) -> str:
    return state[2:]


def by_time(size: int, mtime: int) -> str:
    return f"{_BY_TIME}{size}:{mtime}"


def is_by_time(state: str) -> bool:
    return state[:2] == _BY_TIME


def of_tree(digest: str) -> str:
    """Return the state of a declared input folder, from the digest of the set of its files."""
    return _TREE + digest


def trees_among(found: "Iterable[str]") -> list[str]:
    """Return that digest for each of these states that has one."""
    return [state[2:] for state in found if state[:2] == _TREE]


def tree_in(state: str) -> str:
    """Return that digest; or nothing, for any other state."""
    return state[2:] if state[:2] == _TREE else ""
