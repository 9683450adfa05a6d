"""Turns a job into what a launcher spawns."""

from __future__ import annotations

import os
import re
from typing import Any

from ensue.errors import EnsueError
from ensue.execute import shell
from ensue.execute.job import Job, received
from ensue.trace.recorder import Recorder, is_program

_LONGEST_ARGUMENT = 100_000  # Linux refuses one of over 128 KiB

Spawn = tuple[str, list[str], dict[int, str]]  # program, arguments, redirections


def _words(job: Job, node: Any) -> list[str]:
    if type(node) is tuple and job.cwd == ".":
        if node[0] == "handle" and job.results[node[1]][0] == "path":
            node = job.results[node[1]]
        if node[0] == "path":
            return [f"./{node[1]}" if node[1][0] == "-" else node[1]]
    if type(node) is tuple and node[0] in ("list", "tuple", "set"):
        return [word for item in node[-1] for word in _words(job, item)]
    if type(node) is tuple and node[0] == "env":
        text = job.variables[node[1]] or ""
        return [shell.Secret(text) if node[4] else text]
    if type(node) in (str, int, float):
        return [str(node)]
    from ensue.graph.arguments import build, words_of

    try:
        return words_of(build(node, lambda leaf: received(job, leaf)))
    except (ImportError, AttributeError) as error:
        raise EnsueError(f"a command cannot take this result ({error}); return text, numbers or paths") from None


def find(name: str, search: list[str], cwd: str, recorder: Recorder) -> str | None:
    if "/" in name:
        return path if is_program(path := os.path.join(cwd, name)) else None
    return recorder.find(name, search)


def guess_programs(text: str, search: list[str], cwd: str, recorder: Recorder) -> None:
    """Without a tracer, count whatever stands where a command's name would."""
    for name in re.findall(r"(?:^|[;&|(\n`])\s*([\w./+-]+)", text):
        if program := find(name, search, cwd, recorder):
            recorder.execute(0, program)


def prepare(job: Job, env: dict[str, str], search: list[str], cwd: str, recorder: Recorder) -> Spawn:
    def fill(hole: shell.Hole) -> list[str]:
        words = _words(job, job.tree[hole.name]) if hole.name in job.tree else [str(job.cpus)]
        if any("\0" in word for word in words):
            raise EnsueError(f"the argument {hole.name} contains a NUL character, which no command can take")
        return shell.response_file(words, env["TMPDIR"], hole.name) if hole.response else words

    template = shell.parse(job.action, frozenset([*job.tree, "cpus"]))
    plain = None if job.wrap else shell.direct(template, fill)
    if plain and sum(map(len, plain[0])) < _LONGEST_ARGUMENT:
        program = find(plain[0][0], search, cwd, recorder)
        # Anything that could fail to start goes to bash, which has its own ways and messages for that.
        if program and recorder.can_start(program) and (0 not in plain[1] or os.path.isfile(f"{cwd}/{plain[1][0]}")):
            return program, [str(word) for word in plain[0]], {number: str(path) for number, path in plain[1].items()}
    text = shell.script(template, fill, env)
    how = ["-c", text]
    if len(data := os.fsencode(text)) > _LONGEST_ARGUMENT:
        with open(path := f"{env['TMPDIR']}/command.sh", "wb") as file:
            file.write(data)
        how = [path]
    return wrapped(job, ["bash", "--norc", "-e", "-o", "pipefail", *how], search, cwd, recorder)


def wrapped(job: Job, argv: list[str], search: list[str], cwd: str, recorder: Recorder) -> Spawn:
    argv = [*job.wrap, *argv]
    program = find(argv[0], search if job.wrap else [*search, "/bin"], cwd, recorder)
    if program is None:
        raise EnsueError(f"there is no program '{argv[0]}' on PATH; install it" + ", or change `wrap`" * bool(job.wrap))
    return program, argv, {}
