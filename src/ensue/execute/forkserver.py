"""The process that imports the build file, writes the plan, and is forked for each function.

It is a fresh interpreter, with a task's variables and a fixed hash seed. `job.source` tells it:

    params    the parameters given
    made      the paths that tasks make, which `glob` leaves out
    payload   a pickle of handles or a feed, from `ensue.run`; may be empty
    named     whether to import the build file
    plan      where to write the plan; empty if the plan is known
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import atexit
import gc
import marshal
import os
import sys
from typing import Any, NoReturn

from ensue import paths, values
from ensue.execute import failure, function, launcher
from ensue.execute.channel import Channel
from ensue.execute.job import Job, Site
from ensue.execute.python_hooks import PythonHooks
from ensue.formats import frames
from ensue.graph import freeze, layout
from ensue.graph.context import current
from ensue.graph.handle import Handle
from ensue.graph.params import Quoted


def _declare(hooks: PythonHooks, source: dict[str, Any]) -> tuple[list[Handle], Handle | None]:
    current.given, current.made = source["params"], set(source["made"]).__contains__
    for name in source.get("quoted", ()):
        current.given[name] = Quoted(current.given[name])
    sys.path.insert(0, current.root)
    if source["named"]:
        hooks.modules.run_main(paths.BUILD_FILE)
    handles, goal = list(current.handles), None
    if source["payload"]:
        from ensue.graph import payload

        handles, goal = payload.receive(source["payload"], handles)
    handles = freeze.lowered(handles)
    for handle in handles:
        handle.planned = True
    return handles, goal


def _write_plan(hooks: PythonHooks, handles: list[Handle], goal: Handle | None, path: str, reply: str) -> NoReturn:
    """Fingerprinting may import modules, which no task may inherit, so this runs in a fork."""
    answer: dict[str, Any] = {}
    try:
        specs, blobs = freeze.specs_of(handles)
        actions = [spec.action for spec in specs if not spec.command] + [
            "=" + ref for spec in specs for ref in spec.refs
        ]
        hooks.enter("plan")
        hooks.during = lambda phase, action: action()  # type: ignore[method-assign]
        codes = function.fingerprints(hooks, list(dict.fromkeys(actions))) if actions else {}
        hooks.tell("kplan")
        more: dict[str, Any] = {"codes": codes, "goal": goal.ident if goal is not None else ""}
        more["params"] = {name: one.text for name, one in current.params.items()}
        more["param_data"] = {name: one.data for name, one in current.params.items()}
        hooks.quietly(lambda: layout.write_plan(path, specs, blobs, more))
    except BaseException as error:
        answer = failure.describe(error, current.root)
    finally:
        function.flush()
        frames.replace(reply, frames.frame(answer | hooks.findings()))
        os._exit(0)


def _serve(hooks: PythonHooks, requests: Channel, traced: bool) -> NoReturn:
    """Fork a launcher for each worker that asks."""
    if traced:
        from ensue.trace.syscalls import allow_tracer

    def start(request: Any) -> int:
        if request[3]:  # an earlier task needed these, and loading them costs more than a small task does
            import cloudpickle  # type: ignore[import-untyped]  # noqa: F401

            from ensue.values import objects, pickles, standard  # noqa: F401
        pid = os.fork()
        if not pid:
            channel.close()
            os.setpgid(0, 0)
            job, hooks.site = Job._make(request[0]), Site._make(request[1])
            _reopen(shared)
            hooks.audit(job)
            function.run(hooks, job, request[2])
        return pid

    shared = hooks.quietly(_open_files)
    hooks.phase = "task"
    values.unpack(b"".join(values.pack((0, "", None)).chunks))  # loads its modules once, for all tasks
    atexit._clear()
    gc.collect(1)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    hooks.tell("r")
    while (worker := requests.receive()) is not None:
        end, output = requests.descriptors
        if not os.fork():
            requests.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            if traced:
                allow_tracer(worker)
            (channel := Channel(end)).send(os.getpid())
            launcher.serve(channel, traced, start)
        os.close(end)
        os.close(output)
    os._exit(0)


def _open_files() -> list[tuple[int, int]]:
    """Return the files that the import left open for reading, with their positions."""
    import fcntl

    numbers = [int(name) for name in os.listdir("/dev/fd") if os.path.isfile(f"/dev/fd/{name}")]
    return [(n, os.lseek(n, 0, os.SEEK_CUR)) for n in numbers if not fcntl.fcntl(n, fcntl.F_GETFL) & os.O_ACCMODE]


def _reopen(files: list[tuple[int, int]]) -> None:
    """Forks share a file's position, so one task's read would move another's."""
    for number, position in files:
        own = os.open(f"/dev/fd/{number}", os.O_RDONLY)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, number, inheritable=False)
        os.close(own)


def main() -> None:
    job_path, end, (caller, variables, secrets) = marshal.loads(bytes.fromhex(os.environ.pop("ENSUE_HOST")))
    with open(job_path, "rb") as file:
        fields, place, reply, _ = marshal.load(file)
    os.unlink(job_path)
    job, site = Job._make(fields)._replace(caller=caller, variables=variables, secrets=secrets), Site._make(place)
    own = dict(os.environ)  # a wrapper such as `conda run` may have changed it
    sys.argv = [paths.BUILD_FILE]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    if end:
        os.set_inheritable(end, False)
    os.chdir(site.root)
    hooks = PythonHooks(site, job)
    gc.disable()  # a build file makes many objects and few cycles
    try:
        handles, goal = _declare(hooks, job.source)
        os.chdir(site.root)
        hooks.imported()
    except BaseException as error:
        answer = failure.describe(error, site.root)
        function.flush()
        frames.replace(reply, frames.frame(answer | hooks.findings()))
        os._exit(2)
    function.flush()
    if job.kind != "host":
        gc.enable()
        function.run(hooks, job._replace(env=own), reply)
    if not job.source["plan"]:
        frames.replace(reply, frames.frame(hooks.findings()))
    elif pid := os.fork():
        os.waitpid(pid, 0)
        hooks.findings()
    else:
        _write_plan(hooks, handles, goal, job.source["plan"], reply)
    gc.enable()
    hooks.enter("library")
    _serve(hooks, Channel(end), job.traced)
