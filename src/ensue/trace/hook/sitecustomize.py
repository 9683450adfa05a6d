"""Tells the tracer which folder listings are the import system's, so that a new file beside a script reruns nothing.

Every Python that a task starts imports this, whatever its version, so it uses nothing of Ensue's.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def tell(text: str) -> None:
    try:
        os.access("/\x01ensue/" + text, os.F_OK)
    except ValueError:
        pass


def _sought(folder: str, name: str) -> None:
    tell("m" + os.path.abspath(folder or ".") + "\n" + name)


def _watch_metadata(module: "Any") -> None:
    children = module.FastPath.children

    def marked(self: "Any") -> "Any":
        _sought(self.root, "*-info")
        try:
            return children(self)
        finally:
            tell("u")

    module.FastPath.children = marked


def _report_reads(path: str) -> None:
    """Where nothing traces this process, list the files that Python itself opens for reading."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def on_event(event: str, args: "Any") -> None:
        if event == "open" and not isinstance(args[0], int):
            os.write(
                descriptor, (b"w" if args[2] & os.O_ACCMODE else b"r") + os.fsencode(os.path.abspath(args[0])) + b"\0"
            )

    sys.addaudithook(on_event)


def _install() -> None:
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
        if spec.name in ("importlib.metadata", "importlib_metadata") and hasattr(module, "FastPath"):
            _watch_metadata(module)
        return module

    external.FileFinder.find_spec, bootstrap._load_unlocked = marked_find_spec, marked_load
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    tell("s")
    early = [name for name, module in sys.modules.items() if getattr(getattr(module, "__spec__", None), "cached", None)]
    for folder in sys.path:
        for name in ["*.pth"] + [name for name in early if "." not in name]:
            _sought(folder, name)
            tell("u")


if __name__ == "sitecustomize":
    _self = sys.modules["_ensue_hook"] = sys.modules.pop(__name__)
    _install()
    if "ENSUE_READS" in os.environ and hasattr(sys, "addaudithook"):
        _report_reads(os.environ["ENSUE_READS"])
    try:
        __import__("sitecustomize")  # the one that this hides, if there is one
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", _self)
