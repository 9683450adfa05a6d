"""Tells the tracer which folder listings are the import system's, so that a new file beside a script reruns nothing.

Every Python that a task starts imports this, whatever its version, so it needs nothing of Ensue's.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


# A fresh interpreter is a worker of a process pool if one of these is in its command line.
_WORKERS = ("--multiprocessing-fork", ".forkserver import main", "loky.backend.popen_loky")
_METADATA_MODULES = ("importlib.metadata", "importlib_metadata")


def tell(text: str) -> None:
    """Send a message to the tracer, by examining a path that cannot exist. See `Recorder.mark`."""
    try:
        os.access("/\x01ensue/" + text, os.F_OK)
    except ValueError:
        pass


def _sought(folder: str, name: str) -> None:
    """Say that a name is sought in a folder. Nothing that this thread does counts until `tell("u")`."""
    tell("m" + os.path.abspath(folder or ".") + "\n" + name)


def _watch_metadata(module: "Any") -> None:
    """Looking up one package's version lists all that are installed, but only that one matters."""
    if not hasattr(getattr(module, "FastPath", None), "search"):
        return
    search = module.FastPath.search

    def marked(self: "Any", wanted: "Any") -> "Any":
        if not os.path.isdir(self.root or "."):  # It is a zip file, which counts by its content, or is missing.
            return search(self, wanted)
        name = getattr(wanted, "normalized", None)
        _sought(self.root, "*-info:" + name if name else "*-info")
        try:
            return list(search(self, wanted))
        finally:
            tell("u")

    module.FastPath.search = marked


def _report_reads(path: str) -> None:
    """Where nothing traces this process, list the files that Python itself opens for reading."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def on_event(event: str, args: "Any") -> None:
        if event == "open" and not isinstance(args[0], int):
            kind = b"w" if args[2] & os.O_ACCMODE else b"r"
            os.write(descriptor, kind + os.fsencode(os.path.abspath(args[0])) + b"\0")

    sys.addaudithook(on_event)


def _watch_imports() -> None:
    external: Any = sys.modules["_frozen_importlib_external"]
    bootstrap: Any = sys.modules["_frozen_importlib"]
    find_spec, load = external.FileFinder.find_spec, bootstrap._load_unlocked

    def marked_find_spec(self: "Any", name: str, target: "Any" = None) -> "Any":
        _sought(self.path, name)
        try:
            spec = find_spec(self, name, target)
            for folder in (spec and spec.submodule_search_locations) or ():
                _sought(folder, "__init__")
                tell("u")
            return spec
        finally:
            tell("u")

    def marked_load(spec: "Any") -> "Any":
        module = load(spec)
        if spec.name in _METADATA_MODULES:
            _watch_metadata(module)
        return module

    external.FileFinder.find_spec, bootstrap._load_unlocked = marked_find_spec, marked_load
    for name in _METADATA_MODULES:  # A .pth file may have imported it.
        _watch_metadata(sys.modules.get(name))


def _account_for_start_up() -> None:
    """Replace the listings that Python has made so far by the names that it sought in them."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    tell("s")
    early = [name for name, module in sys.modules.items() if getattr(getattr(module, "__spec__", None), "cached", None)]
    for folder in sys.path:
        for name in ["*.pth"] + [name for name in early if "." not in name]:
            _sought(folder, name)
            tell("u")


def _join_task() -> None:
    """A worker of a function task's own pool sees the task's parameters. Any other program's workers must not."""
    if not any(sign in word for word in getattr(sys, "orig_argv", ()) for sign in _WORKERS):
        del os.environ["ENSUE_TASK"]
        return
    try:
        join = __import__("ensue.execute.child_processes", fromlist=["join"]).join
    except ImportError:  # The pool runs another Python.
        return
    join()


if __name__ == "sitecustomize":
    _self = sys.modules["_ensue_hook"] = sys.modules.pop(__name__)
    _watch_imports()
    _account_for_start_up()
    if "ENSUE_READS" in os.environ and hasattr(sys, "addaudithook"):
        _report_reads(os.environ["ENSUE_READS"])
    try:
        __import__("sitecustomize")  # the one that this hides, if there is one
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", _self)
    if "ENSUE_TASK" in os.environ:
        _join_task()
