"""An incremental build and pipeline engine that watches what each task really touches."""

import sys

__version__ = "0.1.0"

# Names load on first use: the command line imports this package, and a run with nothing to do needs none of them.
_HOMES = {
    "ensue.graph.declare": ("env", "glob", "out", "out_dir", "sh", "state"),
    "ensue.graph.subprojects": ("include",),
    "ensue.graph.params": ("param",),
    "ensue.graph.function": ("Changes", "task"),
    "ensue.graph.handle": ("Handle",),
    "ensue.transforms": ("convert", "transform"),
    "ensue.api": ("run",),
    "ensue.api_past": ("history", "load"),
    "ensue.errors": ("EnsueError", "Mistake", "TaskFailed"),
}
__all__ = ["Changes", "EnsueError", "Handle", "Mistake", "TaskFailed"]
__all__ += ["convert", "env", "glob", "out", "out_dir", "param", "run", "sh", "state", "task", "transform"]
__all__ += ["history", "include", "load"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ensue.api import run
    from ensue.api_past import history, load
    from ensue.errors import EnsueError, Mistake, TaskFailed
    from ensue.graph.declare import env, glob, out, out_dir, sh, state
    from ensue.graph.function import Changes, task
    from ensue.graph.handle import Handle
    from ensue.graph.params import param
    from ensue.graph.subprojects import include
    from ensue.transforms import convert, transform
else:
    if hasattr(sys, "ps1") or sys.flags.inspect:  # At Python's plain prompt, statements must be kept from now on.
        __import__("ensue.graph.script_prompt", fromlist=["watch"]).watch()

    def _watch_script():
        if not __import__("ensue.graph.context", fromlist=["current"]).current.hosted:
            __import__("ensue.graph.script_state", fromlist=["watch"]).watch()

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                _watch_script()
                found = globals()[name] = getattr(__import__(home, fromlist=[name]), name)
                return found
        if name in ("tensor", "models"):
            return __import__(f"ensue.{name}", fromlist=["_"])
        raise AttributeError(f"module 'ensue' has no attribute {name!r}")

    def __dir__():
        return __all__
