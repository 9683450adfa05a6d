"""What is known of calls into libraries. A call at import is taken to change its library's state unless listed here."""

import re

from ensue.fingerprint.code.bytecode import Chain

# In these packages, a call whose result is used changes nothing, unless `_SETTERS` or `_OTHER_SETTERS` has its name.
_KNOWN_PACKAGES = frozenset(
    """abc argparse array ast base64 binascii bisect builtins bz2 calendar cmath codecs collections colorsys concurrent
    configparser contextlib contextvars copy csv dataclasses datetime decimal difflib enum filecmp fnmatch fractions
    functools genericpath getpass glob graphlib gzip hashlib heapq hmac html importlib inspect io ipaddress itertools
    json keyword logging lzma math mimetypes multiprocessing numbers operator pathlib pickle platform posixpath pprint
    queue random re reprlib secrets shlex shutil sqlite3 statistics string struct subprocess sysconfig tarfile tempfile
    textwrap threading time tomllib types typing unicodedata urllib uuid warnings weakref xml zipfile zlib zoneinfo

    ai_edge_litert attr attrs beartype Bio cachetools catboost click cloudpickle dateutil dotenv duckdb einops equinox
    flax geopandas h5py jax jaxlib jaxtyping jinja2 joblib lightgbm loguru matplotlib ml_dtypes more_itertools msgspec
    natsort networkx numba numpy omegaconf openpyxl optax orjson packaging pandas PIL polars psutil pyarrow pydantic
    pydantic_settings pytz requests rich ruamel safetensors scipy seaborn shapely sklearn statsmodels structlog sympy
    tenacity toml tomli tomlkit toolz torch torchvision tqdm typeguard typer typing_extensions xarray xgboost yaml
    zarr""".split()
)
# In these, only the functions that match are known to change nothing.
_READERS = {
    "os": r"get\w*|list\w+|scandir|walk|l?stat|access|readlink|fspath|fs(en|de)code|(process_)?cpu_count|uname|"
    r"sched_get\w+|sysconf|isatty|urandom|popen|system|copy|items|keys|values|"
    r"makedirs|mkdir|remove|unlink|rmdir|rename|replace|chmod|symlink",
    "sys": r"get\w+|exit|intern|exc_info|write\w*|flush|isatty|fileno|index|count|copy|(start|end)swith|split|lower",
    "socket": r"gethostname|getfqdn",
    "locale": r"get\w+",
    "resource": r"get\w+",
}
_ALIASES = {"posix": "os", "thread": "threading", "frozen_importlib_external": "importlib"}
# These change a library's state even where their result is kept.
_SETTERS = re.compile(
    r"(manual_)?seed\w*|set(_\w+|err\w*|locale|env|attr)|(de|un)?register\w*|load_dotenv|chdir|umask|putenv"
    r"|(en|dis)able\w*|init(iali[sz]e)?|configure\w*|setup|patch\w*|install|activate|reload|__enter__"
)
_OTHER_SETTERS = {
    "builtins": r"exec",
    "calendar": r"setfirstweekday",
    "csv": r"field_size_limit",
    "decimal": r"setcontext|clear_\w+",
    "duckdb": r"sql|execute|query|\w+_extension|create_function",
    "jax": r"update|parse_flags_with_absl|config_with_absl|initialize_cache",
    "joblib": r"parallel_(config|backend)",
    "logging": r"\w+Config|set[A-Z]\w+|(add|remove)[A-Z]\w+|captureWarnings",
    "loguru": r"add|remove|level",
    "matplotlib": r"use|rc\w*|update|pop|setdefault|switch_backend|io(n|ff)|xkcd|addfont|figure|subplots?\w*|axes",
    "mimetypes": r"add_type",
    "numpy": r"setbufsize",
    "pandas": r"reset_option",
    "polars": r"Config|restore_defaults|load|load_from_file",
    "seaborn": r"set|reset_\w+|\w+plot",
    "time": r"tzset",
    "torch": r"use_\w+|init_\w+|load_library|define|impl|custom_op|add_safe_globals",
    "tqdm": r"pandas",
    "warnings": r"\w*filter\w*|resetwarnings",
    "yaml": r"add_\w+",
}
# Of the known packages, these calls leave nothing behind in the process even where their result is dropped. What they
# do to files, a task sees by reading the files.
_HARMLESS_PACKAGES = {"builtins", "heapq", "bisect", "json", "pickle", "pprint", "rich", "shutil", "subprocess", "time"}
_HARMLESS = {
    *("mkdir", "makedirs", "touch", "unlink", "rmdir", "rename", "chmod", "symlink", "symlink_to"),
    *("write", "write_text", "write_bytes", "writelines", "flush", "save", "savez", "to_csv", "to_parquet"),
    *("debug", "info", "warn", "warning", "error", "exception", "critical", "log", "exit", "system", "options"),
}
_ON_OWN_OBJECTS = {"start", "install", "activate", "enable", "__enter__", "seed", "manual_seed"}
# These read no file and no variable.
_QUIET = {
    *("seed", "manual_seed", "manual_seed_all", "set_num_threads", "setrecursionlimit", "set_default_dtype"),
    *("filterwarnings", "simplefilter", "basicConfig", "getLogger", "setLevel", "addHandler", "setFormatter"),
    *("StreamHandler", "NullHandler", "Formatter", "set_option", "set_printoptions", "seterr", "getcontext", "rc"),
    *("insert", "append", "extend", "update", "add", "items", "keys", "values", "join", "format", "register"),
    *("Path", "resolve", "absolute", "abspath", "realpath", "dirname", "joinpath", "fspath"),
    *("str", "int", "float", "bool", "len", "list", "tuple", "dict", "range", "enumerate", "sorted", "setattr"),
}
# Decorators that give back what they were given, having changed only that.
_MARKING = {"abc", "attr", "attrs", "builtins", "dataclasses", "enum", "functools", "pydantic", "typing"}
_MARKING |= {"typing_extensions", "typeguard", "beartype", "jaxtyping"}


def may_change_state(path: Chain, dropped: bool) -> bool:
    """Whether a call of the library function at `path` may leave something behind that a task could notice."""
    return is_setter(path) or not is_known(path) or (dropped and not is_harmless(path))


def is_known_package(module: str) -> bool:
    package = _package(module.partition(".")[0])
    return package in _KNOWN_PACKAGES or package in _READERS


def _package(name: str) -> str:
    """A module that is written in C, like `_csv`, belongs to the one that offers its functions."""
    return _ALIASES.get(name.lstrip("_"), name.lstrip("_"))


def is_known(path: Chain) -> bool:
    package = _package(path[0])
    if package in _READERS:
        return path[:2] == ("os", "path") or re.fullmatch(_READERS[package], path[-1]) is not None
    return package in _KNOWN_PACKAGES


def is_harmless(path: Chain) -> bool:
    if path == ("os", "remove"):
        return True
    return (path[0] in _HARMLESS_PACKAGES and path[-1] not in ("exec", "eval", "tzset")) or path[-1] in _HARMLESS


def is_setter(path: Chain) -> bool:
    if _draws(path) or (path[:2] == ("os", "environ") and path[-1] in ("setdefault", "pop")):
        return True
    others = _OTHER_SETTERS.get(_package(path[0]))
    if others and re.fullmatch(others, path[-1]):
        return True
    return path[0] != "builtins" and _SETTERS.fullmatch(path[-1]) is not None


def starts_something(method: str) -> bool:
    """Whether this method of a library's object reaches past the object, like `start` of a `mock.patch`."""
    return method in _ON_OWN_OBJECTS


def gives_shared_state(name: str) -> bool:
    """Whether a function of this name returns an object of its library's, as `getLogger` and `getcontext` do."""
    return name.startswith(("get", "current")) and name not in ("get", "getattr", "getenv", "getcwd")


def is_quiet(path: Chain) -> bool:
    """Whether a call is known to read no file and no variable."""
    return bool(path) and (path[-1] in _QUIET or _draws(path) or path == ("matplotlib", "use"))


def _draws(path: Chain) -> bool:
    """After a seed at import, what a task draws depends on what was drawn before it."""
    return path[:-1] in (("random",), ("numpy", "random")) and path[-1].islower() and path[-1] != "default_rng"


def only_marks(path: Chain) -> bool:
    return path[0] in _MARKING
