"""The process that imports the build file, writes the plan, and is forked for each function.

It is a fresh interpreter, with a task's variables and a fixed hash seed. A function that cannot be forked from the
shared one gets one of its own, which imports the build file and then runs it.

Where something outlives the run, a library host comes first: see `frontends.libraries`. The host is then its fork.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import contextlib
import gc
import marshal
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from ensue import paths, values
from ensue.errors import Mistake
from ensue.execute import failure, forks, function, launcher, shutdown
from ensue.execute.channel import Channel
from ensue.execute.forker import Forker
from ensue.execute.imported import SEED_REFS, ImportedProject
from ensue.execute.job import Job, Setting, Site
from ensue.execute.libraries import Libraries
from ensue.execute.messages import PING, PreludeStep, Reply, Source
from ensue.execute.python_hooks import LIBRARY, PLAN, TASK, PythonHooks
from ensue.fingerprint.digest import of_bytes
from ensue.formats import frames
from ensue.graph import freeze
from ensue.graph.context import current
from ensue.plan.stored import write_plan
from ensue.spec import Function
from ensue.trace.syscalls import allow_tracer


def main() -> None:
    job, site, reply_path, end = _take_job()
    own_env = dict(os.environ)  # A wrapper such as `conda run` may have changed it.
    sys.argv = [paths.BUILD_FILE]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    os.chdir(site.root)
    hooks, source = PythonHooks(site, job), Source(**job.source)
    try:
        if job.wrap:
            hooks.quietly(lambda: _check_interpreter(job, own_env))
        libraries = Libraries(hooks, source)
    except BaseException as error:
        _fail(failure.describe(error, site.root), reply_path, hooks)
    if source.prelude is not None:
        _be_library_host(libraries, [PreludeStep(*step) for step in source.prelude], reply_path, end)
    if job.kind == "host":
        _be_host(libraries, job, reply_path, end)
    project = _import_project(libraries, source, reply_path)
    gc.enable()
    job = job._replace(env=own_env)
    project.watch_tasks()
    project.prepare(job.env, job.caller)
    function.run(project, job, reply_path, is_fork=False)


def _fail(reply: Reply, reply_path: str, hooks: PythonHooks) -> NoReturn:
    _reply(reply_path, reply, hooks)
    os._exit(2)


def _import_project(libraries: Libraries, source: Source, reply_path: str) -> ImportedProject:
    hooks = libraries.hooks
    try:
        project = ImportedProject(libraries, source)
    except BaseException as error:
        ran = {path: digest for path, digest in source.read.items() if path in hooks.modules.sources}
        _check_prelude(ran, reply_path, hooks)
        if libraries.is_fork and _has_passed_through_a_library(error, hooks):  # It may refuse to work in a fork.
            _fail({"start_cold": True}, reply_path, hooks)
        _fail(failure.describe(error, hooks.site.root), reply_path, hooks)
    _check_prelude(source.read, reply_path, hooks)
    return project


def _has_passed_through_a_library(error: BaseException, hooks: PythonHooks) -> bool:
    from traceback import walk_tb

    files = {frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)}
    return any(not path.startswith((paths.PACKAGE + "/", "<")) and not hooks.modules.owns(path) for path in files)


def _check_prelude(read: dict[str, str], reply_path: str, hooks: PythonHooks) -> None:
    """A file may have been saved since the engine read it, or the engine may have taken another for the module."""
    sources = hooks.modules.sources
    if any(path not in sources or of_bytes(sources[path]) != digest for path, digest in read.items()):
        _fail({"start_cold": True}, reply_path, hooks)


def _be_host(libraries: Libraries, job: Job, reply_path: str, end: int) -> NoReturn:
    hooks, source = libraries.hooks, Source(**job.source)
    project = _import_project(libraries, source, reply_path)
    _finish_import(project, source.plan, reply_path)
    gc.enable()
    hooks.enter(LIBRARY)
    positions = forks.ReadPositions(project.shutdown.inherited)
    hooks.phase = TASK
    values.unpack(b"".join(values.pack((0, "", None)).chunks))  # This loads its modules once, for all tasks.
    project.watch_tasks()
    forks.prepare()
    _serve(hooks, Channel(end), job.traced, lambda channel, _: _launch(project, channel, positions, job.traced))


def _be_library_host(libraries: Libraries, prelude: list[PreludeStep], reply_path: str, end: int) -> NoReturn:
    hooks = libraries.hooks
    try:
        is_usable = libraries.load(prelude)
    except BaseException:  # A fresh interpreter will show the error where it belongs.
        is_usable = False
    if is_usable:
        hooks.quietly(libraries.prepare_for_forks)
    reply: Reply = {"libraries_are_usable": is_usable, "drawn_from": libraries.generators.drawn_from()}
    _reply(reply_path, reply | {"will_be_forked": is_usable, "has_fork_handlers": False}, hooks)
    on_child_exit = signal.getsignal(signal.SIGCHLD)

    def launch(channel: Channel, descriptors: list[int]) -> NoReturn:
        def settle() -> None:
            channel.close()
            os.setpgid(0, 0)
            signal.signal(signal.SIGCHLD, on_child_exit)
            libraries.forked()

        def take_on(setting: Setting) -> None:
            hooks.site = setting.site

        def run(host_job: Job, reply_path: str) -> NoReturn:
            libraries.resume(host_job)
            _be_host(libraries, host_job, reply_path, descriptors[0])

        launcher.serve(channel, True, Forker(settle, take_on, run).start)

    _serve(hooks, Channel(end), True, launch)


def _check_interpreter(job: Job, own_env: dict[str, str]) -> None:
    """A wrapper such as `conda run` chooses a Python through PATH, but a function runs only in Ensue's own."""
    import shutil

    for name in ("python", "python3"):
        chosen = shutil.which(name, path=own_env.get("PATH", ""))
        if not chosen or chosen == shutil.which(name, path=job.env["PATH"]):
            continue
        if not os.path.samefile(os.path.dirname(chosen) or ".", os.path.dirname(sys.executable)):
            raise Mistake(
                f"its wrap, {job.wrap[0]}, selects {chosen}, but a function runs in Ensue's own Python, "
                f"{sys.executable}; declare it as a command, such as sh('python script.py'), or run Ensue from there"
            )


def _take_job() -> tuple[Job, Site, str, int]:
    """Return the job, its site, the path for the reply, and the descriptor on which workers ask for launchers."""
    job_path, end, (caller, variables, secrets) = marshal.loads(bytes.fromhex(os.environ.pop("ENSUE_HOST")))
    with open(job_path, "rb") as file:
        fields, place, reply_path = marshal.load(file)
    os.unlink(job_path)
    if end:
        os.set_inheritable(end, False)
    job = Job._make(fields)._replace(caller=caller, variables=variables, secrets=secrets)
    return job, Site._make(place), reply_path, end


def _reply(path: str, reply: Reply, hooks: PythonHooks) -> None:
    shutdown.flush()
    frames.replace(path, frames.frame(reply | hooks.findings()))


def _finish_import(project: ImportedProject, plan_path: str, reply_path: str) -> None:
    """Write the plan if one is wanted, and say what the import observed."""
    hooks = project.hooks
    gc.collect(1)  # No task may finalize the import's garbage. After a fork, this would cost twice as much.
    forkable = hooks.quietly(project.fork_safety.is_safe)
    reply: Reply = {"unforkable": not forkable, "will_be_forked": forkable}
    reply["has_fork_handlers"] = project.fork_safety.has_fork_handlers
    reply["has_functions"] = any(not isinstance(handle.action, str) for handle in project.handles)
    if not plan_path:
        _reply(reply_path, reply, hooks)
    elif not forkable:
        _reply(reply_path, reply | _write_plan(project, plan_path), hooks)
    else:
        # Fingerprinting may import modules, which no task may inherit.
        reader, writer = os.pipe()
        if not os.fork():
            try:
                _reply(reply_path, reply | _write_plan(project, plan_path), hooks)
                hooks.tell_end()  # A large process takes long to end, and nothing needs to wait for that.
                os.write(writer, b"!")
            finally:
                os._exit(0)
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)
        hooks.findings()  # The fork has reported them.


def _write_plan(project: ImportedProject, path: str) -> Reply:
    """Return what went wrong, if anything did."""
    hooks = project.hooks
    try:
        specs, blobs = freeze.specs_of(project.handles)
        actions = [spec.action.reference for spec in specs if isinstance(spec.action, Function)]
        if actions:
            actions += ["=" + ref for spec in specs for ref in spec.refs] + ["=" + ref for ref in SEED_REFS]
        hooks.enter(PLAN)
        sections = {
            "codes": function.fingerprints(project, list(dict.fromkeys(actions))) if actions else {},
            "params": {name: one.text for name, one in current.params.items()},
            "param_data": {name: one.data for name, one in current.params.items()},
            "includes": sorted(current.included),
            "goal": "" if project.goal is None else project.goal.ident,
        }
        hooks.tell("k" + PLAN)
        hooks.quietly(lambda: write_plan(path, specs, blobs, sections))
    except BaseException as error:
        return failure.describe(error, current.root)
    return {}


def _serve(
    hooks: PythonHooks, requests: Channel, traced: bool, launch: Callable[[Channel, list[int]], NoReturn]
) -> NoReturn:
    """Fork a launcher for each worker that asks. `launch` gets its channel, and any further descriptors that came."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    hooks.tell("r")
    while (worker := requests.receive()) is not None:
        if worker == PING:
            with contextlib.closing(Channel(requests.descriptors[0])) as asker, contextlib.suppress(OSError):
                asker.send(PING)
            continue
        end, output, *others = requests.descriptors
        if not os.fork():
            requests.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            if traced:
                allow_tracer(worker)
            channel = Channel(end)
            channel.send(os.getpid())
            launch(channel, others)
        for descriptor in requests.descriptors:
            os.close(descriptor)
    os._exit(0)


def _launch(project: ImportedProject, channel: Channel, positions: forks.ReadPositions, traced: bool) -> NoReturn:
    """Be one worker's launcher: fork a process for each of its jobs."""
    hooks = project.hooks

    def settle() -> None:
        channel.close()
        os.setpgid(0, 0)

    def take_on(setting: Setting) -> None:
        if setting.needs_pickles:  # Loading these costs more than a small task does.
            import cloudpickle  # type: ignore[import-untyped]  # noqa: F401

            from ensue.values import objects, pickles, sharing, standard  # noqa: F401
        hooks.site = setting.site
        project.prepare(setting.env, setting.caller)

    def run(job: Job, reply_path: str) -> NoReturn:
        positions.reopen()
        hooks.audit(job)
        function.run(project, job, reply_path, is_fork=True)

    launcher.serve(channel, traced, Forker(settle, take_on, run).start)
