"""Parameters of a build file: `param`, the conversion of given values to its default's type, and files of values."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from ensue import settings, values
from ensue.errors import Mistake, Unstorable, suggestion
from ensue.fingerprint.digest import of_bytes
from ensue.graph.context import current

T = TypeVar("T")

# A number with a leading zero, such as the sample 007, is more likely a name.
_INTEGER = r"[+-]?(0|[1-9][0-9]*)"
_FLOAT = rf"({_INTEGER}(\.[0-9]*)?|[+-]?\.[0-9]+)([eE][+-]?[0-9]+)?"
_MAX_ITEMS_AS_DATA = 10_000


class Parameter(NamedTuple):
    """The value that `param` returned, in the forms that plans and history keep."""

    text: str
    data: Any  # What `json.dumps` accepts. It is the text where the value has no JSON form.
    digest: str


class Quoted(NamedTuple):
    """Text from a file. Unlike a word of the command line, it is known not to be a number or a boolean."""

    text: str


class Pickled(NamedTuple):
    """A value from `ensue.run`. It is loaded only when asked for, since its class may be one of the build file's."""

    data: bytes


def param(name: str, default: T) -> T:
    """Return a value of the default's type, which `ensue run name=value` or the settings may change."""
    if not isinstance(name, str) or not name or "=" in name:
        raise Mistake(f"param takes a name without '=', not {name!r}")
    if current.running:
        raise Mistake(f"param({name!r}) is called inside a task; call it in the build file and pass the value")
    value: Any = default
    if name in current.given:
        value = _converted(name, default, current.given[name])
    if isinstance(default, dict):
        for setting in sorted(one for one in current.given if one.startswith(name + ".")):
            value = _with_key_set(value, default, name, setting)
    current.params[name] = _describe(value, default)
    return value  # type: ignore[no-any-return]


def is_known(name: str, asked: Mapping[str, Any]) -> bool:
    """Tell whether a given name sets a parameter, or a key of one. `asked` has the data of each parameter."""
    return name in asked or any(name.startswith(one + ".") and isinstance(asked[one], dict) for one in asked)


def _with_key_set(table: Any, default: Any, prefix: str, setting: str) -> dict[Any, Any]:
    """Return a copy of the dict named `prefix`, with the given value of a name such as `model.optimizer.lr` in it."""
    rest = setting.removeprefix(prefix + ".")
    if table is None:
        table = {}
    if not isinstance(table, dict):
        raise Mistake(f"the parameter {setting} cannot be set, since {prefix} is {table!r} and not a dict")
    keys = {str(key): key for key in table}
    if not default:  # It names no keys, so any may be set.
        first = rest.partition(".")[0]
        keys.setdefault(first, first)
    if rest in keys:
        return table | {keys[rest]: _converted(setting, table.get(keys[rest]), current.given[setting])}
    for text, key in keys.items():
        if rest.startswith(text + "."):
            inner = default.get(key) if isinstance(default, dict) else None
            return table | {key: _with_key_set(table.get(key), inner, f"{prefix}.{text}", setting)}
    missing = rest.partition(".")[0]
    hint = suggestion(missing, keys) or f" It has: {', '.join(keys) or 'none'}."
    raise Mistake(
        f"the parameter {prefix} has no key '{missing}'.{hint} To add a key, give the whole dict, as "
        f"{prefix}='{{...}}' in JSON"
    )


def _converted(name: str, default: Any, given: Any) -> Any:
    """Return a given value as the build file should see it."""
    if isinstance(given, Pickled):
        import pickle

        given = pickle.loads(given.data)
        if type(given) is not str or default is None:
            return given
    elif isinstance(given, Quoted):
        given = given.text
    elif default is None and isinstance(given, str):
        return _scalar_of(given)
    if type(default) is str and type(given) is float:  # The file may have said 3.10, which has been read as 3.1.
        raise Mistake(f"the parameter {name} is the number {given}, but must be text; put it in quotes")
    try:
        return _like(default, given)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        wanted = "true or false" if isinstance(default, bool) else f"of type {type(default).__name__}"
        raise Mistake(f"the parameter {name} is {given!r}, but must be {wanted}") from None


def _scalar_of(word: str) -> Any:
    """Return the boolean or number that a word spells, or else the word."""
    import re

    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if re.fullmatch(_INTEGER, word):
        return int(word)
    if re.fullmatch(_FLOAT, word):
        return float(word)
    return word


def _like(default: Any, given: Any) -> Any:
    """Convert text, or a value from a file, to the type of `default`."""
    kind = type(default)
    if default is None:
        return given
    if given is None:
        raise TypeError("there is no value")
    if kind in (list, tuple):
        first = default[0] if default else None
        return kind(_like(first, item) for item in _items_of(given))
    if type(given) is kind:
        return given
    if kind is int and type(given) is float and given.is_integer():  # Programs that write JSON may put 4.0 for 4.
        return int(given)
    if kind is bool:
        return settings.boolean(given)
    if kind is dict:
        import json

        return dict(json.loads(given))
    if isinstance(given, list | dict):
        raise TypeError("one value is needed")
    if hasattr(kind, "__members__"):
        members = {key.lower(): member for member in kind for key in (str(member.value), member.name)}
        return members[str(given).lower()]
    if hasattr(kind, "fromisoformat"):
        return kind.fromisoformat(str(given))
    return kind(str(given))


def _items_of(given: Any) -> list[Any]:
    if isinstance(given, list):
        return given
    if isinstance(given, dict):
        raise TypeError("a list is needed")
    if str(given).startswith("["):
        import json

        return list(json.loads(given))
    return [item.strip() for item in str(given).split(",") if item.strip()]


def _describe(value: Any, default: Any) -> Parameter:
    text = str(value)
    digest = of_bytes(text.encode(errors="surrogateescape"))
    # Text does not tell 1 from "1", and leaves out most of a large array.
    if type(value) is not type(default) or not _text_says_all(value):
        try:
            digest = values.digest_of(value)
        except Unstorable:
            pass
    return Parameter(text, _data_of(value, text), digest)


def _text_says_all(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_text_says_all, value))
    if type(value) is dict:
        return _text_says_all(list(value.items()))
    is_enum_or_date = hasattr(type(value), "__members__") or hasattr(type(value), "fromisoformat")
    return value is None or is_enum_or_date or isinstance(value, int | float | str | os.PathLike)


def _data_of(value: Any, text: str) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return text if text in ("nan", "inf", "-inf") else value
    import json

    size = getattr(value, "size", 0)
    if isinstance(size, int) and size > _MAX_ITEMS_AS_DATA:  # History should not hold a copy of an array or a table.
        return text
    written = values.to_json(value)
    return text if written is None else json.loads(written)


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the parameters in a TOML, JSON or YAML file. The keys of tables get names such as `model.lr`."""
    name = os.fspath(path)
    suffix = os.path.splitext(name)[1].lower()
    if suffix not in (".toml", ".json", ".yaml", ".yml"):
        raise Mistake(f"the name of {name} does not say what it holds; end it with .toml, .json, .yaml or .yml")
    try:
        with open(name, encoding="utf-8-sig") as file:
            text = file.read()
    except OSError as error:
        raise Mistake(f"the parameters in {name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Mistake(f"{name} is not UTF-8 text; save it as UTF-8") from None
    try:
        table = _parse(text, suffix)
        if not isinstance(table, dict):
            raise Mistake(f"{name} must hold names with their values, not a {type(table).__name__}")
        return dict(_unique(_flattened(table, "")))
    except ValueError as error:
        language = "YAML" if suffix == ".yml" else suffix[1:].upper()
        raise Mistake(f"{name} is not valid {language}: {error}") from None
    except RecursionError:
        raise Mistake(f"{name} is nested too deeply, or contains itself") from None


def _parse(text: str, suffix: str) -> Any:
    if suffix == ".toml":
        import tomllib

        return tomllib.loads(text)
    if suffix == ".json":
        import json

        return json.loads(text, object_pairs_hook=_unique)
    # This library reads YAML 1.2, in which 1e-3 is a number and `no` is text.
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        table = YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{getattr(error, 'problem', '')} on line {mark.line + 1}" if mark else str(error)) from None
    return {} if table is None else table


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"'{key}' is set twice")
        table[key] = value
    return table


def _flattened(table: dict[Any, Any], prefix: str) -> list[tuple[str, Any]]:
    pairs = []
    for key, value in table.items():
        if isinstance(value, dict) and value:
            pairs += _flattened(value, f"{prefix}{key}.")
        else:
            pairs.append((f"{prefix}{key}", _builtin(value)))
    return pairs


def _builtin(value: Any) -> Any:
    """Turn dates and times into text, which can be sent between processes and which a default converts back."""
    if isinstance(value, list):
        return [_builtin(item) for item in value]
    if isinstance(value, dict):
        return {_builtin(key): _builtin(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float | str):
        return value
    return str(value)
