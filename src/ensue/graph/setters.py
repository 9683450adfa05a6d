"""Which of a script's calls and assignments into a library change a setting of that library."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any, NamedTuple

from ensue.fingerprint.code import calls
from ensue.graph.script_names import InLibrary, Unclear

_UPDATE_OF_OPTIONS = re.compile(r"(?i).*(config|options|settings|params|defaults)\.update")
_CONTEXT = re.compile(
    r"(?i)(no|enable)_grad|\w+_mode|autocast|\w*context|\w*config|\w*options?|work(dps|prec)|set(_\w+)?|default_\w+"
    r"|(en|dis)able_\w+|parallel_backend|threadpool_limits"
)
_OWN_GETTERS = {"field_size_limit": 0, "setlocale": 1}  # With so many arguments, these give the present value.
_STARTS_WORK = re.compile(r"(init|start|log|connect|run|launch|serve|download)\w*")
_SQL_SETTING = re.compile(r"(?is)\s*(set|reset|load|pragma(?=\s+(\w+\s*=|(en|dis)able_)))\s")

# These concern the script's own process or screen, and no result.
_OF_THE_PROCESS = re.compile(
    r"(ensue|os|sys(?!\.set(recursionlimit|_int_max_str_digits))|signal|atexit|gc|faulthandler|threading|asyncio|pdb"
    r"|logging|loguru|IPython|ipykernel|streamlit|pytest|matplotlib\.(use|pyplot)|builtins\.print|contextlib"
    r"|[\w.]+\.(logging|\w*(verbosity|progress_bar|log_?level|able_warnings)\w*))\b"
)
# `library_options` and `generators` read these from the library itself, which is exact.
_READ_DIRECTLY = re.compile(
    r"(decimal|random|numpy\.random|seaborn|matplotlib\.(rc\w*|style)|pandas\.((re)?set_option|option\w*)"
    r"|numpy\.(seterr|errstate)|sklearn\.(set_config|config_context)|torch\.(set_default_dtype|(random\.|cuda\.)?manual_seed\w*|set_rng_state))\b"
)


class Kind(Enum):
    ASSIGNMENT = auto()
    CONTENTS = auto()  # A library's dict, list or set was changed in place.
    CALL = auto()
    CONTEXT = auto()  # A `with` block around the call of `ensue.run`.
    REFUSAL = auto()  # It cannot be repeated.


class LibrarySetting(NamedTuple):
    kind: Kind
    place: InLibrary
    args: tuple[Any, ...]  # For an assignment, the value; for a refusal, the message.
    keywords: dict[str, Any] = {}


def can_be_a_setting(place: InLibrary) -> bool:
    return bool(place.path) and not _OF_THE_PROCESS.match(str(place)) and not _READ_DIRECTLY.match(str(place))


def is_setter(function: InLibrary, may_go_by_code: bool) -> bool:
    """A setter can be called again without harm. It is known by its name, or as it stores its argument in a global."""
    if not can_be_a_setting(function):
        return False
    name = function.path.rpartition(".")[2]
    if calls.is_repeatable_setter(_path_of(function)) or _UPDATE_OF_OPTIONS.fullmatch(str(function)):
        return True
    return may_go_by_code and not _STARTS_WORK.fullmatch(name) and _stores_its_argument(function)


def only_asks(function: InLibrary, arguments: int) -> bool:
    """Tell whether a call gives the present setting, as some setters do without a value."""
    return arguments <= _OWN_GETTERS.get(function.path.rpartition(".")[2], -1)


def takes_one_value(setter: InLibrary) -> bool:
    """Tell whether a call undoes the one before it, as `set_precision` does and `register` does not."""
    return setter.path.rpartition(".")[2].startswith(("set", "use", "update", "field_size_limit", "seed"))


def is_context(function: InLibrary) -> bool:
    """Tell whether `with function(…):` changes a setting for its block."""
    return can_be_a_setting(function) and _CONTEXT.fullmatch(function.path.rpartition(".")[2]) is not None


def runs_sql(function: InLibrary) -> bool:
    return calls.runs_sql(_path_of(function))


def sql_settings(text: str) -> str:
    """Return those statements of some SQL that set something. The others may write files, and are never repeated."""
    statements = re.findall(r"""(?:'[^']*'|"[^"]*"|[^;])+""", re.sub(r"(?m)^\s*--.*", "", text))
    return ";".join(filter(_SQL_SETTING.match, statements))


def arguments_for_now(setter: InLibrary, leading: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Ask the library for the arguments that give a setter's present state. Raises Unclear.

    `leading` are those that say what is set, such as an option's name.
    """
    holder, _, name = setter.path.rpartition(".")
    try:
        if name in _OWN_GETTERS:
            value = setter.get()(*leading)
        elif str(setter) == "jax.config.update":
            value = InLibrary("jax", ".config.values").get()[leading[0]]
        elif name.startswith("set"):
            value = setter._replace(path=f"{holder}.get{name.removeprefix('set')}").get()(*leading)
        else:
            raise Unclear
    except Exception:
        raise Unclear from None
    return ((), value) if isinstance(value, dict) and not leading else ((*leading, value), {})


def _path_of(place: InLibrary) -> tuple[str, ...]:
    return tuple(str(place).split("."))


def _stores_its_argument(place: InLibrary) -> bool:
    try:
        function = place.get()
        return not isinstance(function, type) and calls.stores_its_argument(function)
    except Exception:
        return False
