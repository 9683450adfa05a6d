"""What is known of calls into libraries. One at import counts as a change of state unless it is known to be none."""

import dis
import inspect
import re
from functools import lru_cache
from types import CodeType, FunctionType, MethodType

from ensue.fingerprint.code import pure
from ensue.fingerprint.code.bytecode import Chain
from ensue.fingerprint.code.pure import package_of

# These change a library's state even where their result is kept. Calling one a second time does no harm.
_REPEATABLE_SETTERS = re.compile(
    r"set(_\w+|[A-Z]\w+|locale|recursionlimit|firstweekday|bufsize|defaulttimeout)?|use(_\w+)?|(en|dis)able\w*"
    r"|(un)?register\w*|configure|reset_\w+|(manual_)?seed(_\w+)?"
)
_OTHER_REPEATABLE_SETTERS = {
    "csv": r"field_size_limit",
    "duckdb": r"load_extension|create_function",
    "flax": r"var_defaults",
    "jax": r"update|initialize_cache",
    "joblib": r"parallel_(config|backend)",
    "matplotlib": r"addfont",
    "mimetypes": r"add_type",
    "polars": r"Config|restore_defaults|load|load_from_file",
    "sympy": r"init_printing|pprint_(try_)?use_unicode",
    "time": r"tzset",
    "torch": r"load_library|add_safe_globals",
    "tqdm": r"pandas",
    "warnings": r"\w*filter\w*|resetwarnings",
    "yaml": r"add_\w+",
}
# These change it too, but may do other work as well.
_SETTERS = re.compile(
    r"(manual_)?seed\w*|set(err\w*|env|attr)|deregister\w*|load_dotenv|chdir|umask|putenv"
    r"|init(iali[sz]e)?|configure\w*|setup|patch\w*|install|activate|reload|__enter__"
)
_RUNS_SQL = r"sql|execute|query"
_OTHER_SETTERS = {
    "builtins": r"exec",
    "decimal": r"setcontext|clear_\w+",
    "duckdb": _RUNS_SQL + r"|install_extension",
    "jax": r"parse_flags_with_absl|config_with_absl",
    "logging": r"\w+Config|(add|remove)[A-Z]\w+|captureWarnings",
    "loguru": r"add|remove|level",
    "matplotlib": r"rc\w*|update|pop|setdefault|switch_backend|io(n|ff)|xkcd|figure|subplots?\w*|axes",
    "operator": r"(set|del)item",
    "seaborn": r"\w+plot",
    "torch": r"init_\w+|define|impl|custom_op",
}
_LONGEST_SETTER, _LONGEST_STORE = 60, 3  # In instructions. The second is enough for `limit = int(value)`.
_MOST_BYTES_PER_INSTRUCTION = 20
# Of the known packages, these and the functions that are named like these only work out a result.
_COMPUTING_PACKAGES = frozenset(
    """ast base64 binascii cmath collections colorsys copy dataclasses datetime difflib fnmatch fractions functools
    genericpath glob hashlib hmac html inspect io itertools math operator os pathlib platform posixpath re shlex
    statistics string struct sys sysconfig textwrap tomllib typing unicodedata uuid zlib""".split()
)
_COMPUTING = re.compile(r"(safe_)?(read|scan|load|get|parse|open|find|from|to_|is_|has_|make_|dump)\w*|\w*_count")
# Of the known packages, these calls leave nothing behind in the process even where their result is dropped. What they
# do to files, a task sees by reading the files.
_HARMLESS_PACKAGES = {"builtins", "heapq", "bisect", "json", "pickle", "pprint", "shutil", "subprocess", "time"}
_HARMLESS = {
    *("mkdir", "makedirs", "touch", "unlink", "rmdir", "rename", "chmod", "symlink", "symlink_to"),
    *("write", "write_text", "write_bytes", "writelines", "flush", "save", "savez", "to_csv", "to_parquet"),
    *("debug", "info", "warn", "warning", "error", "exception", "critical", "log", "exit", "system", "options"),
    *("print", "pprint", "print_json"),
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
    if is_setter(path):
        return True
    if is_harmless(path) and pure.is_known_package(path[0]):
        return False
    return dropped or not pure.is_listed(path)


def is_harmless(path: Chain) -> bool:
    if path == ("os", "remove"):
        return True
    return (path[0] in _HARMLESS_PACKAGES and path[-1] not in ("exec", "eval", "tzset")) or path[-1] in _HARMLESS


def is_setter(path: Chain) -> bool:
    if _draws(path) or (path[:2] == ("os", "environ") and path[-1] in ("setdefault", "pop")):
        return True
    return is_repeatable_setter(path) or _is_listed(path, _SETTERS, _OTHER_SETTERS)


def is_repeatable_setter(path: Chain) -> bool:
    return _is_listed(path, _REPEATABLE_SETTERS, _OTHER_REPEATABLE_SETTERS)


def _is_listed(path: Chain, in_any_package: re.Pattern[str], by_package: dict[str, str]) -> bool:
    others = by_package.get(package_of(path[0]))
    if others and re.fullmatch(others, path[-1]):
        return True
    return path[0] != "builtins" and in_any_package.fullmatch(path[-1]) is not None


def runs_sql(path: Chain) -> bool:
    """Whether this gives a statement to a connection that the whole process shares."""
    return package_of(path[0]) == "duckdb" and re.fullmatch(_RUNS_SQL, path[-1]) is not None


def only_computes(path: Chain) -> bool:
    """Whether a function of a known package changes nothing, even if its result is never used."""
    return package_of(path[0]) in _COMPUTING_PACKAGES or _COMPUTING.fullmatch(path[-1]) is not None


def stores_its_argument(function: object) -> bool:
    """Whether this is a short function, method or constructor that puts an argument into its module, as setters do."""
    if issubclass(type(function), type):
        function = inspect.getattr_static(function, "__init__")
    elif type(function) is MethodType:
        function = function.__func__
    return type(function) is FunctionType and _stores_its_argument(function.__code__)


@lru_cache(maxsize=1024)
def _stores_its_argument(code: CodeType) -> bool:
    if len(code.co_code) > _LONGEST_SETTER * _MOST_BYTES_PER_INSTRUCTION:
        return False
    instructions = list(dis.get_instructions(code))
    if len(instructions) > _LONGEST_SETTER:
        return False
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for end, store in enumerate(instructions):
        before = instructions[max(0, end - _LONGEST_STORE) : end]
        is_into_global = store.opname == "STORE_GLOBAL" or _is_into_global_object(store, before)
        if is_into_global and any(one.opname.startswith("LOAD_FAST") and one.argval in parameters for one in before):
            return True
    return False


def _is_into_global_object(store: dis.Instruction, before: list[dis.Instruction]) -> bool:
    """As in `options.limit = n` and `TABLE[key] = n`, but not in `self.limit = LIMIT`."""
    names = [one.opname for one in before[-2:]]
    if store.opname == "STORE_ATTR":
        return names[-1:] == ["LOAD_GLOBAL"] or names == ["LOAD_GLOBAL", "LOAD_ATTR"]
    return store.opname == "STORE_SUBSCR" and names[:1] == ["LOAD_GLOBAL"]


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
