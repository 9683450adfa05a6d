"""The life of a function task, in a process of its own."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import marshal
import os
import posix
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

from ensue import paths, values
from ensue.errors import EnsueError, Unstorable
from ensue.execute import debugging, failure, shutdown
from ensue.execute.imported import SEED_REFS, ImportedProject
from ensue.execute.job import Job, received, text_of, with_paths
from ensue.execute.messages import Reply
from ensue.execute.python_hooks import CODE, PythonHooks
from ensue.fingerprint.code import resolve
from ensue.fingerprint.digest import blake3, of_bytes
from ensue.formats import codec, frames
from ensue.graph import freeze
from ensue.graph.arguments import build
from ensue.graph.builtin import gather
from ensue.graph.context import current, task_named
from ensue.graph.function import Changes, Task
from ensue.graph.handle import Handle, HiddenHandle
from ensue.records import SMALL_VALUE, Value

_WORTH_THREADS = 1 << 24  # Bytes to hash.
_MANY_MODULES = 400  # With pandas there are some 700, and the kernel takes 2 ms to free them.


def run(project: ImportedProject, job: Job, reply_path: str, is_fork: bool) -> NoReturn:
    """Do a job, write its reply, and end the process."""
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        project.enter_task(job)
        reply, status = _attempt(project, job, reply_path)
        shutdown.run_exit_handlers()
        reply["pickles"] = "ensue.values.pickles" in sys.modules
        data = frames.frame(reply | project.hooks.findings())
        descriptor = frames.create(reply_path)
        frames.write_all(descriptor, data)
        os.close(descriptor)
    except OSError as error:
        status = 1
        print(f"cannot save the result: {error}", file=sys.stderr)
    finally:
        # Telling the tracer costs a stop. That pays if a core is idle, or if this process takes long to end.
        may_end_early = is_fork and job.traced and not status and (job.spin or len(sys.modules) > _MANY_MODULES)
        project.shutdown.exit(status, project.hooks.tell_end if may_end_early else None)


def _attempt(project: ImportedProject, job: Job, reply_path: str) -> tuple[Reply, int]:
    """Return the reply and the exit status."""
    pid = os.getpid()
    try:
        if job.kind == "code":
            reply: Reply = {"codes": fingerprints(project, job.action)}
        elif job.kind == "show":
            reply = {"shown": text_of(job)}
        else:
            breakpoints = debugging.Breakpoints(job, project.hooks)
            reply = _call(project, job, reply_path)
            if breakpoints.were_met:
                reply["debugged"] = True
        reply["done"], status = True, 0
    except SystemExit as leaving:
        status = _status_of(leaving)
        if os.getpid() == pid:  # Only a process that the function has forked may end like this and succeed.
            status = status or 1
        reply = {"error": f"it called sys.exit({leaving.code!r}) and so returned nothing", "mistake": False}
    except BaseException as error:
        reply, status = failure.describe(error, current.root), 1
    if os.getpid() != pid:
        project.shutdown.exit(status)
    return reply, status


def _status_of(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        return leaving.code or 0
    print(leaving.code, file=sys.stderr)
    return 1


def task_of(action: str | bytes) -> Task[..., Any]:
    """Return the task function with this token, or in this pickle."""
    if isinstance(action, str):
        return cast("Task[..., Any]", task_named(action))
    import pickle

    return pickle.loads(action)  # type: ignore[no-any-return]


def fingerprints(project: ImportedProject, wanted: list[str | bytes]) -> dict[str | bytes, tuple[Any, ...]]:
    """Fingerprint task functions, and project code named as "=module:name".

    Each gets its parts, the digests of the modules that those cover, and whether reads at import count for it.
    """
    from ensue.fingerprint.code.fingerprinter import Fingerprinter

    modules = project.hooks.modules
    fingerprinter = Fingerprinter(modules, project.unseeded)
    settings = project.library_settings()
    found: dict[str | bytes, tuple[Any, ...]] = {}
    for action in wanted:
        ref = action[1:] if isinstance(action, str) and action.startswith("=") else None
        if ref in SEED_REFS:
            found[action] = ({ref: project.seed_digest(SEED_REFS[ref])}, {}, False)
            continue
        try:
            target = task_of(action).__wrapped__ if ref is None else resolve(ref)
        except Exception:
            found[action] = ({"the code": "missing"}, {}, False)  # Its task says why, if it ever runs.
            continue
        code = fingerprinter.of(target)
        parts = code.parts | settings
        if code.sees_params:
            parts |= {f"parameter {name}": one.digest for name, one in current.params.items()}
        covered = {path.removeprefix(current.root + "/"): of_bytes(modules.source(path)) for path in code.covered}
        found[action] = (parts, covered, code.sees_import)
    return found


def _call(project: ImportedProject, job: Job, reply_path: str) -> Reply:
    hooks = project.hooks
    task = task_of(job.action)
    hooks.is_calling = True
    arguments, receive = {}, partial(received, job)
    for name, node in job.tree.items():
        arguments[name] = build(node, receive)
    for name, lists in job.changes.items():
        arguments[name] = Changes(*lists)
    known = len(current.handles)
    hooks.watch_modules()
    result = _invoke(task, arguments, job)
    project.note_draws()
    if hooks.unpickled:
        for ref in hooks.project_refs(tuple(hooks.unpickled)):
            hooks.note(CODE + ref, None)
    if result is None and job.outputs:
        return {}
    value_path = reply_path + ".value"
    return {"value": tuple(_stored(result, known, hooks, value_path)), "file": value_path}


def _invoke(task: Task[..., Any], arguments: dict[str, Any], job: Job) -> Any:
    pid = os.getpid()
    if job.cwd != ".":
        os.chdir(job.cwd)
    if job.folder:  # Its own modules come before those of other sub-projects.
        sys.path.insert(0, os.path.join(current.root, job.folder))
    current.folder = job.folder
    try:
        if job.profile or job.post_mortem:
            result = debugging.call(lambda: task.invoke(arguments), job)
        else:
            result = task.invoke(arguments)
    except SystemExit as leaving:
        # A program's `main` often ends so. That is a success where no result is expected.
        if leaving.code not in (None, 0) or not (job.outputs or task.traits.get("void")):
            raise
        result = None
    finally:
        current.folder = ""
    if os.getpid() != pid:  # The function has forked, and its copy has returned too.
        sys.exit(0)
    _return_to_root()
    return result if job.cwd == "." else _from_root(result, job.cwd)


def _return_to_root() -> None:
    """Asking is cheaper than a call that stops for the tracer."""
    try:
        has_moved = posix.getcwd() != current.root
    except OSError:
        has_moved = True
    if has_moved:
        os.chdir(current.root)


def _stored(result: Any, known: int, hooks: PythonHooks, path: str) -> Value:
    """Describe a result, and write it to `path` unless it is small. `known` handles were there before the call."""
    try:
        packed = values.pack(result)
    except HiddenHandle:
        data = _extension(result, known)
        return _keep(Value(of_bytes(data), "", 0, None, False, dynamic=True), [data], path)
    except Unstorable as error:
        raise EnsueError(f"its result cannot be stored: {error}. Return plain data, or write a file") from None
    value = Value(packed.digest, "", 0, None, packed.plain, packed.paths, hooks.project_refs(packed.refs))
    return _keep(value, packed.chunks, path)


def _from_root(value: Any, cwd: str) -> Any:
    """A task with the option cwd gets paths relative to that folder, and so returns such paths."""

    def change(path: Path) -> Path:
        return path if path.is_absolute() else Path(paths.normal(f"{cwd}/{path}", current.root))

    return with_paths(value, change)


def _extension(result: Any, known: int) -> bytes:
    """Describe the tasks that a function returned, as data."""
    goal = result if isinstance(result, Handle) else gather(result)
    new = freeze.lowered(freeze.reachable([goal], current.handles[known:]))
    specs, blobs = freeze.specs_of(new)
    longer = {handle.ident: freeze.full_name(handle) for handle in new}
    return marshal.dumps((goal.ident, [codec.encode_spec(spec) for spec in specs], longer, blobs), 2)


def _keep(value: Value, chunks: Sequence[bytes | memoryview], path: str) -> Value:
    size = sum(memoryview(chunk).nbytes for chunk in chunks)
    if size <= SMALL_VALUE:
        data = b"".join(chunks)
        return value._replace(blob=of_bytes(data), size=size, data=data)
    hasher = blake3(max_threads=blake3.AUTO if size > _WORTH_THREADS else 1)
    with open(path, "wb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            file.write(chunk)
    return value._replace(blob=hasher.hexdigest(), size=size)
