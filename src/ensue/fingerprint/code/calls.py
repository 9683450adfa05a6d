"""What is known of calls into libraries, by name. A call whose result is dropped is an effect unless listed here."""

import re

from ensue.fingerprint.code.bytecode import Chain

# These leave nothing behind in the process. What they do to files, a task sees by reading the files.
_HARMLESS_PACKAGES = {"builtins", "heapq", "bisect", "json", "pickle", "pprint", "rich", "shutil", "subprocess", "time"}
_HARMLESS = {
    *("mkdir", "makedirs", "touch", "unlink", "rmdir", "rename", "chmod", "symlink", "symlink_to"),
    *("write", "write_text", "write_bytes", "writelines", "flush", "save", "savez", "to_csv", "to_parquet"),
    *("debug", "info", "warn", "warning", "error", "exception", "critical", "log", "exit", "system", "options"),
}
# These change a library's state even where their result is kept.
_SETTERS = re.compile(
    r"(manual_)?seed\w*|set(_\w+|err\w*|locale|env|attr)|(de|un)?register\w*|load_dotenv|chdir|umask|putenv"
    r"|(en|dis)able\w*|init(iali[sz]e)?|configure\w*|setup|patch\w*|install|activate|reload|__enter__"
)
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


def is_harmless(path: Chain) -> bool:
    if path == ("os", "remove"):
        return True
    return (path[0] in _HARMLESS_PACKAGES and path[-1] not in ("exec", "eval", "tzset")) or path[-1] in _HARMLESS


def is_setter(path: Chain) -> bool:
    environment = path[:2] == ("os", "environ") and path[-1] in ("setdefault", "pop")
    return environment or _draws(path) or (path[0] != "builtins" and _SETTERS.fullmatch(path[-1]) is not None)


def starts_something(method: str) -> bool:
    """Whether this method of a library's object reaches past the object, like `start` of a `mock.patch`."""
    return method in _ON_OWN_OBJECTS


def gives_shared_state(name: str) -> bool:
    """Like `getLogger` and `getcontext`."""
    return name.startswith(("get", "current")) and name not in ("get", "getattr", "getenv", "getcwd")


def is_quiet(path: Chain) -> bool:
    return bool(path) and (path[-1] in _QUIET or _draws(path) or path == ("matplotlib", "use"))


def _draws(path: Chain) -> bool:
    """After a seed at import, what a task draws depends on what was drawn before it."""
    return path[:-1] in (("random",), ("numpy", "random")) and path[-1].islower() and path[-1] != "default_rng"


def only_marks(path: Chain) -> bool:
    return path[0] in _MARKING
