"""Turns a job into what a launcher spawns."""

from __future__ import annotations

import os
import re
from typing import Any

from ensue.errors import EnsueError
from ensue.execute import shell
from ensue.execute.environment import search_path
from ensue.execute.job import Job, received
from ensue.trace.programs import is_program
from ensue.trace.recorder import Recorder

_LONGEST_ARGUMENT = 100_000  # Linux refuses one of over 128 KiB.
_BASH = ["bash", "--norc", "-e", "-o", "pipefail"]

Spawn = tuple[str, list[str], dict[int, str]]  # program, arguments, redirections


def prepare(job: Job, env: dict[str, str], search: list[str], cwd: str, recorder: Recorder) -> Spawn:
    """Fill in a command's text. A plain command is started directly, which saves the start of a shell."""

    def fill(hole: shell.Hole) -> list[str]:
        words = _words(job, job.tree[hole.name]) if hole.name in job.tree else [str(job.cpus)]
        if any("\0" in word for word in words):
            raise EnsueError(f"the argument {hole.name} contains a NUL character, which no command can take")
        return shell.response_file(words, env["TMPDIR"], hole.name) if hole.response else words

    template = shell.parse(job.action, frozenset([*job.tree, "cpus"]))
    plain = None if job.wrap or job.terminal else shell.direct(template, fill)
    if plain and _needs_no_shell(*plain, env, cwd):
        argv, redirections = plain
        program = find(argv[0], search, cwd, recorder)
        if program:  # Secrets lose their class here, since a message can hold only plain strings.
            return program, [str(word) for word in argv], {number: str(path) for number, path in redirections.items()}
    text = shell.script(template, fill, env)
    if len(os.fsencode(text)) <= _LONGEST_ARGUMENT:
        return wrapped(job, [*_BASH, "-c", text], search, cwd, recorder)
    path = f"{env['TMPDIR']}/command.sh"
    with open(path, "wb") as file:
        file.write(os.fsencode(text))
    return wrapped(job, [*_BASH, path], search, cwd, recorder)


def _needs_no_shell(argv: list[str], redirections: dict[int, str], env: dict[str, str], cwd: str) -> bool:
    if "BASH_ENV" in env or f"BASH_FUNC_{argv[0]}%%" in env:  # The name may be that of a shell function.
        return False
    if 0 in redirections and not os.path.isfile(os.path.join(cwd, redirections[0])):  # A FIFO would block the launcher.
        return False
    return sum(map(len, argv)) < _LONGEST_ARGUMENT


def through_bash(request: Any, recorder: Recorder) -> Any:
    """Return a request that has bash do what a launcher could not."""
    _, argv, redirections, env, cwd = request
    words = [shell.quote(word) for word in argv]
    words += [f"{'>' if number else '<'} {shell.quote(path)}" for number, path in redirections.items()]
    bash = recorder.find("bash", [*search_path(env["PATH"], cwd), "/bin"]) or "bash"
    return bash, [*_BASH, "-c", " ".join(words)], {}, env, cwd


def wrapped(job: Job, argv: list[str], search: list[str], cwd: str, recorder: Recorder) -> Spawn:
    """Put the job's `wrap`, if it has one, before a program and its arguments."""
    argv = [*job.wrap, *argv]
    program = find(argv[0], search if job.wrap else [*search, "/bin"], cwd, recorder)
    if program is None:
        way_out = "install it, or change `wrap`" if job.wrap else "install it"
        raise EnsueError(f"there is no program '{argv[0]}' on PATH; {way_out}")
    return program, argv, {}


def find(name: str, search: list[str], cwd: str, recorder: Recorder) -> str | None:
    if "/" not in name:
        return recorder.find(name, search)
    path = os.path.join(cwd, name)
    return path if is_program(path) else None


def guess_programs(text: str, search: list[str], cwd: str, recorder: Recorder) -> None:
    """Without a tracer, count whatever stands where a command's name would."""
    for name in re.findall(r"(?:^|[;&|(\n`])\s*([\w./+-]+)", text):
        program = find(name, search, cwd, recorder)
        if program:
            recorder.execute(0, program)


def _words(job: Job, node: Any) -> list[str]:
    """Return the words for one argument. The usual kinds are taken from its tree, without building any object."""
    if type(node) in (str, int, float):
        return [str(node)]
    tag = node[0] if type(node) is tuple else None
    if tag in ("list", "tuple", "set"):
        return [word for item in node[-1] for word in _words(job, item)]
    if tag == "env":
        text = job.variables[node[1]] or ""
        is_secret = node[4]
        return [shell.Secret(text) if is_secret else text]
    if tag in ("handle", "path") and job.cwd == ".":
        kind, path = job.results[node[1]] if tag == "handle" else node[:2]
        if kind == "path":
            return [f"./{path}" if path.startswith("-") else path]
    from ensue.graph.arguments import build, words_of

    try:
        return words_of(build(node, lambda leaf: received(job, leaf)))
    except (ImportError, AttributeError) as error:
        raise EnsueError(f"a command cannot take this result ({error}); return text, numbers or paths") from None
