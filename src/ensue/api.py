"""`ensue.run`: the engine, from a script or a notebook.

The engine runs in a process of its own. So no state passes from one call to the next, the caller's folder and signal
handlers stay as they are, and nothing is forked from a process that has threads.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from ensue import paths, values
from ensue.errors import Mistake, TaskFailed
from ensue.graph import payload
from ensue.graph.builtin import gather
from ensue.graph.context import current
from ensue.graph.handle import Handle


def run(
    target: Any,
    feed: Mapping[Any, Any] | None = None,
    *,
    params: Mapping[str, object] | None = None,
    root: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Any:
    """Bring a task up to date and return its value.

    `target` is a handle, several in a list, tuple or dict, or the name or pattern of tasks in the build file. `feed`
    maps handles or names to values that stand in for their results. Paths in the value are relative to the root.
    """
    if current.running:
        raise Mistake("ensue.run cannot be called inside a task; return the handles instead")
    if current.hosted:
        raise Mistake(
            "ensue.run cannot be called while the build file is imported; put it under `if __name__ == '__main__':`"
        )
    place = os.path.realpath(root if root is not None else current.root)
    target = os.fspath(target) if isinstance(target, PurePath) else target
    named = isinstance(target, str)
    if named and not os.path.isfile(f"{place}/{paths.BUILD_FILE}"):
        raise Mistake(f"there is no {paths.BUILD_FILE} in {place} to find '{target}' in; pass a handle instead")
    if callable(target):
        raise Mistake(f"ensue.run takes a handle, not the function {target!r}; call it first, with its arguments")
    if not all(isinstance(key, Handle | str) for key in feed or ()):
        raise Mistake("the keys of feed are handles or names of tasks")
    if named and target in (feed := feed or {}):
        return feed[target]
    goal = None if named else target if isinstance(target, Handle) else gather(target)
    sent = payload.send(goal, dict(feed or {})) if feed or not named else b""
    given = {name: str(value) for name, value in (params or {}).items()}
    answer = _ask(place, ((target,) if named else (), given, sent, named), quiet)
    if "error" in answer:
        if not answer["failed"]:
            raise Mistake(answer["error"])
        raise TaskFailed(answer["error"], answer["mistake"], answer.get("shown", False))
    found = {name: _load(place, *result) for name, result in answer["results"].items()}
    several = named and (len(found) != 1 or "*" in target or "?" in target)
    return found if several else next(iter(found.values()))


def _ask(root: str, question: tuple[Any, ...], quiet: bool) -> dict[str, Any]:
    import signal
    import subprocess

    # Modules beside the script must be found by the process that runs its functions.
    beside = os.path.dirname(os.path.abspath(getattr(sys.modules["__main__"], "__file__", "") or "_"))
    search = [
        entry for entry in dict.fromkeys(map(os.path.abspath, sys.path)) if entry == beside or paths.under(entry, root)
    ]
    search = [entry for entry in search if entry != root and "site-packages" not in entry and not question[3]]
    env = dict(os.environ)
    if search:
        env["PYTHONPATH"] = os.pathsep.join([*search, *filter(None, [env.get("PYTHONPATH")])])
    relay = not quiet and sys.stderr is not sys.__stderr__  # a notebook shows only what goes through sys.stderr
    reader, writer = os.pipe()
    with open(reader, "rb") as answers:
        engine = subprocess.Popen(
            [sys.executable, "-P", "-c", "from ensue.cli.called import main; main()", str(writer), str(os.getpid())],
            cwd=root,
            env=env,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE if relay else None,
            pass_fds=[writer],
            process_group=0,
        )
        os.close(writer)
        assert engine.stdin
        try:
            engine.stdin.write(marshal.dumps((question, quiet)))
            engine.stdin.flush()
            for line in engine.stderr or ():
                sys.stderr.write(line.decode(errors="replace"))
            data = answers.read()
        except BaseException:
            engine.send_signal(signal.SIGTERM)
            raise
        finally:
            with contextlib.suppress(OSError):
                engine.communicate()
    return marshal.loads(data) if data else {"error": "Ensue's process was killed", "failed": True, "mistake": False}


def _load(root: str, tag: str, item: Any) -> Any:
    if tag in ("path", "paths"):
        start = Path() if os.getcwd() == root else Path(root)
        return start / item if tag == "path" else {leaf: start / path for leaf, path in item.items()}
    sys.path.append(root)  # for the project's own classes
    try:
        return values.load(item) if tag == "file" else values.unpack(item)
    finally:
        sys.path.pop()
