"""The ways in which code reaches other code without naming it."""

import re
from collections.abc import Iterable, Iterator

from ensue.fingerprint.code.bytecode import Chain, Summary

DOCSTRINGS = frozenset({"__doc__", "getdoc", "help", "model_json_schema", "json_schema", "doctest"})
ANNOTATIONS = frozenset({"__annotations__", "get_annotations", "get_type_hints", "signature", "getfullargspec"})
ORDER = frozenset({"__dict__", "vars"})  # Of a class's methods.

# How far each reaches: the caller's own module; any module but the build file; the build file's functions and
# classes; the whole build file.
OWN, ANY, DEFINITIONS, BUILD = "own", "any", "definitions", "build"
# The engine sees which classes a task's own process unpickles, but not which its workers do.
PICKLED = "pickled"
WORKERS = frozenset({"Pool", "Process", "ProcessPoolExecutor", "Parallel", "DataLoader", "process_map", "fork"})
BY_NAME = (ANY, DEFINITIONS)
_UNPICKLERS = ("pickle", "_pickle", "cloudpickle", "dill", "joblib", "torch", "shelve")
_FUNCTIONS: dict[Chain, tuple[str, ...]] = {
    ("builtins", "globals"): (OWN,),
    ("builtins", "eval"): (OWN, ANY),
    ("builtins", "exec"): (OWN, ANY),
    ("builtins", "__import__"): (ANY,),
    ("sys", "modules"): (OWN, ANY),
    ("sys", "path"): (ANY,),  # What it goes on to import is unknown, and so is what that uses.
    ("site", "addsitedir"): (ANY,),
    ("inspect", "getmodule"): (OWN, ANY),
    ("importlib", "import_module"): (ANY,),
    ("importlib", "__import__"): (ANY,),
    ("importlib", "reload"): (ANY,),
    ("importlib", "exec_module"): (ANY,),
    ("importlib", "module_from_spec"): (ANY,),
    ("importlib", "entry_points"): (ANY,),
    ("runpy", "run_path"): (ANY,),
    ("runpy", "run_module"): (ANY,),
    # A task's own process sees what these find, through `execute.module_access`. A worker that it spawns does not.
    ("pkgutil", "resolve_name"): BY_NAME,
    ("pydoc", "locate"): BY_NAME,
    ("hydra", "instantiate"): BY_NAME,
    ("hydra", "call"): BY_NAME,
    ("pandas", "read_pickle"): (PICKLED,),
    ("yaml", "unsafe_load"): BY_NAME,
    ("yaml", "full_load"): BY_NAME,
    ("yaml", "Loader"): BY_NAME,
    ("yaml", "UnsafeLoader"): BY_NAME,
    ("django", "import_string"): BY_NAME,
    **{(module, name): (PICKLED,) for module in _UNPICKLERS for name in ("load", "loads", "Unpickler")},
}
_ATTRIBUTES = {
    "__subclasses__": BY_NAME,
    "__globals__": (OWN, ANY, BUILD),
    "f_globals": (OWN, ANY, BUILD),
    "getsource": (OWN, ANY),
}
# pandas, numexpr and DuckDB look the words of an expression up in their caller's globals; so do model formulas.
_EVALUATORS = frozenset({"query", "eval", "evaluate", "sql", "execute"})


def of_library(path: Chain) -> tuple[str, ...]:
    """`path` runs from a top-level package, like ("importlib", "util", "module_from_spec")."""
    return tuple(reach for name in path[1:] for reach in _FUNCTIONS.get((path[0], name), ()))


def of_names(names: frozenset[str]) -> tuple[str, ...]:
    return tuple(reach for name, reaches in _ATTRIBUTES.items() if name in names for reach in reaches)


def evaluated(summary: Summary) -> list[Chain]:
    anything = not _EVALUATORS.isdisjoint(summary.names)
    return sorted(set(words(text for text in summary.strings if anything or "~" in text)))


def words(texts: Iterable[str]) -> Iterator[Chain]:
    for text in texts:
        for word in re.findall(r"[^\W\d]\w*(?:\.\w+)*", text):
            yield tuple(word.split("."))
