"""Paths, dates, times, decimals and UUIDs as data."""

from __future__ import annotations

from ensue.values.kinds import exactly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ensue.values.primitives import Parts

_DAY = ("year", "month", "day")
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_FIELDS = {"date": _DAY, "time": _CLOCK, "datetime": _DAY + _CLOCK, "timedelta": ("days", "seconds", "microseconds")}
_TEXTS = {"PosixPath": "pathlib", "PurePosixPath": "pathlib", "PureWindowsPath": "pathlib"}
_TEXTS |= {"Decimal": "decimal", "UUID": "uuid"}


def split(value: Any) -> Parts | None:
    name = type(value).__name__
    if name in _TEXTS:
        return name, str(value)
    if name in _FIELDS:
        return name, *[getattr(value, field) for field in _FIELDS[name]]
    if name == "timezone":
        return name, *value.__getinitargs__()
    if name == "ZoneInfo" and value.key is not None:
        return name, value.key
    return None


def _from_text(name: str) -> Callable[[str], Any]:
    return lambda text: getattr(__import__(_TEXTS[name]), name)(exactly(str, text))


def _from_fields(name: str) -> Callable[..., Any]:
    return lambda *parts: getattr(__import__("datetime"), name)(**dict(zip(_FIELDS[name], parts, strict=True)))


def _timezone(*parts: Any) -> Any:
    from datetime import timezone

    return timezone(*parts)


def _zone(key: str) -> Any:
    from zoneinfo import ZoneInfo

    # Where the system lacks the zone, its folders become the name of a module below `tzdata`.
    if "." in exactly(str, key):
        raise ValueError(f"{key} is no time zone")
    return ZoneInfo(key)


JOINS: dict[str, Callable[..., Any]] = {
    **{name: _from_text(name) for name in _TEXTS},
    **{name: _from_fields(name) for name in _FIELDS},
    "timezone": _timezone,
    "ZoneInfo": _zone,
}
