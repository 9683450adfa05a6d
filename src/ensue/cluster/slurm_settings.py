"""The table `[slurm]` of the settings."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from ensue import settings
from ensue.errors import Mistake, suggestion

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


class SlurmSettings(NamedTuple):
    queue: str = ""
    gpu_queue: str = ""
    account: str = ""
    walltime: str = ""
    cores: int = 1  # Of each job, like the next two, unless a task reserves more.
    memory: int = 2 << 30
    gpus: int = 0
    max_jobs: int = 10
    options: tuple[str, ...] = ()  # For sbatch.
    setup: tuple[str, ...] = ()  # Shell lines that each job runs first.
    host: str = ""  # The name or address by which the nodes reach this machine.


def seconds_in(time: str) -> int | None:
    """Read a time as SLURM writes it. Returns None for any other text, such as UNLIMITED."""
    found = _TIME.fullmatch(time)
    if not found:
        return None
    days, *parts = found.groups()
    numbers = [int(part) for part in parts if part is not None]
    starts_with_hours = days is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    return int(days or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def _word(value: object) -> str:
    if type(value) not in (str, int) or len(str(value).split()) != 1:
        raise ValueError("one word in quotes")
    return str(value).strip()


def _walltime(value: object) -> str:
    if seconds_in(str(value).strip()) is None:
        raise ValueError('minutes, or a time such as "04:00:00" or "2-00:00:00"')
    return str(value).strip()


def _at_least(least: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        if not str(value).strip().isdecimal() or int(str(value)) < least:
            raise ValueError(f"a whole number, at least {least}")
        return int(str(value))

    return read


def _memory(value: object) -> int:
    amount = settings.size(value)
    if amount < 100 << 20:  # SLURM's own flag counts in megabytes, so a bare number is probably meant that way.
        raise ValueError('a size of at least 100M, with its unit, such as "8G"')
    return amount


def _lines(value: object) -> tuple[str, ...]:
    lines = [value] if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ValueError("a list of texts")
    return tuple(line for text in lines for line in text.splitlines())


def _options(value: object) -> tuple[str, ...]:
    try:
        return tuple(word for line in _lines(value) for word in shlex.split(line))
    except ValueError:
        raise ValueError('a list of flags for sbatch, such as ["--qos=long"]') from None


_READERS: dict[str, Callable[[object], Any]] = {
    "queue": _word,
    "gpu_queue": _word,
    "account": _word,
    "walltime": _walltime,
    "cores": _at_least(1),
    "memory": _memory,
    "gpus": _at_least(0),
    "max_jobs": _at_least(1),
    "options": _options,
    "setup": _lines,
    "host": _word,
}
_SLURMS_NAMES = {"partition": "queue", "time": "walltime", "mem": "memory", "cpus": "cores"}


def read(table: dict[str, Any]) -> SlurmSettings:
    values = {}
    for written, value in table.items():
        name = written.replace("-", "_")
        if name not in _READERS:
            hint = suggestion(_SLURMS_NAMES.get(name, name.lower()), _READERS)
            raise Mistake(f"[slurm] has the unknown setting '{written}'.{hint}")
        try:
            values[name] = _READERS[name](value)
        except ValueError as wanted:
            raise Mistake(f"'{written}' in [slurm] is {value!r}, but must be {wanted}") from None
    return SlurmSettings(**values)
