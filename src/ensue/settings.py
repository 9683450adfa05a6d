"""Settings: `ensue.toml` or `[tool.ensue]` of `pyproject.toml`, overridden by ENSUE_* variables, and those by flags."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ensue.errors import Mistake, suggestion

FILES = ("ensue.toml", "pyproject.toml")
SLURM = "slurm"  # As the setting cluster, in place of an address.
CREDENTIALS = ("token", "read_token", "cache_secret")


class Settings(NamedTuple):
    cache_dir: str = ""
    cache_size: int = 20 << 30
    trash_size: int = 10 << 30
    history_runs: int = 10_000  # 0: none are kept
    jobs: int = 0  # 0: one for each core
    trace: bool = True
    daemon: bool = True  # It may start by itself.
    ignore: tuple[str, ...] = ()
    by_mtime: tuple[str, ...] = ()
    params: dict[str, Any] = {}
    resources: dict[str, int] = {}
    grace: float = 10.0
    max_rounds: int = 25_000
    remote: str = ""
    push: bool = False
    remote_timeout: float = 20.0
    cluster: str = ""
    shared_disk: bool | None = None  # None: only on SLURM
    slurm: dict[str, Any] = {}
    token: str = ""
    read_token: str = ""
    cache_secret: str = ""


def size(value: object) -> int:
    """Read a number of bytes such as 512M, 2G or 1.5 GiB."""
    text = str(value).strip().upper().removesuffix("B").removesuffix("I")
    power = "KMGT".find(text[-1:] or "?") + 1
    try:
        amount = int(float(text[:-1] if power else text) * 1024**power)
    except (ValueError, OverflowError):
        amount = -1
    if amount < 0:
        raise ValueError("a size such as 500M or 2G")
    return amount


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on")


def _count(value: object) -> int:
    if not str(value).strip().isdecimal():
        raise ValueError("a whole number")
    return int(str(value))


def _seconds(value: object) -> float:
    if not str(value).strip().replace(".", "", 1).isdecimal():
        raise ValueError("a number of seconds")
    return float(str(value))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text in quotes")
    return value.strip()


def _patterns(value: object) -> tuple[str, ...]:
    items = value.split(os.pathsep) if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError('a list of patterns, such as ["*.log"]')
    return tuple(item for item in items if item)


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a table of names and values")
    return value


def pools(value: object) -> dict[str, int]:
    """Read the sizes of named pools, or the amounts that a task takes of them."""
    if not isinstance(value, dict) or not all(
        isinstance(name, str) and name and type(amount) is int and amount > 0 for name, amount in value.items()
    ):
        raise ValueError("a table from the names of pools to whole numbers above 0")
    return dict(sorted(value.items()))


_READERS: dict[type, Callable[[object], object]] = {
    str: _text,
    int: _count,
    float: _seconds,
    bool: boolean,
    tuple: _patterns,
    dict: _table,
}


def _convert(name: str, value: object, source: str) -> object:
    try:
        if name == "resources":
            return pools(value)
        if name == "shared_disk":
            return boolean(value)
        return (
            size(value)
            if name in ("cache_size", "trash_size")
            else _READERS[type(Settings._field_defaults[name])](value)
        )
    except ValueError as wanted:
        raise Mistake(f"{source} is {value!r}, but must be {wanted}") from None


def _from_file(root: str) -> tuple[str, dict[str, Any]]:
    found = []
    for name in FILES:
        try:
            with open(os.path.join(root, name), "rb") as file:
                data = file.read()
        except FileNotFoundError:
            continue
        if name == "pyproject.toml" and b"ensue" not in data:
            continue
        import tomllib

        try:
            table = tomllib.loads(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise Mistake(f"{name} is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise Mistake(f"{name} is not valid TOML: {error}") from None
        if name == "pyproject.toml":
            table = tools.get("ensue", {}) if isinstance(tools := table.get("tool"), dict) else {}
            if not isinstance(table, dict):
                raise Mistake(f"tool.ensue in {name} is {table!r}, but must be a table, written [tool.ensue]")
        elif list(table) in (["tool"], ["ensue"]):
            raise Mistake(f"{name} has a heading such as [tool.ensue]; remove it, as its settings need none")
        if table:
            found.append((name, table))
    if len(found) > 1:
        raise Mistake("ensue.toml and [tool.ensue] of pyproject.toml both hold settings; keep one of them")
    return found[0] if found else ("", {})


def load(root: str | None, environ: Mapping[str, str] = os.environ) -> Settings:
    file, table = _from_file(root) if root else ("", {})
    values: dict[str, Any] = {}
    for written, value in table.items():
        name = written.replace("-", "_")
        if name not in Settings._fields:
            raise Mistake(f"{file} has the unknown setting '{written}'.{suggestion(name.lower(), Settings._fields)}")
        if name in CREDENTIALS:
            raise Mistake(f"{file} must not hold '{name}', which is a secret; set ENSUE_{name.upper()} instead")
        values[name] = _convert(name, value, f"'{written}' in {file}")
    if "cache_dir" in values:
        values["cache_dir"] = os.path.join(root or "", os.path.expanduser(values["cache_dir"]))
    for name in Settings._fields:
        if text := environ.get(variable := f"ENSUE_{name.upper()}"):
            values[name] = _convert(name, text, variable)
    default = os.path.join(environ.get("XDG_CACHE_HOME") or "~/.cache", "ensue")
    values["cache_dir"] = os.path.abspath(os.path.expanduser(values.get("cache_dir") or default))
    return Settings(**values)
