"""The life of a function task, in a process of its own."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import atexit
import contextlib
import marshal
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from ensue import paths, values
from ensue.errors import EnsueError, Unstorable
from ensue.execute import failure
from ensue.execute.job import Job, received, text_of
from ensue.execute.python_hooks import PythonHooks
from ensue.fingerprint.digest import blake3, of_bytes
from ensue.formats import frames
from ensue.graph import freeze
from ensue.graph.arguments import MAX_DEPTH, build
from ensue.graph.builtin import gather
from ensue.graph.context import current
from ensue.graph.function import Changes, Task, task_named
from ensue.graph.handle import Handle, HiddenHandle
from ensue.records import SMALL_VALUE, Value


def task_of(action: str | bytes) -> Task[..., Any]:
    if isinstance(action, str):
        return task_named(action)
    import pickle

    return pickle.loads(action)  # type: ignore[no-any-return]


def fingerprints(hooks: PythonHooks, wanted: list[str | bytes]) -> dict[str | bytes, tuple[Any, ...]]:
    """Fingerprint task functions, and project code named as "=module:name"."""
    from ensue.fingerprint.code import Fingerprinter, resolve

    printer = Fingerprinter(hooks.modules)
    found: dict[str | bytes, tuple[Any, ...]] = {}
    for action in wanted:
        try:
            named = isinstance(action, str) and action.startswith("=")
            target = resolve(str(action)[1:]) if named else task_of(action).__wrapped__
        except Exception:
            found[action] = ({"the code": "missing"}, {}, False)  # its task says why, if it ever runs
            continue
        code = printer.of(target)
        covered = {path.removeprefix(current.root + "/"): of_bytes(hooks.modules.source(path)) for path in code.covered}
        params = {f"parameter {name}": one.digest for name, one in current.params.items() if code.sees_params}
        found[action] = ({**code.parts, **params}, covered, code.sees_import)
    return found


def _call(hooks: PythonHooks, job: Job, reply: str) -> dict[str, Any]:
    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "pickle.find_class":
            unpickled.add(f"{args[0]}:{args[1]}")

    unpickled: set[str] = set()
    task = task_of(job.action)
    sys.addaudithook(on_event)
    arguments = {name: build(node, lambda leaf: received(job, leaf)) for name, node in job.tree.items()}
    arguments |= {name: Changes(*lists) for name, lists in job.changes.items()}
    known = len(current.handles)
    os.chdir(job.cwd)
    result = task.invoke(arguments)
    os.chdir(current.root)
    if job.cwd != ".":
        result = _from_root(result, job.cwd)
    for ref in hooks.project_refs(tuple(unpickled)):
        hooks.note("c=" + ref, None)
    if result is None and job.outputs:
        return {}
    try:
        packed = values.pack(result)
    except HiddenHandle:
        data = _extension(result, known)
        value, chunks = Value(of_bytes(data), "", 0, None, False, grows=True), [data]
    except Unstorable as error:
        raise EnsueError(f"its result cannot be stored: {error}. Return plain data, or write a file") from None
    else:
        value = Value(packed.digest, "", 0, None, packed.plain, packed.paths, hooks.project_refs(packed.refs))
        chunks = list(packed.chunks)  # type: ignore[arg-type]
    return {"value": tuple(_keep(value, chunks, reply + ".value")), "file": reply + ".value"}


def _from_root(value: Any, cwd: str, depth: int = 0) -> Any:
    """A task with the option cwd gets paths relative to that folder, and so returns such paths."""
    if isinstance(value, Path):
        return value if value.is_absolute() else Path(paths.normal(f"{cwd}/{value}", current.root))
    if depth < MAX_DEPTH and type(value) in (list, tuple, set):
        return type(value)(_from_root(item, cwd, depth + 1) for item in value)
    if depth < MAX_DEPTH and type(value) is dict:
        return {key: _from_root(item, cwd, depth + 1) for key, item in value.items()}
    return value


def _extension(result: Any, known: int) -> bytes:
    """Describe the tasks that a function returned, as data."""
    goal = result if isinstance(result, Handle) else gather(result)
    new = freeze.lowered(freeze.reachable([goal], current.handles[known:]))
    specs, blobs = freeze.specs_of(new)
    longer = {handle.ident: freeze.full_name(handle) for handle in new}
    return marshal.dumps((goal.ident, [tuple(spec) for spec in specs], longer, blobs), 2)


def _keep(value: Value, chunks: list[bytes], path: str) -> Value:
    size = sum(memoryview(chunk).nbytes for chunk in chunks)
    if size <= SMALL_VALUE:
        return value._replace(blob=of_bytes(data := b"".join(chunks)), size=size, data=data)
    hasher = blake3(max_threads=blake3.AUTO if size > 1 << 24 else 1)
    with open(path, "wb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            file.write(chunk)
    return value._replace(blob=hasher.hexdigest(), size=size)


def run(hooks: PythonHooks, job: Job, reply_path: str) -> NoReturn:
    status, pid = 1, os.getpid()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        hooks.enter_task(job)
        if tempfile := sys.modules.get("tempfile"):
            tempfile.tempdir = None  # type: ignore[attr-defined]
        try:
            if job.kind == "code":
                reply: dict[str, Any] = {"codes": fingerprints(hooks, job.action)}
            elif job.kind == "show":
                reply = {"shown": text_of(job)}
            else:
                reply = _call(hooks, job, reply_path)
            status, reply["done"] = 0, True
        except SystemExit as leaving:
            if os.getpid() != pid:
                os._exit(leaving.code if isinstance(leaving.code, int) else 0)
            reply = {"error": f"it called sys.exit({leaving.code!r}) and so returned nothing", "mistake": False}
        except BaseException as error:
            reply = failure.describe(error, current.root)
        # As at the end of a script: wait for threads, then run exit handlers.
        if threading := sys.modules.get("threading"):
            threading._shutdown()
        atexit._run_exitfuncs()
        reply["pickles"] = "ensue.values.pickles" in sys.modules
        data = frames.frame(reply | hooks.findings())
        frames.write_all(frames.create(reply_path), data)
    except OSError as error:
        status = 1
        print(f"cannot save the result: {error}", file=sys.stderr)
    finally:
        flush()
        os._exit(status)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
